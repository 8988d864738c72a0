"""The ways in which columns become one input of a network.

A feed has two halves. `encode` runs once for each record, and gives compact values that
travel to the workers. `expand` runs in each step, and gives what the network takes.
`in_layers` is `encode` again for the saved model, in layers that plain Keras loads.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow import keras

from tffrun.apps.training.encoding import survey
from tffrun.apps.training.encoding.times import Time
from tffrun.apps.training.encoding.tokens import Text
from tffrun.apps.training.encoding.values import Scale, given, positions

Shape = tuple[int, ...]
_Raw = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Array:
    """A column such as images or sequences.

    Attributes:
        dtype: "uint8" for pixels, "int64" for other integers, or "float32".
        ids: For --model=lstm on a sequence of ids, one more than the highest; or 0.
        is_padded: Whether it has steps of zeros, and only at its ends.
    """

    name: str
    shape: list[int]
    scale: Scale
    dtype: str = "float32"
    ids: int = 0
    is_padded: bool = False


@dataclasses.dataclass(frozen=True)
class Vector:
    """Numbers, then categories one-hot, then times. A missing number is the mean."""

    numbers: dict[str, Scale]
    categories: dict[str, list[str]]
    times: dict[str, Time]
    is_raw: bool

    @property
    def shape(self) -> Shape:
        widths = [len(self.numbers), *map(len, self.categories.values())]
        return (sum(widths) + sum(time.width for time in self.times.values()),)

    @property
    def scale(self) -> Scale:
        """That of the numbers, side by side."""
        scales = self.numbers.values()
        return Scale([s.mean for s in scales], [s.deviation for s in scales])

    def encode(self, batch: survey.Batch) -> Any:
        compact = collections.OrderedDict()
        if self.numbers:
            numbers = survey.side_by_side(batch, self.numbers)
            scaled = numbers if self.is_raw else self.scale.apply(numbers)
            compact["numbers"] = self._filled(scaled)
        if self.categories:
            places = [positions(batch[n], v) for n, v in self.categories.items()]
            compact["categories"] = tf.stack(places, axis=1)
        if self.times:
            compact["times"] = self._times({n: batch[n][:, None] for n in self.times})
        return compact

    def in_layers(self, raw: _Raw) -> Any:
        compact = {}
        if self.numbers:
            numbers = _joined([raw[name] for name in self.numbers])
            if not self.is_raw:
                numbers = tf.cast(self.scale.layer("float64")(numbers), tf.float32)
            compact["numbers"] = self._filled(numbers)
        if self.categories:
            places = [_lookup(v)(raw[n]) for n, v in self.categories.items()]
            compact["categories"] = _joined(places)
        if self.times:
            compact["times"] = self._times(raw)
        return compact

    def expand(self, compact: Any) -> Any:
        parts = [compact["numbers"]] if self.numbers else []
        for index, values in enumerate(self.categories.values()):
            parts.append(tf.one_hot(compact["categories"][:, index] - 1, len(values)))
        parts += [compact["times"]] if self.times else []
        dtype = parts[0].dtype  # Raw numbers keep every digit, as they may be ids.
        return _joined([p if p.dtype == dtype else tf.cast(p, dtype) for p in parts])

    def _filled(self, numbers: Any) -> Any:
        gaps = tf.math.is_nan(numbers)
        if not self.is_raw:
            return tf.where(gaps, 0.0, numbers)
        zeros = tf.zeros_like(numbers)
        return tf.where(gaps, zeros + given(self.scale.mean, zeros.dtype), numbers)

    def _times(self, raw: _Raw) -> Any:
        return _joined([time.features(raw[n]) for n, time in self.times.items()])


@dataclasses.dataclass(frozen=True)
class Whole:
    """An array in its own shape."""

    array: Array
    is_raw: bool

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> str:
        dtype = self.array.dtype
        return dtype if dtype == "uint8" or self.is_raw else "float32"

    def encode(self, batch: survey.Batch) -> Any:
        return tf.cast(batch[self.array.name], self.dtype)

    def in_layers(self, raw: _Raw) -> Any:
        return raw[self.array.name]

    def expand(self, compact: Any) -> Any:
        return compact if self.is_raw else self.array.scale.as_layer_does(compact)


class _Compact:
    """A feed whose compact values are what the network takes."""

    def expand(self, compact: Any) -> Any:
        return compact


@dataclasses.dataclass(frozen=True)
class Tokens(_Compact):
    """The ids of a text's tokens."""

    name: str
    text: Text

    @property
    def shape(self) -> Shape:
        return (self.text.length,)

    def encode(self, batch: survey.Batch) -> Any:
        return self.text.ids(batch[self.name])

    def in_layers(self, raw: _Raw) -> Any:
        return self.text.in_layers(raw[self.name])


@dataclasses.dataclass(frozen=True)
class Index(_Compact):
    """A category's place from 1, or 0 for none, as an embedding takes it."""

    name: str
    values: list[str]
    shape: Shape = (1,)

    def encode(self, batch: survey.Batch) -> Any:
        return positions(batch[self.name], self.values)[:, None]

    def in_layers(self, raw: _Raw) -> Any:
        return _lookup(self.values)(raw[self.name])


@dataclasses.dataclass(frozen=True)
class Verbatim(_Compact):
    """Text, for a network that reads it itself."""

    name: str
    shape: Shape = (1,)

    def encode(self, batch: survey.Batch) -> Any:
        return batch[self.name][:, None]

    def in_layers(self, raw: _Raw) -> Any:
        return raw[self.name]


Feed = Vector | Whole | Tokens | Index | Verbatim


def _lookup(values: list[str]) -> keras.layers.Layer:
    return keras.layers.StringLookup(vocabulary=values, oov_token="\0")


def _joined(parts: list[Any]) -> Any:
    # Keras cannot load a concatenation of one.
    return tf.concat(parts, axis=1) if len(parts) > 1 else parts[0]
