"""On some cards, TensorFlow's kernels and JAX's must not overlap."""

import threading

import pytest

from tests.compiled.both import agree, assigned, clients, new_worker, summing
from tffrun.execution import cards, exclusion
from tffrun.execution.devices import Device
from tffrun.plan.passes import Choice, Options


@pytest.fixture
def events(monkeypatch):
    found = []
    monkeypatch.setattr(cards, "synchronize", lambda _: found.append("drained"))
    return found


def test_next_thread_waits_until_the_card_is_drained(events):
    card, entered = exclusion.Exclusion(0), threading.Event()

    def other():
        with card:
            events.append("second")
            entered.set()

    with card:
        (thread := threading.Thread(target=other)).start()
        assert not entered.wait(0.2)
        events.append("first")
    thread.join()

    assert events == ["first", "drained", "second", "drained"]


@pytest.mark.parametrize("engine", [Choice.COMPILED, Choice.TENSORFLOW])
def test_both_engines_take_the_card_and_never_twice(events, engine):
    device = Device("XLA_CPU", slots=2, exclusion=exclusion.Exclusion(0))
    given = assigned(summing(lambda x, _: x), clients())

    agree(given, new_worker(device), Options(engine=engine))

    assert events
