"""TensorFlow's random bits, which are those of Philox 4x32-10, in plain Python."""

from collections.abc import Iterator
from typing import Any

import numpy as np

_WORD, _TWO_WORDS = 2**32 - 1, 2**64 - 1
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
_FEW_BLOCKS, _MANY_BLOCKS = 16, 4096


def words(seed: int, other: int, expected: int) -> Iterator[int]:
    """Yields the 32-bit words of a generator with these seeds, for ever."""
    key, high, done = seed & _TWO_WORDS, other & _TWO_WORDS, 0
    if expected < 4 * _FEW_BLOCKS:  # NumPy's calls cost more than these few sums.
        while done < _FEW_BLOCKS:
            yield from _block(done, high, key)
            done += 1
    while True:
        count = min(_MANY_BLOCKS, max(expected // 4 + 1, done))
        counters = np.arange(done, done := done + count, dtype=np.uint64)
        yield from np.stack(_block(counters, high, key), 1).ravel().tolist()


def stateless_pair(seed: np.ndarray) -> np.ndarray:
    """Returns the two 64-bit integers that a stateless op draws first."""
    low, high = (each & _TWO_WORDS for each in seed.tolist())
    a, b, c, d = _block(low, high, _SCRAMBLING_KEY)
    return np.array(_block(0, c | d << 32, a | b << 32), "<u4").view("<i8")


def _block(low: Any, high: int, key: int) -> list[Any]:
    """`low` and `high` are the halves of the counter. The first may be an array."""
    a, b = low & _WORD, low >> 32
    c, d = low * 0 + (high & _WORD), low * 0 + (high >> 32)
    left, right = key & _WORD, key >> 32
    for _ in range(10):
        x, y = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = y >> 32 ^ b ^ left, y & _WORD, x >> 32 ^ d ^ right, x & _WORD
        left, right = left + 0x9E3779B9 & _WORD, right + 0xBB67AE85 & _WORD
    return [a, b, c, d]
