import contextlib

import pytest

from tests.cluster.gated import GatedRound
from tests.cluster.proxy import Proxy


@pytest.fixture
def gated(tmp_path):
    held = GatedRound(tmp_path)
    yield held
    held.release()


@pytest.fixture
def proxy():
    with contextlib.ExitStack() as opened:
        yield lambda target: opened.enter_context(contextlib.closing(Proxy(target)))
