"""Cuts text into words or characters, and numbers them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tffrun.modeling import ops, token_layers
from tffrun.modeling.values import positions
from tffrun.records.tokens import CLEANING, SPACING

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
        """Numbers each text's tokens, with `extra` ones beyond the length."""
        length, known = self.length + extra, self.vocabulary[len(RESERVED) :]
        text = _spaced(text, self.tokens)
        if self.tokens == "chars":
            cut = tf.strings.unicode_split(text, "UTF-8")
        else:
            cut = tf.strings.split(text)
        ids = tf.ragged.map_flat_values(
            lambda tokens: positions(tokens, known) + 1, cut[:, :length]
        )
        return ids.to_tensor(0, shape=[None, length])

    def in_layers(self, text: Any) -> Any:
        """`ids` again, in layers that plain Keras loads."""
        known = self.vocabulary[len(RESERVED) :]
        if ops.is_of_keras_3(text):
            return token_layers.ids(text, self.tokens, known, self.length)
        return ops.keras_of(text).layers.TextVectorization(
            standardize=None,
            split="character" if self.tokens == "chars" else "whitespace",
            output_sequence_length=self.length,
            vocabulary=known,
            encoding="utf-8",
        )(_spaced(text, self.tokens))


def vocabulary(counts: Mapping[str, int], size: int) -> list[str]:
    commonest = sorted(counts, key=lambda token: -counts[token])
    return [*RESERVED, *commonest][:size]


def _spaced(text: Any, tokens: str) -> Any:
    for pattern, replacement in CLEANING:
        text = tf.strings.regex_replace(text, pattern, replacement)
    if tokens == "words":
        text = tf.strings.lower(text, encoding="utf-8")
        for pattern, replacement in SPACING:
            text = tf.strings.regex_replace(text, pattern, replacement)
    return text
