"""How raw records become a model's inputs and targets, and its form in a run folder."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tffrun import errors
from tffrun.modeling import feeds
from tffrun.modeling.feeds import Array, Feed, Shape
from tffrun.modeling.times import Time
from tffrun.modeling.tokens import Text
from tffrun.modeling.values import Batch, Scale, is_filled, is_present, positions
from tffrun.records.options import Column
from tffrun.records.records import Columns, Records

TABLE = "table"

_RAW_DTYPES = ("float32", "float64", "int32", "int64")


@dataclasses.dataclass(frozen=True)
class Target:
    """What is predicted.

    Attributes:
        label: The column's name. A reconstruction may have none.
        task: "classification", "regression", "tags", "next_token" or "reconstruction".
        classes: The labels in the order of the model's outputs; None for regression.
        label_scale: For regression.
        label_shape: Of one record's encoded label. It is empty for a single value.
        label_columns: The columns that the label was put together from, if several.
        one_hot: Whether the data gives each class as a row with a single 1.
        padded_by: The array whose steps of zeros have no label.
        class_counts: In the training records that were surveyed.
        label_mean: For regression, whether or not `label_scale` takes it away.
        positive: Of two classes, the place of the one that counts as a find.
        dtype: That in which the model's own loss gets the label, if it has a loss.
        ignored: The label that this loss leaves out.
        heads: The shape of each of the network's outputs, if they are not predictions
            of the label.
    """

    label: str
    task: str
    classes: list | None = None
    label_scale: Scale | None = None
    label_shape: list[int] = dataclasses.field(default_factory=list)
    label_columns: list[str] = dataclasses.field(default_factory=list)
    one_hot: bool = False
    padded_by: str | None = None
    class_counts: list[int] | None = None
    label_mean: Any = None
    positive: int = 1
    dtype: str | None = None
    ignored: int | None = None
    heads: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def picks_a_class(self) -> bool:
        """Whether a record, or each of its steps, has just one of the classes."""
        return self.task in ("classification", "next_token")

    @property
    def outputs(self) -> int:
        """The size of a network's last layer."""
        return len(self.classes) if self.classes else math.prod(self.label_shape)

    def encode(self, batch: Batch) -> tf.Tensor:
        """Scaled numbers with NaN for gaps, or places in `classes` or tags with -1."""
        labels = self._values(batch)
        if self.label_scale:
            scaled = self.label_scale.apply(labels)
            return scaled if self.label_shape else scaled[:, None]
        if self.one_hot:
            places = tf.argmax(tf.cast(labels, tf.float32), -1, tf.int32)
        else:
            known = [0, 1] if self.task == "tags" else self.classes
            places = positions(labels, known or []) - 1
        return tf.where(self.is_labelled(batch), places, -1)

    def is_labelled(self, batch: Batch) -> tf.Tensor:
        """Where a class or a tag is given. A negative one marks a step of padding."""
        labels = self._values(batch)
        given = is_present(labels)
        if self.one_hot:
            given = tf.reduce_all(given, -1)
        elif self.label_shape and labels.dtype != tf.string:
            given &= tf.cast(labels, tf.float64) >= 0
        if self.ignored is not None and labels.dtype != tf.string:
            given &= tf.cast(labels, tf.float64) != self.ignored
        if self.padded_by:
            given &= is_filled(batch[self.padded_by])
        return given

    def _values(self, batch: Batch) -> tf.Tensor:
        """A mask loses its axis of one channel."""
        values = batch[self.label]
        has_channel = not self.one_hot and values.shape.rank > 1 + len(self.label_shape)
        return values[..., 0] if has_channel else values


