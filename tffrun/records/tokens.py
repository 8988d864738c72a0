"""Cuts text into words or characters. `modeling.tokens` does the same in a graph."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# What is replaced in any text, and then in lower-case text that is cut into words.
# Each mark or symbol becomes a word of its own.
CLEANING = ((r"\r\n?", "\n"), (r"\x00", ""))
SPACING = ((r"\x{2019}", "'"), (r"[\pZ\pC]", " "), (r"([^\pL\pN\pM' ])", r" \1 "))


def split(texts: np.ndarray, unit: str) -> tuple[pa.Array, np.ndarray]:
    """Returns the "words" or the "chars" of all texts, and how many each text has."""
    cells = _replaced([text.decode(errors="replace") for text in texts], CLEANING)
    if unit == "words":  # Arrow's lower case differs from TensorFlow's.
        cells = _replaced([text.lower() for text in cells.to_pylist()], SPACING)
    if unit == "chars":
        cells = pc.replace_substring_regex(cells, "(?s)(.)", "\\1\0")
    lists = pc.split_pattern(cells, "\0" if unit == "chars" else " ")
    is_token = pc.not_equal(lists.flatten(), "")
    rows = np.asarray(pc.list_parent_indices(lists).filter(is_token))
    return lists.flatten().filter(is_token), np.bincount(rows, minlength=len(texts))


def pieces(texts: np.ndarray, unit: str, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts texts so that each token but a text's first is predicted in one piece.

    Returns the pieces, of up to `length` + 1 tokens, and the text that each is from.
    """
    tokens, sizes = split(texts, unit)
    counts = -(-np.maximum(sizes - 1, 0) // length)
    rows, ends = np.repeat(np.arange(len(texts)), counts), np.cumsum(sizes)
    within = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    starts = (ends - sizes)[rows] + within * length
    lengths = np.minimum(length + 1, ends[rows] - starts)
    return _joined(tokens, starts, lengths, unit), rows


def endings(texts: np.ndarray, unit: str, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each text's last `length` tokens as a text, and how many there are."""
    tokens, sizes = split(texts, unit)
    lengths = np.minimum(sizes, length)
    return _joined(tokens, np.cumsum(sizes) - lengths, lengths, unit), lengths


def _joined(
    tokens: pa.Array, starts: np.ndarray, lengths: np.ndarray, unit: str
) -> np.ndarray:
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    places = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
    lists = pa.LargeListArray.from_arrays(offsets, tokens.take(places))
    between = pa.scalar("" if unit == "chars" else " ", pa.large_string())
    return np.asarray(pc.binary_join(lists, between).cast(pa.large_binary()))


def _replaced(texts: list[str], rules: tuple[tuple[str, str], ...]) -> pa.Array:
    cells = pa.array(texts, pa.large_string())
    for pattern, replacement in rules:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells
