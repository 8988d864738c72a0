"""Keeps kernels on different streams apart, on the cards where overlap is unsafe.

TensorFlow has a stream, JAX has another, and XLA tries kernels out on a third. On
compute capabilities 10 and 11, as on a B200, cuBLAS 12.8 to 13.1 can corrupt data
without an error when another stream runs beside it. Those cards need 12.8 or later, so
every cuBLAS for CUDA 12 is affected.
"""

import threading

from tffrun.execution import cards


class Exclusion:
    """A lock on a card, which its holder leaves with nothing running on it."""

    def __init__(self, card: int) -> None:
        self._card, self._lock = card, threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            cards.synchronize(self._card)
        finally:
            self._lock.release()


def for_card(card: int) -> Exclusion | None:
    """Returns None if the card needs none."""
    return Exclusion(card) if cards.capability(card)[0] in (10, 11) else None
