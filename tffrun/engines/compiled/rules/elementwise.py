"""Opcodes whose every element follows from the same one of their operands."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tffrun.engines.compiled.hlo import is_float
from tffrun.engines.compiled.translation import Site, rule

PLAIN = {
    "abs": lax.abs,
    "add": lax.add,
    "and": lax.bitwise_and,
    "atan2": lax.atan2,
    "cbrt": lax.cbrt,
    "ceil": lax.ceil,
    "clamp": lax.clamp,
    "copy": lambda x: x,
    "cosine": lax.cos,
    "erf": lax.erf,
    "exponential": lax.exp,
    "exponential-minus-one": lax.expm1,
    "floor": lax.floor,
    "is-finite": lax.is_finite,
    "log": lax.log,
    "log-plus-one": lax.log1p,
    "logistic": lax.logistic,
    "maximum": lax.max,
    "minimum": lax.min,
    "multiply": lax.mul,
    "negate": lax.neg,
    "not": lax.bitwise_not,
    "opt-barrier": lax.optimization_barrier,
    "or": lax.bitwise_or,
    "power": lax.pow,
    "round-nearest-afz": lax.round,
    "round-nearest-even": jnp.round,
    "rsqrt": lax.rsqrt,
    "select": lax.select,
    "shift-left": lax.shift_left,
    "shift-right-arithmetic": lax.shift_right_arithmetic,
    "shift-right-logical": lax.shift_right_logical,
    "sign": lax.sign,
    "sine": lax.sin,
    "subtract": lax.sub,
    "tan": lax.tan,
    "tanh": lax.tanh,
    "xor": lax.bitwise_xor,
}
_COMPARISONS = {
    "EQ": lax.eq,
    "NE": lax.ne,
    "LT": lax.lt,
    "LE": lax.le,
    "GT": lax.gt,
    "GE": lax.ge,
}

# XLA would merge these with the op that reads them, as it would a quotient.
_MERGED = frozenset({"multiply", "exponential", "power", "rsqrt"})


def _plain(site: Site, *operands: jax.Array) -> jax.Array:
    opcode = site.instruction.opcode
    result = PLAIN[opcode](*operands)
    return site.sealed(result) if opcode in _MERGED else result


for _opcode in PLAIN:
    rule(_opcode)(_plain)


@rule("sqrt")
def _sqrt(site: Site, x: jax.Array) -> jax.Array:
    return site.sealed(lax.sqrt(x) if site.setting.on_cpu else exact_sqrt(x))


def exact_sqrt(x: jax.Array) -> jax.Array:
    """XLA's root on a GPU is exact only in double precision."""
    wide = lax.convert_element_type(x, np.float64)
    return lax.convert_element_type(lax.sqrt(wide), x.dtype)


@rule("divide")
@rule("remainder")
def _divide(site: Site, dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    if np.issubdtype(divisor.dtype, np.integer):
        site.require(divisor != 0, site.result)
    elif site.setting.is_strict:
        # XLA would multiply by the reciprocal of a divisor that is broadcast. This one
        # is not, and gives the same, as NaN over anything is NaN.
        divisor = lax.select(jnp.isnan(dividend), dividend, divisor)
    function = lax.div if site.instruction.opcode == "divide" else lax.rem
    return site.sealed(function(dividend, divisor))


@rule("compare", "comparison_direction", "comparison_type", "comparison_order")
def _compare(
    site: Site, left: jax.Array, right: jax.Array, **options: str
) -> jax.Array:
    is_total = any("TOTAL" in str(each).upper() for each in options.values())
    if is_total and is_float(left.dtype):
        raise site.instruction.refused("orders NaNs")
    return _COMPARISONS[options["comparison_direction"]](left, right)


@rule("convert")
def _convert(site: Site, x: jax.Array) -> jax.Array:
    dtype = np.dtype(site.result.dtype)
    if x.dtype == dtype:
        return x
    if is_float(x.dtype) and dtype.kind in "iu":
        # What becomes of a number that does not fit is up to the processor.
        limits, wide = np.iinfo(dtype), x.astype(jnp.promote_types(x.dtype, "f4"))
        fits = (wide > float(limits.min - 1)) & (wide < float(limits.max + 1))
        site.require(fits, site.result)
    converted = lax.convert_element_type(x, dtype)
    is_narrowed = {x.dtype.kind, dtype.kind} <= {"i", "u"} and (
        x.dtype.itemsize > dtype.itemsize
    )
    if is_narrowed and site.setting.is_strict and site.instruction.origin != "Cast":
        # The lowering has narrowed an index, which the program did not ask for.
        site.require(converted.astype(x.dtype) == x, site.result)
    return site.sealed(converted)


@rule("reduce-precision", "exponent_bits", "mantissa_bits")
def _reduce_precision(
    _: Site, x: jax.Array, exponent_bits: int, mantissa_bits: int = 0
) -> jax.Array:
    return lax.reduce_precision(x, exponent_bits, mantissa_bits)


@rule("bitcast-convert")
def _bitcast(site: Site, x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(site.result.dtype))
