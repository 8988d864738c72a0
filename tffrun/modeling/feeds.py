"""The ways in which columns become one input of a network.

A feed has two halves. `encode` runs once for each record, and gives compact values that
travel to the workers. `expand` runs in each step, and gives what the network takes.

Both also take Keras's symbolic tensors, and then become layers of the saved model that
plain Keras loads. A single value has the shape [records, 1] there, and not [records].
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.modeling import networks, ops
from tffrun.modeling.times import Time
from tffrun.modeling.tokens import Text
from tffrun.modeling.values import Batch, Scale, given, positions

Shape = tuple[int, ...]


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
    """Numbers, categories one-hot and times, in the order of `columns`.

    Attributes:
        raw_dtype: That of the numbers, if they are not scaled.
    """

    columns: list[str]
    numbers: dict[str, Scale]
    categories: dict[str, list[str]]
    times: dict[str, Time]
    raw_dtype: str | None

    @property
    def shape(self) -> Shape:
        return (sum(self._widths.values()),)

    def encode(self, batch: Batch) -> Any:
        compact = collections.OrderedDict()
        if scales := self.numbers.values():
            numbers = _stacked([ops.cast(batch[n], "float64") for n in self.numbers])
            scale = Scale([s.mean for s in scales], [s.deviation for s in scales])
            compact["numbers"] = _numbers(numbers, scale, self.raw_dtype)
        if self.categories:
            places = [_places(batch[n], v) for n, v in self.categories.items()]
            compact["categories"] = _stacked(places)
        if self.times:
            texts = {name: _as_column(batch[name]) for name in self.times}
            features = [time.features(texts[n]) for n, time in self.times.items()]
            compact["times"] = ops.joined(features)
        return compact

    def expand(self, compact: Any) -> Any:
        parts = [compact["numbers"]] if self.numbers else []
        for index, values in enumerate(self.categories.values()):
            places = compact["categories"][:, index] - 1
            parts.append(ops.of(places).one_hot(places, len(values)))
        if self.times:
            parts.append(compact["times"])
        vector = ops.joined([ops.cast(p, ops.dtype_of(parts[0])) for p in parts])
        widths = self._widths
        if self.columns == list(widths):
            return vector
        ends = dict(zip(widths, itertools.accumulate(widths.values()), strict=True))
        order = [at for n in self.columns for at in range(ends[n] - widths[n], ends[n])]
        return ops.of(vector).take(vector, order, axis=1)

    @property
    def _widths(self) -> dict[str, int]:
        widths = dict.fromkeys(self.numbers, 1)
        widths |= {name: len(values) for name, values in self.categories.items()}
        return widths | {name: time.width for name, time in self.times.items()}


@dataclasses.dataclass(frozen=True)
class Whole:
    """An array in its own shape."""

    array: Array
    raw_dtype: str | None

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    def encode(self, batch: Batch) -> Any:
        values, dtype = batch[self.array.name], self.array.dtype
        if dtype == "uint8" or (dtype == "int64" and self.raw_dtype):  # It stays whole.
            return values if _is_symbolic(values) else tf.cast(values, dtype)
        return _numbers(values, self.array.scale, self.raw_dtype)

    def expand(self, compact: Any) -> Any:
        """Pixels travel as bytes."""
        if self.raw_dtype or self.array.dtype != "uint8":
            return compact
        return self.array.scale.in_single_precision(compact)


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
        texts = batch[self.name]
        return (
            self.text.in_layers(texts) if _is_symbolic(texts) else self.text.ids(texts)
        )


@dataclasses.dataclass(frozen=True)
class Index(_Compact):
    """A category's place from 1, or 0 for none, as an embedding takes it."""

    name: str
    values: list[str]
    shape: Shape = (1,)

    def encode(self, batch: Batch) -> Any:
        return _as_column(_places(batch[self.name], self.values))


@dataclasses.dataclass(frozen=True)
class Verbatim(_Compact):
    """Text, for a network that reads it itself."""

    name: str
    shape: Shape = (1,)

    def encode(self, batch: Batch) -> Any:
        return _as_column(batch[self.name])


@dataclasses.dataclass(frozen=True)
class Preprocessed(_Compact):
    """What a KerasHub model's preprocessor makes of a text or an image."""

    name: str
    preprocess: Callable[[tf.Tensor], Any]
    shape: Shape

    def encode(self, batch: Batch) -> Any:
        made = self.preprocess(batch[self.name])
        if isinstance(made, tuple):
            raise errors.Error(
                "The model's preprocessor makes labels of its own. Apply it in a "
                "function for --data, and build the model with preprocessor=None."
            )
        is_named = isinstance(made, dict)
        return collections.OrderedDict(sorted(made.items())) if is_named else made


Feed = Vector | Whole | Tokens | Index | Verbatim | Preprocessed


def _numbers(values: Any, scale: Scale, raw_dtype: str | None) -> Any:
    """Scales them unless they are raw. A missing number is the mean."""
    of = ops.of(values)
    if not raw_dtype:
        scaled = scale.apply(values)
        return of.where(of.isnan(scaled), 0.0, scaled)
    if not tf.as_dtype(values.dtype).is_floating:
        values = ops.cast(values, "float64")
    means = of.zeros_like(values) + ops.exact(given(scale.mean, values.dtype), values)
    return ops.cast(of.where(of.isnan(values), means, values), raw_dtype)


def _places(texts: Any, values: list[str]) -> Any:
    """Returns each text's place among the values from 1, or 0 for none."""
    if not _is_symbolic(texts):
        return positions(texts, values)
    lookup = ops.keras_of(texts).layers.StringLookup(vocabulary=values, oov_token="\0")
    return lookup(texts)


def _stacked(columns: list[Any]) -> Any:
    return ops.joined(columns) if _is_symbolic(columns[0]) else tf.stack(columns, 1)


def _as_column(values: Any) -> Any:
    return values if _is_symbolic(values) else values[:, None]


def _is_symbolic(values: Any) -> bool:
    return networks.version_of(values) is not None
