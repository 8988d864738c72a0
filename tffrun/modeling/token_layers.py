"""Numbers a text's tokens as `tokens.py` does, in layers that plain Keras 3 loads.

Keras 3 has no op for text but `TextVectorization`, whose words are not ours. So that
layer only numbers the characters. Arithmetic then finds where each token starts, and
gives it a hash of its characters, which is looked up among those of the vocabulary.
"""

import re
import unicodedata
from typing import Any

import numpy as np

from tffrun.modeling import ops

_BETWEEN, _LETTER, _ALONE = range(3)
_ALIASES = {"\r": "\n", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
_CHARACTER = re.compile("i\u0307|.", re.DOTALL)  # That is the lower case of a dotted I.
_PLANES = 0x20000  # Later code points are letters, or have no meaning.
_BITS = 26


def ids(text: Any, unit: str, vocabulary: list[str], length: int) -> Any:
    """Returns 0 for padding, 1 for an unknown token, and from 2 a known one's place."""
    of, layers = ops.of(text), ops.keras_of(text).layers
    spellings = [[_folded(c, unit) for c in _CHARACTER.findall(t)] for t in vocabulary]
    rng, letters = np.random.default_rng(0), sorted({c for s in spellings for c in s})
    unknown, *numbers = rng.integers(1, 1 << _BITS, len(letters) + 1).tolist()
    codes = dict(zip(letters, numbers, strict=True))
    factors = rng.integers(1, 1 << _BITS, max(map(len, spellings)) + 1)
    hashes = [int(factors[: len(s)] @ [codes[c] for c in s]) for s in spellings]

    usual = _kind("a", unit)
    alphabet = [
        c
        for c in map(chr, [*range(1, 0xD800), *range(0xF900, _PLANES)])
        if _folded(c, unit) in codes or _kind(c, unit) != usual or c in "\r\n"
    ]
    alphabet += [c for c in letters if c >= chr(_PLANES)]
    numbered = layers.TextVectorization(
        standardize=None, split="character", vocabulary=alphabet
    )(text)
    numbered = of.pad(numbered, [[0, 0], [1, length + 1]])
    before, now = numbered[:, :-1], numbered[:, 1:]

    kinds = np.array([_BETWEEN, usual, *(_kind(c, unit) for c in alphabet)])
    kind, kind_before = of.take(kinds, now), of.take(kinds, before)
    is_after_return = of.equal(before, alphabet.index("\r") + 2)
    ends_line = is_after_return & of.equal(now, alphabet.index("\n") + 2)
    counts = (kind > _BETWEEN) & ~ends_line
    goes_on = of.equal(kind, _LETTER) & of.equal(kind_before, _LETTER)
    is_start = counts & ~goes_on

    place = of.cumsum(of.ones_like(now), 1) - 1
    last = of.max(place, 1, keepdims=True)
    starts = of.sort(of.where(is_start, place, last), 1)[:, : length + 1]
    token = of.clip(of.cumsum(ops.cast(is_start, "int64"), 1) - 1, 0, length)
    within = of.clip(place - of.take_along_axis(starts, token, 1), 0, len(factors) - 1)
    code = np.array(
        [0, unknown, *(codes.get(_folded(c, unit), unknown) for c in alphabet)]
    )
    terms = of.take(code, now) * of.take(factors, within) * ops.cast(counts, "int64")
    totals = of.take_along_axis(of.cumsum(terms, 1) - terms, starts, 1)
    # Two spellings may be one after folding. The later, rarer one is then never found.
    firsts = {each: at for at, each in reversed(list(enumerate(hashes)))}
    distinct = [
        each if firsts[each] == at else -2 - at for at, each in enumerate(hashes)
    ]
    found = layers.IntegerLookup(vocabulary=distinct, mask_token=0)(
        totals[:, 1:] - totals[:, :-1]
    )
    return of.reshape(found, [-1, length])


def _folded(character: str, unit: str) -> str:
    if unit == "chars":
        return "\n" if character == "\r" else character
    lower = _ALIASES.get(character, character).lower()
    return lower.replace(
        "\N{GREEK SMALL LETTER FINAL SIGMA}", "\N{GREEK SMALL LETTER SIGMA}"
    )


def _kind(character: str, unit: str) -> int:
    if unit == "chars":
        return _ALONE
    category = unicodedata.category(_ALIASES.get(character, character))
    if category[0] == "Z" or category in ("Cc", "Cf"):
        return _BETWEEN
    is_mark = category[0] in "PS" and _folded(character, unit) != "'"
    return _ALONE if is_mark else _LETTER
