import json
import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture
def keywords(name, tmp_path, monkeypatch):
    """Unpacks the fixture `name` as the working folder, and gives its keywords."""
    shutil.unpack_archive(Path(__file__).with_name(f"{name}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("network", None)  # Each fixture has a module of that name.
    yield json.loads(Path("keywords.json").read_text())
    sys.modules.pop("network", None)
