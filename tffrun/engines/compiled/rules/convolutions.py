"""Opcodes that slide a window: convolutions, pooling and its gradient.

XLA's CPU code for the two gradients is many times slower than its matrix products and
plain loops, so the usual cases are written as those.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import custom_batching, lax

from tffrun.engines.compiled.rules.elementwise import PLAIN
from tffrun.engines.compiled.rules.reductions import combiner, neutral, precision_of
from tffrun.engines.compiled.translation import Site, rule

_MAX_SLICES = 49


class Window(NamedTuple):
    """Each field has an entry for each axis."""

    sizes: list[int]
    strides: list[int]
    padding: list[tuple[int, int]]
    spread: list[int]  # Of the operand's elements.
    dilation: list[int]  # Of the window's.
    reversed: list[bool]

    @classmethod
    def of(cls, option: Any) -> "Window":
        def each(name: str) -> list[Any]:
            return (
                [axis.get(name, 0) for axis in option["dimensions"]] if option else []
            )

        return cls(
            each("size"),
            each("stride"),
            list(zip(each("padding_low"), each("padding_high"), strict=True)),
            each("base_dilation"),
            each("window_dilation"),
            each("window_reversal"),
        )


def axes_of(given: Any) -> lax.ConvDimensionNumbers:
    """Returns a convolution's axes in JAX's order: two named ones, then the spatial."""
    return lax.ConvDimensionNumbers(
        *(
            (
                *(given.get(f"{array}_{name}_dimension", 0) for name in names),
                *given.get(f"{array}_spatial_dimensions", ()),
            )
            for array, names in [
                ("input", ["batch", "feature"]),
                ("kernel", ["output_feature", "input_feature"]),
                ("output", ["batch", "feature"]),
            ]
        )
    )


@rule(
    "convolution",
    "window",
    "convolution_dimension_numbers",
    "feature_group_count",
    "batch_group_count",
    "precision_config",
)
def _convolution(
    site: Site,
    x: jax.Array,
    kernel: jax.Array,
    convolution_dimension_numbers: Any,
    window: Any = None,
    precision_config: Any = None,
    **groups: int,
) -> jax.Array:
    axes, shape = axes_of(convolution_dimension_numbers), Window.of(window)
    # A filter's gradient sums over the batch, which then stands as the features.
    x = site.mask(x, site.types[0], [axes.lhs_spec[1]], 0)
    kernel = site.mask(kernel, site.types[1], [axes.rhs_spec[1]], 0)
    pairs = zip(axes.rhs_spec[2:], shape.reversed, strict=True)
    kernel = lax.rev(kernel, [axis for axis, is_reversed in pairs if is_reversed])
    if not site.setting.on_cpu:
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=shape.strides,
            padding=shape.padding,
            lhs_dilation=shape.spread,
            rhs_dilation=shape.dilation,
            dimension_numbers=axes,
            precision=precision_of(site, precision_config),
        )
        # A filter's gradient has the features where a convolution has the batch.
        if axes.lhs_spec[1] < axes.lhs_spec[0] and set(groups.values()) <= {1}:
            return _filter_gradient(convolve, axes)(x, kernel)
        return convolve(x, kernel, **groups)

    edges = [(0, 0, 0)] * x.ndim
    for axis, (low, high), gap in zip(
        axes.lhs_spec[2:], shape.padding, shape.spread, strict=True
    ):
        edges[axis] = low, high, gap - 1
    x = lax.pad(x, np.zeros((), x.dtype), edges)
    places = [site.result.dims[axis] for axis in axes.out_spec[2:]]
    is_filter = 0 < math.prod(places) < min(math.prod(shape.sizes), _MAX_SLICES + 1)
    if is_filter and set(groups.values()) <= {1}:
        found = _as_one_product(x, kernel, shape, axes, places)
    else:
        found = _in_usual_layout(x, kernel, shape, axes, groups)
    batch, feature, *spatial = axes.out_spec
    return found.transpose(np.argsort([batch, *spatial, feature]))


def _filter_gradient(
    convolve: Callable[..., jax.Array], axes: lax.ConvDimensionNumbers
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns `convolve`, in a form that reaches cuDNN's kernel for it when vectorised.

    JAX would make the lanes groups of features. That is a forward convolution whose
    window is as large as the image. With the lanes as groups of the batch, XLA knows it
    for the gradient of a grouped convolution.
    """
    function = custom_batching.custom_vmap(lambda x, slope: convolve(x, slope))

    @function.def_vmap
    def in_lanes(width: int, is_own: Sequence[bool], *operands: jax.Array) -> Any:
        joined = []
        for x, own, (axis, *_) in zip(operands, is_own, axes[:2], strict=True):
            x = jnp.moveaxis(x if own else lax.broadcast(x, [width]), 0, axis)
            joined.append(lax.collapse(x, axis, axis + 2))
        found, axis = convolve(*joined, batch_group_count=width), axes.out_spec[1]
        apart = (*found.shape[:axis], width, -1, *found.shape[axis + 1 :])
        return jnp.moveaxis(found.reshape(apart), axis, 0), True

    return function


