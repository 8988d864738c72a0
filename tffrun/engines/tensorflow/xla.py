"""Decides when a training step is worth compiling with XLA."""

import threading
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tffrun.graphs.ir import nodes

MAX_SHAPES = 8


Shapes = frozenset[tuple[tuple[int, ...], ...]]


class Compilation:
    """The batch shapes that one executable has compiled. Any thread may use it."""

    def __init__(self) -> None:
        self._shapes: Shapes = frozenset()
        self._lock = threading.Lock()

    def admits(self, shapes: Shapes) -> bool:
        """Whether to compile for these shapes. Each new shape takes seconds."""
        with self._lock:
            if len(self._shapes | shapes) > MAX_SHAPES:
                return False
            self._shapes |= shapes
            return True


def shapes_in(count: int, lists: Sequence[tf.Tensor], dtypes: Sequence[int]) -> Shapes:
    """Returns the distinct shapes among ready batches."""

    def shapes(index: int) -> Iterator[tuple[int, ...]]:
        for items, dtype in zip(lists, dtypes, strict=True):
            item = tf.raw_ops.TensorListGetItem(
                input_handle=items, index=index, element_shape=-1, element_dtype=dtype
            )
            yield tuple(item.shape)

    with tf.device(nodes.HOST):
        return frozenset(tuple(shapes(index)) for index in range(count))
