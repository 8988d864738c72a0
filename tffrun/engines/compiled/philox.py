"""TensorFlow's random numbers, in JAX.

XLA's own draws differ from TensorFlow's. These are those of its CPU and GPU kernels:
Philox 4x32-10, whose block `i` has the counter plus `i`, laid out in row-major order.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_SCRAMBLING_KEY = np.uint64(0x02461E29_3EC8F720)
_ROUNDS = 10
_HALF = np.uint64(32)
_LEAST_UNIFORM = 1e-7  # Keeps a normal draw's logarithm finite.


def scramble(seed: jax.Array, on_cpu: bool) -> jax.Array:
    """Returns the key and the two halves of the counter that a seed stands for."""
    low, high = lax.bitcast_convert_type(seed.astype(np.int64), np.uint64)
    words = _block(jnp.asarray(_SCRAMBLING_KEY), low, high, on_cpu)
    return jnp.stack([_join(*words[:2]), np.uint64(0), _join(*words[2:])])


def draw(
    name: str,
    operands: Sequence[jax.Array],
    dims: Sequence[int],
    dtype: str,
    on_cpu: bool,
) -> jax.Array:
    """Returns the bits of a draw, as the unsigned `dtype` of the same width."""
    key, counter, *bounds = operands
    size, is_wide = math.prod(dims), dtype == "uint64"
    low = counter[0] + lax.iota(np.uint64, math.ceil(size / (2 if is_wide else 4)))
    words = _block(
        key[0], low, counter[1] + (low < counter[0]).astype(np.uint64), on_cpu
    )
    pairs = words[:2], words[2:]

    if name in ("uniform", "normal"):
        if name == "uniform" and not is_wide:
            # A 16-bit float takes as many of the low bits as its fraction has.
            (digits,) = bounds
            words = [word << (np.uint32(23) - digits) for word in words]
        found = [_double(*p) for p in pairs] if is_wide else list(map(_single, words))
        if name == "normal":
            found = [
                x for two in zip(*[iter(found)] * 2, strict=True) for x in _normal(*two)
            ]
    else:
        found = [_join(*pair) for pair in pairs] if is_wide else words
        if name == "integers":
            least, limit = (lax.bitcast_convert_type(b, dtype) for b in bounds)
            found = [least + bits % (limit - least) for bits in found]
    flat = lax.bitcast_convert_type(jnp.stack(found, -1), dtype).reshape(-1)
    return flat[:size].reshape(dims)


def _block(
    key: jax.Array, low: jax.Array, high: jax.Array, on_cpu: bool
) -> list[jax.Array]:
    def mix(_: jax.Array, state: Any) -> Any:
        words, keys = state
        (low_0, high_0), (low_1, high_1) = (
            _halves(word.astype(np.uint64) * multiplier)
            for word, multiplier in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        words = [high_1 ^ words[1] ^ keys[0], low_1, high_0 ^ words[3] ^ keys[1], low_0]
        return words, [each + step for each, step in zip(keys, _KEY_STEPS, strict=True)]

    # Unrolled, XLA's CPU code would do all the rounds again for each of the four words.
    start = [*_halves(low), *_halves(high)], _halves(key)
    return lax.fori_loop(0, _ROUNDS, mix, start, unroll=not on_cpu)[0]


def _halves(wide: jax.Array) -> list[jax.Array]:
    return [wide.astype(np.uint32), (wide >> _HALF).astype(np.uint32)]


def _join(low: jax.Array, high: jax.Array) -> jax.Array:
    return low.astype(np.uint64) | high.astype(np.uint64) << _HALF


def _single(word: jax.Array) -> jax.Array:
    """The low 23 bits are the fraction of a number from 1 to 2."""
    bits = word & np.uint32(0x7FFFFF) | np.uint32(127 << 23)
    return lax.bitcast_convert_type(bits, np.float32) - 1


def _double(high: jax.Array, low: jax.Array) -> jax.Array:
    bits = _join(low, high & np.uint32(0xFFFFF)) | np.uint64(1023 << 52)
    return lax.bitcast_convert_type(bits, np.float64) - 1


def _normal(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Box and Muller's transform."""
    radius = jnp.sqrt(-2 * jnp.log(jnp.maximum(first, _LEAST_UNIFORM)))
    angle = 2 * math.pi * second
    return jnp.sin(angle) * radius, jnp.cos(angle) * radius
