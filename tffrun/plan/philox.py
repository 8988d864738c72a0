"""TensorFlow's random bits, which are those of Philox 4x32-10, in plain Python."""

import functools
from collections.abc import Iterator

import numpy as np

_WORD, _TWO_WORDS = 2**32 - 1, 2**64 - 1
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
_MOST_BLOCKS = 1024


def words(seed: int, other: int, expected: int) -> Iterator[int]:
    """Yields the 32-bit words of a generator with these seeds, for ever."""
    done = 0
    while True:
        count = min(_MOST_BLOCKS, max(expected // 4 + 1, done))
        yield from _blocks(seed & _TWO_WORDS, done, other & _TWO_WORDS, count)
        done += count


def stateless_pair(seed: np.ndarray) -> np.ndarray:
    """Returns the two 64-bit integers that a stateless op draws first."""
    low, high = (each & _TWO_WORDS for each in seed.tolist())
    a, b, c, d = _blocks(_SCRAMBLING_KEY, low, high, 1)
    return np.array(_blocks(a | b << 32, 0, c | d << 32, 1), "<u4").view("<i8")


def _blocks(key: int, low: int, high: int, count: int) -> list[int]:
    """Returns four words for each of `count` counters, from the one with these halves.

    All go through at once, side by side in long integers, with 64 bits for each. For a
    few hundred rows or fewer, that is quicker than NumPy.
    """
    ones, steps = _lanes(count)
    lows, mask = low * ones + steps, _WORD * ones
    a, b, c, d = (
        lows & mask,
        lows >> 32 & mask,
        (high & _WORD) * ones,
        (high >> 32) * ones,
    )
    left, right = key & _WORD, key >> 32
    for _ in range(10):
        x, y = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (y >> 32 ^ b ^ left * ones) & mask, (x >> 32 ^ d ^ right * ones) & mask
        b, d = y & mask, x & mask
        left, right = left + 0x9E3779B9 & _WORD, right + 0xBB67AE85 & _WORD
    if count == 1:
        return [a, b, c, d]
    halves = (a | b << 32 | (c | d << 32) << 64 * count).to_bytes(16 * count, "little")
    return (
        np.frombuffer(halves, "<u4").reshape(2, -1, 2).swapaxes(0, 1).ravel().tolist()
    )


@functools.lru_cache(256)
def _lanes(count: int) -> tuple[int, int]:
    """Returns the long integers that hold 1 in each place, and 0, 1, 2 and so on."""
    ones, steps = np.ones(count, "<u8"), np.arange(count, dtype="<u8")
    return int.from_bytes(ones.data, "little"), int.from_bytes(steps.data, "little")
