"""Cuts text into words or characters, and numbers them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow import keras

from tffrun.apps.training.encoding.values import positions

# Ids 0 and 1, under the names that Keras's `TextVectorization` gives them.
RESERVED = ("", "[UNK]")


@dataclasses.dataclass(frozen=True)
class Text:
    """A column of text, whose first `length` tokens are padded at the end with 0.

    Attributes:
        tokens: "words" or "chars".
        vocabulary: By id: `RESERVED`, and then from the commonest token down.
    """

    tokens: str
    length: int
    vocabulary: list[str]

    def ids(self, text: tf.Tensor, extra: int = 0) -> tf.Tensor:
        """With `extra` tokens beyond the length."""
        length = self.length + extra
        known = self.vocabulary[len(RESERVED) :]
        ids = tf.ragged.map_flat_values(
            lambda tokens: positions(tokens, known) + 1,
            split(text, self.tokens)[:, :length],
        )
        return ids.to_tensor(0, shape=[None, length])

    def in_layers(self, text: Any) -> Any:
        """`ids` again, in layers that plain Keras loads."""
        return keras.layers.TextVectorization(
            standardize=None,
            split="character" if self.tokens == "chars" else "whitespace",
            output_sequence_length=self.length,
            vocabulary=self.vocabulary[len(RESERVED) :],
            encoding="utf-8",
        )(_spaced(text, self.tokens))


def vocabulary(counts: Mapping[str, int], size: int) -> list[str]:
    commonest = sorted(counts, key=lambda token: -counts[token])
    return [*RESERVED, *commonest][:size]


def split(text: tf.Tensor, tokens: str) -> tf.RaggedTensor:
    text = _spaced(text, tokens)
    if tokens == "chars":
        return tf.strings.unicode_split(text, "UTF-8")
    return tf.strings.split(text)


def pieces(text: tf.Tensor, tokens: str, length: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts texts so that each token but a text's first is predicted in one piece.

    Returns the pieces, of up to `length` + 1 tokens, and the text that each is from.
    """
    cut = split(text, tokens)
    ends = cut.row_limits()
    starts = tf.ragged.range(cut.row_starts(), ends - 1, tf.constant(length, tf.int64))
    rows, starts = starts.value_rowids(), starts.values
    places = tf.ragged.range(
        starts, tf.minimum(starts + length + 1, tf.gather(ends, rows))
    )
    separator = "" if tokens == "chars" else " "
    parts = tf.gather(cut.values, places)
    return tf.strings.reduce_join(parts, 1, separator=separator), rows


def _spaced(text: Any, tokens: str) -> Any:
    """Words are in lower case, and each mark or symbol is a word of its own."""
    text = tf.strings.regex_replace(text, r"\r\n?", "\n")
    text = tf.strings.regex_replace(text, r"\x00", "")
    if tokens == "chars":
        return text
    text = tf.strings.lower(text, encoding="utf-8")
    text = tf.strings.regex_replace(text, r"\x{2019}", "'")
    text = tf.strings.regex_replace(text, r"[\pZ\pC]", " ")
    return tf.strings.regex_replace(text, r"([^\pL\pN\pM' ])", r" \1 ")
