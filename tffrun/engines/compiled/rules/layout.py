"""Opcodes that make arrays, or move their elements to places known in advance."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from tffrun.engines.compiled.translation import Site, Traced, rule

Axes = Sequence[int]


@rule("constant")
def _constant(site: Site) -> Traced:
    return site.sealed(site.instruction.literal)


@rule("constant-for-size", "number", "at_full_size")
def _constant_for_size(site: Site, number: int, **_: int) -> jax.Array:
    assert site.setting.padding
    return site.setting.padding.constants[number]


@rule("iota", "dimensions")
def _iota(site: Site, dimensions: Axes) -> jax.Array:
    kind = site.result
    return site.sealed(lax.broadcasted_iota(kind.dtype, kind.dims, dimensions[0]))


@rule("get-dimension-size", "dimensions")
def _size(site: Site, _: jax.Array, dimensions: Axes) -> jax.Array:
    return site.length(site.types[0], dimensions[0])


@rule("set-dimension-size", "dimensions")
def _resize(site: Site, x: jax.Array, size: jax.Array, dimensions: Axes) -> jax.Array:
    """Only to the size that an axis has already, which is what `EnsureShape` asks."""
    site.require(size == site.length(site.types[0], dimensions[0]))
    return x


@rule("tuple")
def _tuple(_: Site, *elements: Traced) -> Traced:
    return elements


@rule("get-tuple-element", "tuple_index")
def _element(_: Site, elements: Traced, tuple_index: int = 0) -> Traced:
    return elements[tuple_index]


@rule("broadcast", "dimensions")
def _broadcast(site: Site, x: jax.Array, dimensions: Axes = ()) -> jax.Array:
    return lax.broadcast_in_dim(x, site.result.dims, dimensions)


@rule("reshape", "dimensions")
def _reshape(site: Site, x: Traced, dimensions: Axes = ()) -> Traced:
    return x if site.types[0].dims == site.result.dims else x.reshape(site.result.dims)


@rule("transpose", "dimensions")
def _transpose(_: Site, x: jax.Array, dimensions: Axes = ()) -> jax.Array:
    return lax.transpose(x, dimensions)


@rule("reverse", "dimensions")
def _reverse(_: Site, x: jax.Array, dimensions: Axes = ()) -> jax.Array:
    return lax.rev(x, dimensions)


@rule("concatenate", "dimensions")
def _concatenate(_: Site, *parts: jax.Array, dimensions: Axes) -> jax.Array:
    return lax.concatenate(parts, dimensions[0])


@rule("slice", "slice_dimensions")
def _slice(
    site: Site, x: jax.Array, slice_dimensions: Sequence[Mapping[str, int]] = ()
) -> jax.Array:
    starts = [each.get("start", 0) for each in slice_dimensions]
    strides = [each["stride"] for each in slice_dimensions]
    limits = [
        start + max(0, (size - 1) * stride + 1)
        for start, size, stride in zip(starts, site.result.dims, strides, strict=True)
    ]
    return lax.slice(x, starts, limits, strides)


@rule("pad", "padding_config")
def _pad(
    site: Site, x: jax.Array, fill: jax.Array, padding_config: Any = None
) -> jax.Array:
    edges, axes = [], padding_config["dimensions"] if padding_config else ()
    for given, before, after in zip(axes, x.shape, site.result.dims, strict=True):
        low, gap = given.get("edge_padding_low", 0), given.get("interior_padding", 0)
        edges.append((low, after - low - before - gap * max(0, before - 1), gap))
    return lax.pad(x, fill, edges)
