"""Keeps TensorFlow's and JAX's kernels apart on the cards where overlap is unsafe.

Each library has a stream of its own. On compute capabilities 10 and 11, as on a B200,
cuBLAS 12.8 to 13.1 can corrupt data without an error when another stream runs beside
it. Those cards need 12.8 or later, so every cuBLAS for CUDA 12 is affected.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from tffrun.execution import cards


class Exclusion:
    """Any number of threads may use a card at once, if all use the same library.

    Args:
        drain: Waits for all that is enqueued on the card.
    """

    def __init__(self, drain: Callable[[], None]) -> None:
        self._drain = drain
        self._library, self._users = "", 0
        self._changed = threading.Condition()
        self._entrance = threading.Lock()  # Or one library could starve the other.

    @contextlib.contextmanager
    def used_by(self, library: str) -> Iterator[None]:
        with self._entrance, self._changed:
            if library != self._library:
                self._changed.wait_for(lambda: not self._users)
                self._drain()
            self._library, self._users = library, self._users + 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify()


def for_card(card: int) -> Exclusion | None:
    """Returns None if the card needs none."""
    if cards.capability(card)[0] not in (10, 11):
        return None
    return Exclusion(functools.partial(cards.synchronize, card))
