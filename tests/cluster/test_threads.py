"""A worker has as many threads as it has calls at once, however many it has served."""

import threading

import pytest

from tests.workers import wait_until
from tffrun_worker import threads


def count(name):
    return sum(each.name == name for each in threading.enumerate())


def test_calls_that_follow_each_other_at_once_add_no_threads():
    """Each is submitted as the one before ends, which makes Python 3.12's pool grow."""
    pool, done = threads.CallThreads(256, "chain"), threading.Event()

    def follow(left):
        if not left:
            return done.set()
        added = threading.Event()
        pool.submit(added.wait).add_done_callback(lambda _: follow(left - 1))
        added.set()

    follow(2000)

    assert done.wait(60)
    assert count("chain") < 20


def test_calls_run_side_by_side_up_to_the_limit_and_the_rest_wait():
    pool, meeting = threads.CallThreads(3, "limited"), threading.Barrier(3)

    calls = [pool.submit(meeting.wait, 60) for _ in range(9)]

    assert sorted(call.result() for call in calls) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert count("limited") == 3


def test_threads_that_a_burst_left_end_while_calls_go_on(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.5)
    pool, meeting = threads.CallThreads(256, "burst"), threading.Barrier(10)
    for call in [pool.submit(meeting.wait, 60) for _ in range(10)]:
        call.result()

    wait_until(lambda: pool.submit(count, "burst").result() <= 2)
    wait_until(lambda: count("burst") == 0)

    assert pool.submit(pow, 2, 5).result() == 32


def test_error_reaches_the_caller_and_its_thread_goes_on():
    pool = threads.CallThreads(1, "failing")

    with pytest.raises(ZeroDivisionError):
        pool.submit(divmod, 1, 0).result()

    assert pool.submit(divmod, 7, 2).result() == (3, 1)
