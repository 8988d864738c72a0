"""Where TFF's own runtime is. `scripts/test` installs it apart from everything else."""

import sys
from pathlib import Path

import pytest


def package():
    """Returns the folder of the official wheel's package."""
    folder = Path(sys.prefix, "stock", "tensorflow_federated")
    if not folder.exists():
        pytest.fail("TFF's own runtime is missing. Run the tests with scripts/test.")
    return folder
