"""Where the time went, by a clock that the tests move."""

import types

import pytest

from tffrun.driver import timing
from tffrun.execution import stopwatch
from tffrun.execution.stopwatch import COMPILING, DATA, Stopwatch
from tffrun.plan.clients import Spent


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)
    monkeypatch.setattr(timing, "time", clock)
    return clock


def test_each_moment_counts_for_the_innermost_part(clock):
    @COMPILING
    def load():
        clock.now += 100
        raise ValueError

    def batches():
        for _ in range(2):
            clock.now += 10
            with pytest.raises(ValueError):
                load()
            yield

    watch = Stopwatch()
    for _ in range(2):
        with watch.running():
            for _ in DATA.each(batches()):
                clock.now += 1
        with DATA:
            clock.now += 1000

    assert watch.spent == Spent(data=40, compiling=400, computing=4)


def test_time_between_calls_is_zero_for_the_first_and_for_an_overlap(clock):
    gaps, calls = timing.Gaps(), [timing.Timing() for _ in range(3)]

    with gaps.call(calls[0], began=1):
        clock.now = 2
    with gaps.call(calls[1], began=7), gaps.call(calls[2], began=8):
        clock.now = 9

    assert [call.between for call in calls] == [0, 5, 0]
