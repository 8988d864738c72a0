"""Which broadcasts a worker keeps. Each letter is a tensor."""

import pytest

from tffrun.execution.cache import Cache
from tffrun_worker import broadcasts
from tffrun_worker.broadcasts import Broadcasts


def serve(calls):
    """Each call is a series' name and its tensors. Returns what is sent, and kept."""
    cache, sent = Cache(2**20), ""
    kept = Broadcasts(cache)
    for name, *tensors in calls.split():
        kept.note(name, tensors)
        for tensor in tensors:
            sent += "" if cache.get(tensor) else tensor
            cache.put(tensor, tensor, 0)
    return sent, "".join(sorted(filter(cache.get, set(sent))))


@pytest.mark.parametrize(
    "calls, sent, kept",
    [
        pytest.param("1a 1a 1b 1b 1c", "abc", "c", id="shards of rounds"),
        pytest.param("1aZ 1bZ 1cZ", "aZbc", "Zc", id="a frozen layer"),
        pytest.param("1a 2b 1b 2c 1c", "abc", "c", id="evaluated, then trained"),
        pytest.param("1a 2a 1b 2b 1c", "abc", "bc", id="trained, then evaluated"),
        pytest.param("1aZ 2xZ 1aZ 2y 1b 2yZ", "aZxybZ", "Zby", id="two drivers"),
        pytest.param("1a 1b 1c " * 4, "abcab", "abc", id="three models in turn"),
        pytest.param(
            "1a 1b 1a " + " ".join(f"1{x}" for x in "cdefghijklmnopqrst"),
            "abacdefghijklmnopqrst",
            "t",
            id="one step back is forgotten",
        ),
    ],
)
def test_only_what_may_be_used_again_is_kept(calls, sent, kept):
    assert serve(calls) == (sent, kept)


def test_series_that_has_long_been_idle_lets_go(monkeypatch):
    monkeypatch.setattr(broadcasts, "_SERIES_KEPT", 2)

    assert serve("1aZ 2b 3cZ") == ("aZbc", "Zbc")
