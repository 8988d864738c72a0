"""The ways in which columns become one input of a network.

A feed has two halves. `encode` runs once for each record, and gives compact values that
travel to the workers. `expand` runs in each step, and gives what the network takes.
`in_layers` is `encode` again for the saved model, in layers that plain Keras loads.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras

from tffrun import errors
from tffrun.modeling.times import Time
from tffrun.modeling.tokens import Text
from tffrun.modeling.values import Batch, Scale, given, positions

Shape = tuple[int, ...]
_Raw = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Array:
    """A column such as images or sequences.

    Attributes:
        dtype: "uint8" for pixels, "int64" for other integers, "float32" or "float64".
        ids: For --model=lstm on a sequence of ids, one more than the highest; or 0.
        is_padded: Whether it has steps of zeros, and only at its ends.
    """

    name: str
    shape: list[int]
    scale: Scale
    dtype: str = "float32"
    ids: int = 0
    is_padded: bool = False

    def check(self, values: np.ndarray) -> None:
        """Raises if these cannot be what the model is trained on."""
        if values.dtype.name == self.dtype or not values.size:
            return
        if self.dtype == "uint8":
            wanted = "whole numbers from 0 to 255"
            fits = not (values % 1).any() and 0 <= values.min() <= values.max() <= 255
        elif self.dtype == "int64":
            wanted, fits = "whole numbers", not (values % 1 > 0).any()
        else:
            wanted, fits = "floats, and not on bytes", values.dtype != np.uint8
        if not fits:
            raise errors.Error(
                f"{self.name!r} holds {values.dtype} from {values.min():g} to "
                f"{values.max():g}, but the model is trained on {wanted}."
            )


@dataclasses.dataclass(frozen=True)
class Vector:
    """Numbers, categories one-hot and times, in the order of `columns`."""

    columns: list[str]
    numbers: dict[str, Scale]
    categories: dict[str, list[str]]
    times: dict[str, Time]
    is_raw: bool

    @property
    def shape(self) -> Shape:
        return (sum(self._widths.values()),)

    @property
    def scale(self) -> Scale:
        """That of the numbers, side by side."""
        scales = self.numbers.values()
        return Scale([s.mean for s in scales], [s.deviation for s in scales])

    def encode(self, batch: Batch) -> Any:
        compact = collections.OrderedDict()
        if self.numbers:
            numbers = tf.stack([tf.cast(batch[n], tf.float64) for n in self.numbers], 1)
            compact["numbers"] = _numbers(numbers, self.scale, self.is_raw)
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
            compact["numbers"] = _numbers(numbers, self.scale, self.is_raw)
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
        vector = _joined([p if p.dtype == dtype else tf.cast(p, dtype) for p in parts])
        widths = self._widths
        if self.columns == list(widths):
            return vector
        starts = dict(
            zip(widths, np.cumsum([0, *widths.values()]).tolist(), strict=False)
        )
        order = [starts[n] + place for n in self.columns for place in range(widths[n])]
        return tf.gather(vector, order, axis=1)

    @property
    def _widths(self) -> dict[str, int]:
        widths = dict.fromkeys(self.numbers, 1)
        widths |= {name: len(values) for name, values in self.categories.items()}
        return widths | {name: time.width for name, time in self.times.items()}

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

    def encode(self, batch: Batch) -> Any:
        values, dtype = batch[self.array.name], self.array.dtype
        if dtype == "uint8" or (dtype == "int64" and self.is_raw):
            return tf.cast(values, dtype)
        return tf.cast(_numbers(values, self.array.scale, self.is_raw), tf.float32)

    def in_layers(self, raw: _Raw) -> Any:
        values, dtype = raw[self.array.name], self.array.dtype
        if dtype == "uint8" or (dtype == "int64" and self.is_raw):
            return values
        return _numbers(values, self.array.scale, self.is_raw)

    def expand(self, compact: Any) -> Any:
        """Pixels travel as bytes."""
        if self.is_raw or self.array.dtype != "uint8":
            return compact
        return self.array.scale.as_layer_does(compact)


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

    def encode(self, batch: Batch) -> Any:
        return self.text.ids(batch[self.name])

    def in_layers(self, raw: _Raw) -> Any:
        return self.text.in_layers(raw[self.name])


@dataclasses.dataclass(frozen=True)
class Index(_Compact):
    """A category's place from 1, or 0 for none, as an embedding takes it."""

    name: str
    values: list[str]
    shape: Shape = (1,)

    def encode(self, batch: Batch) -> Any:
        return positions(batch[self.name], self.values)[:, None]

    def in_layers(self, raw: _Raw) -> Any:
        return _lookup(self.values)(raw[self.name])


@dataclasses.dataclass(frozen=True)
class Verbatim(_Compact):
    """Text, for a network that reads it itself."""

    name: str
    shape: Shape = (1,)

    def encode(self, batch: Batch) -> Any:
        return batch[self.name][:, None]

    def in_layers(self, raw: _Raw) -> Any:
        return raw[self.name]


Feed = Vector | Whole | Tokens | Index | Verbatim


def _numbers(values: Any, scale: Scale, is_raw: bool) -> Any:
    """Scales them unless they are raw. A missing number is the mean."""
    if is_raw:
        values = values if values.dtype.is_floating else tf.cast(values, tf.float64)
        means = tf.zeros_like(values) + given(scale.mean, values.dtype)
        return tf.where(tf.math.is_nan(values), means, values)
    scaled = scale.apply(values)
    return tf.where(tf.math.is_nan(scaled), 0.0, scaled)


def _lookup(values: list[str]) -> keras.layers.Layer:
    return keras.layers.StringLookup(vocabulary=values, oov_token="\0")


def _joined(parts: list[Any]) -> Any:
    # Keras cannot load a concatenation of one.
    return tf.concat(parts, axis=1) if len(parts) > 1 else parts[0]
