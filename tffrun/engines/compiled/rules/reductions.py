"""Opcodes that combine elements along axes. Padding is masked on its way in."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tffrun.engines.compiled.hlo import Computation, is_float
from tffrun.engines.compiled.rules.elementwise import PLAIN
from tffrun.engines.compiled.translation import Site, Traced, rule

_FEW_ROWS = 16


def combiner(computation: Computation) -> str:
    """Returns the opcode that a computation applies to its two parameters, if any."""
    root = computation.instructions[computation.root]
    operands = (computation.instructions[at] for at in root.operands)
    numbers = [(o.opcode, o.options.get("parameter_number", 0)) for o in operands]
    return root.opcode if numbers == [("parameter", 0), ("parameter", 1)] else ""


def neutral(opcode: str, dtype: np.dtype) -> np.ndarray | None:
    """Returns the value that changes nothing under this opcode, if one is known."""
    if dtype.kind == "b":
        values: dict[str, Any] = {"and": True, "or": False}
    else:
        limits = np.iinfo(dtype) if dtype.kind in "iu" else None
        least, most = (limits.min, limits.max) if limits else (-np.inf, np.inf)
        values = {"add": 0, "multiply": 1, "maximum": least, "minimum": most}
    return np.array(values[opcode], dtype) if opcode in values else None


def reduced(x: jax.Array, opcode: str, axes: Sequence[int]) -> jax.Array:
    """Combines along these axes, with an opcode that has a `neutral` value."""
    result = lax.reduce(x, neutral(opcode, x.dtype), PLAIN[opcode], axes)
    if opcode in ("maximum", "minimum") and is_float(x.dtype):
        # Some of XLA's code for these skips a NaN.
        return jnp.where(jnp.isnan(x).any(tuple(axes)), np.nan, result)
    return result


def precision_of(site: Site, config: Any) -> lax.Precision | None:
    """A product may ask for all its digits, as one from JAX can."""
    if unknown := (config or {}).keys() - {"operand_precision"}:
        raise site.instruction.refused(f"has the option {min(unknown)}")
    return lax.Precision.HIGHEST if config and any(*config.values()) else None


@rule("reduce", "dimensions")
def _reduce(site: Site, *operands: jax.Array, dimensions: Sequence[int] = ()) -> Traced:
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    opcode, kind = combiner(site.instruction.called[0]), site.types[0]
    if (nothing := neutral(opcode, arrays[0].dtype)) is not None:
        masked = site.mask(arrays[0], kind, dimensions, nothing)
        result = reduced(masked, opcode, dimensions)
        is_plain = site.operands[1].literal == nothing
        return result if is_plain else PLAIN[opcode](result, starts[0])
    if set(dimensions) & set(kind.padded):
        raise site.instruction.refused("searches along the batch")

    def combine_tuples(left: Traced, right: Traced) -> Traced:
        result, _ = site.run(0, [*left, *right], may_simplify=True)
        return result if len(arrays) > 1 else (result,)

    results = lax.reduce(arrays, starts, combine_tuples, dimensions)
    return results if len(arrays) > 1 else results[0]


@rule("dot", "dot_dimension_numbers", "precision_config")
def _dot(
    site: Site,
    left: jax.Array,
    right: jax.Array,
    dot_dimension_numbers: Any = None,
    precision_config: Any = None,
) -> jax.Array:
    given = dot_dimension_numbers or {}
    summed, paired = (
        [given.get(f"{side}_{kind}_dimensions", ()) for side in ("lhs", "rhs")]
        for kind in ("contracting", "batch")
    )
    left = site.mask(left, site.types[0], summed[0], 0)
    right = site.mask(right, site.types[1], summed[1], 0)
    is_matrices = left.ndim == right.ndim == 2 and len(summed[0]) == 1 and not paired[0]
    if site.setting.on_cpu and is_matrices and left.dtype.itemsize >= 4:
        rows = list(map(jnp.moveaxis, (left, right), summed, (0, 0)))
        if 0 < len(rows[0]) <= _FEW_ROWS < min(site.result.dims):
            # Such as a layer's gradient. As a sum of products it fuses with the update
            # of the weights, which are then passed over once and not three times. The
            # barrier keeps the factors from being fused in too.
            rows = lax.optimization_barrier(rows)
            return functools.reduce(lax.add, map(jnp.outer, *rows))
    if site.setting.on_cpu and is_matrices and summed[0][0] == 0:
        # XLA's quick code for products does not take a transposed left side.
        left, summed = lax.optimization_barrier(left.T), [(1,), summed[1]]
    precision = precision_of(site, precision_config)
    return lax.dot_general(left, right, (summed, paired), precision, site.result.dtype)


class _Features:
    """The statistics of batch normalisation, over all axes but one."""

    def __init__(self, site: Site, axis: int) -> None:
        self._site, self._axis, self._kind = site, axis, site.types[0]
        self._others = [at for at in range(len(self._kind.dims)) if at != axis]
        lengths = (site.length(self._kind, at) for at in self._others)
        self.count = jnp.asarray(math.prod(lengths), self._kind.dtype)

    def sum(self, x: jax.Array) -> jax.Array:
        return self._site.mask(x, self._kind, self._others, 0).sum(self._others)

    def spread(self, x: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(x, self._kind.dims, [self._axis])


@rule("batch-norm-inference", "epsilon", "feature_index")
def _normalize(
    site: Site, x: jax.Array, *others: jax.Array, epsilon: float, feature_index: int = 0
) -> jax.Array:
    scale, offset, mean, variance = others
    spread = _Features(site, feature_index).spread
    factor = scale * lax.rsqrt(variance + epsilon)
    return (x - spread(mean)) * spread(factor) + spread(offset)


@rule("batch-norm-training", "epsilon", "feature_index")
def _measure_and_normalize(
    site: Site, x: jax.Array, scale: jax.Array, offset: jax.Array, **options: Any
) -> Traced:
    features = _Features(site, options.get("feature_index", 0))
    mean = features.sum(x) / features.count
    variance = features.sum(jnp.square(x - features.spread(mean))) / features.count
    return _normalize(site, x, scale, offset, mean, variance, **options), mean, variance


@rule("batch-norm-grad", "epsilon", "feature_index")
def _normalize_backwards(
    site: Site, x: jax.Array, *others: jax.Array, epsilon: float, feature_index: int = 0
) -> Traced:
    scale, mean, variance, slope = others
    features = _Features(site, feature_index)
    spread, factor = features.spread, lax.rsqrt(variance + epsilon)
    normal = (x - spread(mean)) * spread(factor)
    to_scale, to_offset = features.sum(slope * normal), features.sum(slope)
    absorbed = (spread(to_offset) + normal * spread(to_scale)) / features.count
    return spread(scale * factor) * (slope - absorbed), to_scale, to_offset
