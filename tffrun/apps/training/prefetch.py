"""Does the next piece of work on a thread, while the caller uses the last."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


@contextlib.contextmanager
def mapping(function: Callable[[T], U], items: Sequence[T]) -> Iterator[Iterator[U]]:
    """Like `map`, but one item ahead. An error waits for its item's turn."""
    with futures.ThreadPoolExecutor(1, "tffrun-reader") as thread:

        def results() -> Iterator[U]:
            coming = [thread.submit(function, item) for item in items[:1]]
            for index in range(1, len(items) + 1):
                result = coming.pop().result()
                coming += [thread.submit(function, i) for i in items[index : index + 1]]
                yield result

        yield results()