def _in_usual_layout(
    x: jax.Array,
    kernel: jax.Array,
    window: Window,
    axes: lax.ConvDimensionNumbers,
    groups: Mapping[str, int],
) -> jax.Array:
    """XLA's quick code takes only that, with features last, and no padding."""
    batch, feature, *spatial = axes.lhs_spec
    x = x.transpose(batch, *spatial, feature)
    kernel = kernel.transpose(*axes.rhs_spec[2:], *axes.rhs_spec[1::-1])
    last = x.ndim - 1
    images = (0, last, *range(1, last))
    usual = lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)
    return lax.conv_general_dilated(
        x, kernel, window.strides, "VALID", None, window.dilation, usual, **groups
    )


def _as_one_product(
    x: jax.Array,
    kernel: jax.Array,
    window: Window,
    axes: lax.ConvDimensionNumbers,
    places: Sequence[int],
) -> jax.Array:
    """For a large window that stops at few `places`, as a filter's gradient has."""
    x = x.transpose(*axes.lhs_spec[1:], axes.lhs_spec[0])  # The summed axes first.
    kernel = kernel.transpose(*axes.rhs_spec[1:], axes.rhs_spec[0])

    def under(place: Sequence[int]) -> jax.Array:
        each = zip(place, window.strides, window.sizes, window.dilation, strict=True)
        cuts = (
            slice(n * by, n * by + (size - 1) * gap + 1, gap)
            for n, by, size, gap in each
        )
        return x[:, *cuts]

    patches = jnp.concatenate(list(map(under, np.ndindex(*places))), -1)
    product = jnp.tensordot(patches, kernel, [tuple(range(x.ndim - 1))] * 2)
    return jnp.moveaxis(product.reshape(*places, x.shape[-1], -1), -2, 0)


def _tiles(site: Site, x: jax.Array, window: Window) -> list[jax.Array] | None:
    """Returns the elements at each place of the windows, if those tile `x`."""
    if not (
        site.setting.on_cpu
        and window.sizes == window.strides
        and math.prod(window.sizes) <= _MAX_SLICES
        and set(window.padding) == {(0, 0)}
        and {*window.spread, *window.dilation} == {1}
    ):
        return None
    ends = [
        length - length % size
        for length, size in zip(x.shape, window.sizes, strict=True)
    ]
    if not all(ends):
        return None
    split = [
        n
        for end, size in zip(ends, window.sizes, strict=True)
        for n in (end // size, size)
    ]
    x = lax.slice(x, [0] * x.ndim, ends).reshape(split)
    return [
        x[*(index for at in place for index in (slice(None), at))]
        for place in np.ndindex(*window.sizes)
    ]


@rule("reduce-window", "window")
def _pool(site: Site, x: jax.Array, _: jax.Array, window: Any = None) -> jax.Array:
    opcode, shape = combiner(site.instruction.called[0]), Window.of(window)
    start = site.operands[1].literal
    if neutral(opcode, x.dtype) is None or start is None:
        raise site.instruction.refused("combines in a way of its own")
    if tiles := _tiles(site, x, shape):
        return functools.reduce(PLAIN[opcode], tiles, jnp.full_like(tiles[0], start))
    return lax.reduce_window(x, start, PLAIN[opcode], *shape[:5])


@rule("select-and-scatter", "window")
def _unpool(
    site: Site, x: jax.Array, slope: jax.Array, start: jax.Array, window: Any
) -> jax.Array:
    select, scatter = site.instruction.called
    direction = select.instructions[select.root].options.get("comparison_direction")
    if (combiner(select), direction, combiner(scatter)) != ("compare", "GE", "add"):
        raise site.instruction.refused("is not the gradient of max pooling")
    shape, least = Window.of(window), neutral("maximum", x.dtype)
    if tiles := _tiles(site, x, shape):
        return _unpool_tiles(site, tiles, slope, shape.sizes) + start
    _, backwards = jax.vjp(
        lambda x: lax.reduce_window(x, least, lax.max, *shape[:3]), x
    )
    return backwards(slope)[0] + start


def _unpool_tiles(
    site: Site, tiles: Sequence[jax.Array], slope: jax.Array, sizes: Sequence[int]
) -> jax.Array:
    """The first of a window's largest elements gets its slope."""
    most, chosen = tiles[0], jnp.zeros(slope.shape, np.int32)
    for place, tile in enumerate(tiles[1:], 1):
        most, chosen = (
            lax.max(most, tile),
            jnp.where(tile > most, np.int32(place), chosen),
        )
    split = [*itertools.chain(*zip(slope.shape, sizes, strict=True))]
    outer, inner = range(0, len(split), 2), range(1, len(split), 2)
    places = np.arange(len(tiles), dtype=np.int32).reshape(sizes)
    spread = functools.partial(
        lax.broadcast_in_dim, shape=split, broadcast_dimensions=outer
    )
    is_chosen = spread(chosen) == lax.broadcast_in_dim(places, split, inner)
    whole = jnp.where(is_chosen, spread(slope), 0).reshape(
        np.multiply(slope.shape, sizes)
    )
    rest = zip(site.result.dims, whole.shape, strict=True)
    return jnp.pad(whole, [(0, wanted - found) for wanted, found in rest])
