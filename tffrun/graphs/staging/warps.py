"""Writes the op behind random rotations, zooms and shifts as gathers and sums.

XLA has no kernel for `ImageProjectiveTransformV3`.
"""

import functools

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import importing
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.replacing import replace_everywhere


def with_gathers(graph: GraphDef) -> GraphDef:
    def is_warp(node: NodeDef) -> bool:
        return node.op == "ImageProjectiveTransformV3"

    def replace(builder: Builder, node: NodeDef) -> Replacement:
        modes = (
            nodes.attribute(node, n).s.decode() for n in ("interpolation", "fill_mode")
        )
        written_out = _graph(node.attr["dtype"].type, *modes)
        waits = [name.removeprefix("^") for name in nodes.control_inputs(node)]
        return builder.inline(written_out, nodes.data_inputs(node), waits)

    return replace_everywhere(graph, is_warp, replace)


@functools.cache
def _graph(dtype: int, interpolation: str, fill_mode: str) -> GraphDef:
    warp = functools.partial(_warp, interpolation=interpolation, fill_mode=fill_mode)
    return importing.close_function(
        tf.function(lambda *inputs: warp(*inputs), autograph=False),
        tf.TensorSpec([None] * 4, dtype),
        tf.TensorSpec([None, 8], tf.float32),
        tf.TensorSpec([2], tf.int32),
        tf.TensorSpec([], tf.float32),
    )


def _warp(
    images: tf.Tensor,
    transforms: tf.Tensor,
    size: tf.Tensor,
    fill: tf.Tensor,
    *,
    interpolation: str,
    fill_mode: str,
) -> tf.Tensor:
    """Each transform maps a pixel of the result to the point that it is read from."""
    count, height, width, channels = tf.unstack(tf.shape(images))
    rows = tf.cast(tf.range(size[0]), tf.float32)[:, None]
    columns = tf.cast(tf.range(size[1]), tf.float32)
    t = tf.unstack(tf.broadcast_to(transforms, [count, 8])[..., None, None], axis=1)
    divisor = t[6] * columns + t[7] * rows + 1
    x = _within((t[0] * columns + t[1] * rows + t[2]) / divisor, width, fill_mode)
    y = _within((t[3] * columns + t[4] * rows + t[5]) / divisor, height, fill_mode)
    pixels = tf.cast(tf.reshape(images, [count, height * width, channels]), tf.float32)

    def read(y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        is_inside = (y >= 0) & (y < tf.cast(height, tf.float32))
        is_inside &= (x >= 0) & (x < tf.cast(width, tf.float32))
        row, column = (tf.cast(tf.where(is_inside, v, 0.0), tf.int32) for v in (y, x))
        found = tf.gather(pixels, row * width + column, batch_dims=1)
        return tf.where(is_inside[..., None], found, fill)

    if interpolation == "NEAREST":
        warped = read(*(tf.sign(v) * tf.floor(tf.abs(v) + 0.5) for v in (y, x)))
    else:
        top, left = tf.floor(y), tf.floor(x)
        down, right = (y - top)[..., None], (x - left)[..., None]
        upper, lower = (
            (1 - right) * read(row, left) + right * read(row, left + 1)
            for row in (top, top + 1)
        )
        warped = (1 - down) * upper + down * lower
    return tf.cast(
        tf.where(tf.equal(divisor, 0)[..., None], fill, warped), images.dtype
    )


def _within(place: tf.Tensor, size: tf.Tensor, fill_mode: str) -> tf.Tensor:
    """Brings a coordinate into the image, as TensorFlow's kernel does."""
    if fill_mode == "CONSTANT":
        return place
    size = tf.cast(size, tf.float32)
    last, is_before = size - 1, place < 0
    if fill_mode == "REFLECT":
        turned = tf.abs(place) - 2 * size * tf.floor(tf.abs(place) / (2 * size))
        before = tf.where(turned > size, 2 * size - turned, turned - 1)
        place = tf.where(
            is_before, before, tf.where(turned >= size, 2 * size - turned - 1, turned)
        )
    elif fill_mode == "WRAP":
        turns = tf.floor(tf.abs(place) / tf.maximum(last, 1))
        after = tf.where(place > last, place - size * turns, place)
        place = tf.where(is_before, place + size * (turns + 1), after)
    return tf.clip_by_value(place, 0, last)
