"""Opcodes that take indices. XLA clamps or drops one that is out of range."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tffrun.engines.compiled.hlo import Array
from tffrun.engines.compiled.rules.reductions import combiner
from tffrun.engines.compiled.translation import Site, rule

# The fields of their dimension numbers, in JAX's order. The two lists correspond.
_GATHER_AXES = (
    *("offset_dims", "collapsed_slice_dims", "start_index_map"),
    *("operand_batching_dims", "start_indices_batching_dims"),
)
_SCATTER_AXES = (
    *("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"),
    *("input_batching_dims", "scatter_indices_batching_dims"),
)


@rule("dynamic-slice")
def _dynamic_slice(site: Site, x: jax.Array, *starts: jax.Array) -> jax.Array:
    _require_window(site, site.result, starts)
    return lax.dynamic_slice(x, list(map(_unsigned, starts)), site.result.dims)


@rule("dynamic-update-slice")
def _dynamic_update(
    site: Site, x: jax.Array, update: jax.Array, *starts: jax.Array
) -> jax.Array:
    _require_window(site, site.types[1], starts)
    return lax.dynamic_update_slice(x, update, list(map(_unsigned, starts)))


def _unsigned(index: jax.Array) -> jax.Array:
    """JAX would count a negative index from the end, with more ops for each."""
    return index.astype(f"uint{8 * index.dtype.itemsize}")


def _require_window(site: Site, window: Array, starts: Sequence[jax.Array]) -> None:
    for axis, start in enumerate(starts):
        if isinstance(start, jax.Array) or start != 0:
            site.require(
                (start >= 0) & (start <= _last_start(site, window, axis, axis))
            )


def _last_start(site: Site, window: Array, axis: int, operand_axis: int) -> Any:
    """Returns where a window can start, in the padded operand and in the real one."""
    operand = site.types[0]
    last = np.int32(operand.dims[operand_axis] - window.dims[axis])
    if operand_axis not in operand.padded:
        return last
    return jnp.minimum(
        last, site.length(operand, operand_axis) - site.length(window, axis)
    )


@rule("gather", "gather_dimension_numbers")
def _gather(
    site: Site, x: jax.Array, indices: jax.Array, gather_dimension_numbers: Any
) -> jax.Array:
    layout = _Windows(site, site.result, gather_dimension_numbers, _GATHER_AXES)
    numbers = lax.GatherDimensionNumbers(*layout.numbers)
    return lax.gather(x, layout.checked(indices), numbers, layout.sizes, mode="clip")


@rule("scatter", "scatter_dimension_numbers")
def _scatter(
    site: Site,
    x: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    scatter_dimension_numbers: Any,
) -> jax.Array:
    kind = site.types[2]
    layout = _Windows(site, kind, scatter_dimension_numbers, _SCATTER_AXES)
    if (how := combiner(site.instruction.called[0])) not in ("add", "subtract"):
        raise site.instruction.refused("does not add, so its order would matter")
    updates = site.mask(updates if how == "add" else -updates, kind, kind.padded, 0)
    numbers = lax.ScatterDimensionNumbers(*layout.numbers)
    # An index that is out of range is padding, or else makes the run unsound.
    mode = lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return lax.scatter_add(x, layout.checked(indices), updates, numbers, mode=mode)


class _Windows:
    """The windows of the first operand that a gather reads, or a scatter writes."""

    def __init__(
        self, site: Site, windows: Array, given: Mapping[str, Any], names: Sequence[str]
    ) -> None:
        if unknown := given.keys() - {*names, "index_vector_dim"}:
            raise site.instruction.refused(f"has the option {min(unknown)}")
        self._site, self._windows = site, windows
        self._vector_axis = given.get("index_vector_dim", 0)
        self.numbers = [tuple(given.get(name, ())) for name in names]
        # `checked` moves the vectors' axis to the end.
        self.numbers[4] = tuple(at - (at > self._vector_axis) for at in self.numbers[4])
        axes = range(len(site.types[0].dims))
        kept = (at for at in axes if at not in self.numbers[1] + self.numbers[3])
        self._axes = dict(zip(kept, self.numbers[0], strict=True))
        self.sizes = [
            windows.dims[self._axes[a]] if a in self._axes else 1 for a in axes
        ]

    def checked(self, indices: jax.Array) -> jax.Array:
        """Requires them to be in range, and returns them with their vectors last."""
        site, axis = self._site, self._vector_axis
        if axis == indices.ndim:
            indices = indices[..., None]
        lasts = [
            _last_start(site, self._windows, self._axes[at], at)
            if at in self._axes
            else site.length(site.types[0], at) - np.int32(1)
            for at in self.numbers[2]
        ]
        if lasts:
            last = lax.broadcast_in_dim(jnp.stack(lasts), indices.shape, [axis])
            site.require((indices >= 0) & (indices <= last), site.types[1])
        return jnp.moveaxis(indices, axis, -1)
