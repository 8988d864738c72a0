"""Opcodes whose every element follows from the same one of their operands."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tffrun.engines.compiled.translation import Site, rule

PLAIN = {
    "abs": lax.abs,
    "add": lax.add,
    "and": lax.bitwise_and,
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
    "or": lax.bitwise_or,
    "power": lax.pow,
    "round-nearest-even": jnp.round,
    "rsqrt": lax.rsqrt,
    "select": lax.select,
    "shift-left": lax.shift_left,
    "shift-right-arithmetic": lax.shift_right_arithmetic,
    "shift-right-logical": lax.shift_right_logical,
    "sign": lax.sign,
    "sine": lax.sin,
    "sqrt": lax.sqrt,
    "subtract": lax.sub,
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

for _opcode, _function in PLAIN.items():
    rule(_opcode)(lambda _, *operands, function=_function: function(*operands))


@rule("divide")
@rule("remainder")
def _divide(site: Site, dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    if np.issubdtype(divisor.dtype, np.integer):
        site.require(divisor != 0, site.result)
    function = lax.div if site.instruction.opcode == "divide" else lax.rem
    return function(dividend, divisor)


@rule("compare", "comparison_direction", "comparison_type", "comparison_order")
def _compare(
    site: Site, left: jax.Array, right: jax.Array, **options: str
) -> jax.Array:
    is_total = any("TOTAL" in str(each).upper() for each in options.values())
    if is_total and np.issubdtype(left.dtype, np.floating):
        raise site.instruction.refused("orders NaNs")
    return _COMPARISONS[options["comparison_direction"]](left, right)


@rule("convert")
def _convert(site: Site, x: jax.Array) -> jax.Array:
    dtype = np.dtype(site.result.dtype)
    if np.issubdtype(x.dtype, np.floating) and np.issubdtype(dtype, np.integer):
        # What becomes of a number that does not fit is up to the processor.
        limits = np.iinfo(dtype)
        fits = (x > float(limits.min - 1)) & (x < float(limits.max + 1))
        site.require(fits, site.result)
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


@rule("bitcast-convert")
def _bitcast(site: Site, x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(site.result.dtype))