@dataclasses.dataclass(frozen=True)
class Input:
    """What one input of the network gets.

    Attributes:
        form: "standard" or "raw" for how numbers are scaled, "index" for a category's
            place, or "text" for text as it is.
        dtype: That which the network takes, if it is known.
    """

    columns: list[str]
    form: str = "standard"
    dtype: str | None = None


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Every choice about a run's columns. It is encoding.json.

    The features are listed by kind, in the order of their names.

    Attributes:
        whole: Those of `numbers` that are whole in every training record.
        schema: Of the columns that the run reads.
        weight: The column of the records' weights.
        left_out: The columns that are no features, each with a sentence that says why.
        withheld: For each site that had too few records of something, its `clients`,
            and the `columns` that count as empty there. With none, all are meant.
        offered: The inputs for which a network is built, with their columns. Each array
            and text is one, and the other columns are together in `TABLE`.
        outputs: The size of the last layer for which a network is built.
        inputs: What each of the network's own inputs gets, in its order. It is empty
            until the encoding is wired to a network.
        gives: The `outputs.Range` of the network's output when it predicts, and when it
            trains. It is empty until that is known.
        survey_release: The `Release` of the noisy survey that it is fitted on, if any.
        preprocess: The network's own preprocessor, if it has one. It is not stored.
    """

    target: Target
    numbers: dict[str, Scale] = dataclasses.field(default_factory=dict)
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    times: dict[str, Time] = dataclasses.field(default_factory=dict)
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)
    texts: dict[str, Text] = dataclasses.field(default_factory=dict)
    whole: list[str] = dataclasses.field(default_factory=list)
    schema: dict[str, Column] = dataclasses.field(default_factory=dict)
    weight: str | None = None
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    withheld: list[dict[str, list[str]]] = dataclasses.field(default_factory=list)
    offered: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    outputs: int = 0
    inputs: dict[str, Input] = dataclasses.field(default_factory=dict)
    gives: list[str] = dataclasses.field(default_factory=list)
    survey_release: list[Any] = dataclasses.field(default_factory=list)
    preprocess: Callable[[tf.Tensor], Any] | None = None

    @functools.cached_property
    def feeds(self) -> list[Feed]:
        return list(map(self._feed, self.inputs.values()))

    @property
    def columns(self) -> list[str]:
        """Those that the network gets."""
        return [name for each in self.inputs.values() for name in each.columns]

    @property
    def input_shape(self) -> Shape | dict[str, Shape]:
        """That of one record as the network sees it, by input if there are several."""
        shapes = [feed.shape for feed in self.feeds]
        named = dict(zip(self.inputs, shapes, strict=True))
        return shapes[0] if len(shapes) == 1 else named

    def _feed(self, input_: Input) -> Feed:
        first, raw_dtype = input_.columns[0], None
        if self.preprocess:
            return feeds.Preprocessed(first, self.preprocess, self.schema[first].shape)
        if input_.form == "raw":  # They may be ids, which need every digit.
            usual = "float32" if first in self.arrays else "float64"
            raw_dtype = input_.dtype if input_.dtype in _RAW_DTYPES else usual
        if input_.form == "text":
            return feeds.Verbatim(first)
        if input_.form == "index":
            return feeds.Index(first, self.categories[first])
        if first in self.texts:
            return feeds.Tokens(first, self.texts[first])
        if first in self.arrays:
            return feeds.Whole(self.arrays[first], raw_dtype)
        kinds: list[dict] = [self.numbers, self.categories, self.times]
        numbers, categories, times = (
            {name: kind[name] for name in input_.columns if name in kind}
            for kind in kinds
        )
        return feeds.Vector(input_.columns, numbers, categories, times, raw_dtype)

    @functools.cached_property
    def batch_spec(self) -> Any:
        """That of what `encode` gives."""
        one = {name: self.blank(name) for name in self._needed}
        return tf.nest.map_structure(
            lambda tensor: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype),
            self.encode(one),
        )

    def blank(self, name: str) -> tf.Tensor:
        """Returns one record's zeros or empty text. A label may be several columns."""
        if not (column := self.schema.get(name)):
            parts = (self.schema[part].shape for part in self.target.label_columns)
            column = Column("number", (sum(map(math.prod, parts)),))
        dtype = tf.float64 if column.kind == "number" else tf.string
        return tf.zeros([1, *column.shape], dtype)

    def batch(self, records: Records) -> Batch:
        """Returns the columns that `encode` takes, as far as the records have them."""
        columns = records.columns(n for n in self._needed if n in records.arrays)
        self.check(columns)
        return {name: tf.constant(values) for name, values in columns.items()}

    def check(self, columns: Columns) -> None:
        """Raises if the network would not get these values as they are."""
        for name in self.arrays.keys() & columns.keys():
            self.arrays[name].check(columns[name])
        integers = [each for each in self.inputs.values() if "int" in str(each.dtype)]
        for name in (name for each in integers for name in each.columns):
            values = columns[name]
            if values.dtype.kind == "f" and (values % 1 > 0).any():
                raise errors.Error(
                    f"The model takes {name!r} as whole numbers, but it holds "
                    f"{values[values % 1 > 0][0]:g}."
                )

    def encode(self, batch: Batch) -> collections.OrderedDict:
        """Returns `x` with the compact values of each feed, and the `labels`."""
        x = tuple(feed.encode(batch) for feed in self.feeds)
        encoded = collections.OrderedDict(x=x, **self.labels(batch))
        if self.weight:  # Held-out data needs none.
            weights = batch.get(self.weight, tf.ones(tf.shape(encoded["y"])[:1]))
            encoded["weight"] = tf.cast(weights, tf.float32)
        return encoded

    def labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Returns `y` for our metrics, and `label` for a loss of the model's own."""
        target = self.target
        if target.task == "reconstruction":  # The step has the input already.
            return {"y": tf.zeros(tf.shape(batch[self.columns[0]])[:1])}
        values = batch[target.label]
        if target.task == "next_token":
            values = self.texts[target.label].ids(values, extra=1)[:, 1:]
            y = tf.where(values > 0, values, -1)
        else:
            y = target.encode(batch)
            values = y if values.dtype == tf.string else values
        if target.dtype:
            return {"y": y, "label": tf.cast(values, target.dtype)}
        return {"y": y}

    def offering(self, order: Sequence[str] = ()) -> "Encoding":
        """Fills in `offered`. The table's columns are in that order, or by kind."""
        offered = {name: [name] for name in sorted([*self.arrays, *self.texts])}
        if table := [*self.numbers, *self.categories, *self.times]:
            name = TABLE + "_" if TABLE in offered else TABLE
            offered[name] = sorted(table, key=order.index) if order else table
        return dataclasses.replace(self, offered=offered)

    def as_offered(self) -> "Encoding":
        """Returns the encoding with the inputs for which a network is built."""
        inputs = {name: Input(columns) for name, columns in self.offered.items()}
        return dataclasses.replace(self, inputs=inputs)

    def to_json(self) -> dict[str, Any]:
        """Returns the target's fields and the encoding's own in one object."""
        content = dataclasses.asdict(dataclasses.replace(self, preprocess=None))
        del content["preprocess"]
        return content.pop("target") | content

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Encoding":
        def array(scale: dict[str, Any], **others: Any) -> Array:
            return Array(scale=Scale(**scale), **others)

        def fields_of(kind: Any) -> dict[str, Any]:
            names = (field.name for field in dataclasses.fields(kind))
            return {name: content[name] for name in names if name in content}

        kinds: dict[str, Any] = {"numbers": Scale, "times": Time, "arrays": array}
        kinds |= {"texts": Text, "schema": Column, "inputs": Input}
        content = dict(content)
        for key, make in kinds.items():
            content[key] = {name: make(**each) for name, each in content[key].items()}
        if scale := content["label_scale"]:
            content["label_scale"] = Scale(**scale)
        return cls(Target(**fields_of(Target)), **fields_of(cls))

    @property
    def _needed(self) -> list[str]:
        label = self.target.label if self.target.task != "reconstruction" else None
        others = label, self.target.padded_by, self.weight
        return list(dict.fromkeys([*self.columns, *filter(None, others)]))
