"""Opcodes that make arrays, or move their elements to places known in advance."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from tffrun.engines.compiled.translation import Step, Value, rule

Axes = Sequence[int]


@rule("constant")
def _constant(step: Step) -> Value:
    return step.instruction.literal


@rule("constant-for-size", "number")
def _constant_for_size(step: Step, number: int) -> jax.Array:
    assert step.setting.padding
    return step.setting.padding.constants[number]


@rule("iota", "dimensions")
def _iota(step: Step, dimensions: Axes) -> jax.Array:
    return lax.broadcasted_iota(step.result.dtype, step.result.dims, dimensions[0])


@rule("get-dimension-size", "dimensions")
def _size(step: Step, _: jax.Array, dimensions: Axes) -> jax.Array:
    return step.length(step.types[0], dimensions[0])


@rule("set-dimension-size", "dimensions")
def _resize(step: Step, x: jax.Array, size: jax.Array, dimensions: Axes) -> jax.Array:
    """TensorFlow 2.14 tells a list the size that it has already."""
    step.require(size == step.length(step.types[0], dimensions[0]))
    return x


@rule("tuple")
def _tuple(_: Step, *elements: Value) -> Value:
    return elements


@rule("get-tuple-element", "tuple_index")
def _element(_: Step, elements: Value, tuple_index: int = 0) -> Value:
    return elements[tuple_index]


@rule("broadcast", "dimensions")
def _broadcast(step: Step, x: jax.Array, dimensions: Axes = ()) -> jax.Array:
    return lax.broadcast_in_dim(x, step.result.dims, dimensions)


@rule("reshape", "dimensions")
def _reshape(step: Step, x: Value, dimensions: Axes = ()) -> Value:
    return x if step.types[0].dims == step.result.dims else x.reshape(step.result.dims)


@rule("transpose", "dimensions")
def _transpose(_: Step, x: jax.Array, dimensions: Axes = ()) -> jax.Array:
    return lax.transpose(x, dimensions)


@rule("reverse", "dimensions")
def _reverse(_: Step, x: jax.Array, dimensions: Axes = ()) -> jax.Array:
    return lax.rev(x, dimensions)


@rule("concatenate", "dimensions")
def _concatenate(_: Step, *parts: jax.Array, dimensions: Axes) -> jax.Array:
    return lax.concatenate(parts, dimensions[0])


@rule("slice", "slice_dimensions")
def _slice(
    step: Step, x: jax.Array, slice_dimensions: Sequence[Mapping[str, int]] = ()
) -> jax.Array:
    starts = [each.get("start", 0) for each in slice_dimensions]
    strides = [each["stride"] for each in slice_dimensions]
    limits = [
        start + max(0, (size - 1) * stride + 1)
        for start, size, stride in zip(starts, step.result.dims, strides, strict=True)
    ]
    return lax.slice(x, starts, limits, strides)


@rule("pad", "padding_config")
def _pad(
    _: Step, x: jax.Array, fill: jax.Array, padding_config: Any = None
) -> jax.Array:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    axes = padding_config["dimensions"] if padding_config else ()
    return lax.pad(x, fill, [tuple(each.get(n, 0) for n in names) for each in axes])
