"""On some cards, TensorFlow's kernels and JAX's must not overlap."""

import threading

from tffrun.execution.exclusion import Exclusion


def test_threads_of_one_library_share_a_card_and_the_other_waits_until_it_is_drained():
    events, entered = [], threading.Event()
    card = Exclusion(lambda: events.append("drained"))

    def other():
        with card.used_by("TensorFlow"):
            events.append("TensorFlow")
            entered.set()

    with card.used_by("JAX"), card.used_by("JAX"):
        (thread := threading.Thread(target=other)).start()
        assert not entered.wait(0.2)
        events.append("JAX ends")
    thread.join()

    assert events == ["drained", "JAX ends", "drained", "TensorFlow"]
