"""How raw records become a model's inputs and targets, and its form in a run folder."""

import collections
import dataclasses
import functools
import math
from typing import Any

import tensorflow as tf

from tffrun.apps.training.encoding import feeds, survey
from tffrun.apps.training.encoding.feeds import Array, Feed, Shape
from tffrun.apps.training.encoding.times import Time
from tffrun.apps.training.encoding.tokens import Text
from tffrun.apps.training.encoding.values import Scale, positions

TABLE = "table"


@dataclasses.dataclass(frozen=True)
class Target:
    """What is predicted.

    Attributes:
        task: "classification", "regression", "tags" or "next_token".
        classes: The labels in the order of the model's outputs; None for regression.
        label_scale: For regression.
        label_shape: Of one record's encoded label. It is empty for a single value.
        label_columns: The columns that the label was put together from, if several.
        one_hot: Whether the data gives each class as a row with a single 1.
        padded_by: The array whose steps of zeros have no label.
        class_counts: In the training records that were surveyed.
        label_mean: For regression, whether or not `label_scale` takes it away.
        positive: Of two classes, the place of the one that counts as a find.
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

    @property
    def outputs(self) -> int:
        """The size of a network's last layer."""
        return len(self.classes) if self.classes else math.prod(self.label_shape)

    def encode(self, batch: survey.Batch) -> tf.Tensor:
        """Scaled numbers with NaN for gaps, or places in `classes` or tags with -1."""
        labels = batch[self.label]
        if self.label_scale:
            scaled = self.label_scale.apply(labels)
            return scaled if self.label_shape else scaled[:, None]
        if self.one_hot:
            places = tf.argmax(tf.cast(labels, tf.float32), -1, tf.int32)
        else:
            known = [0, 1] if self.task == "tags" else self.classes
            places = positions(labels, known or []) - 1
        return tf.where(self.is_labelled(batch), places, -1)

    def is_labelled(self, batch: survey.Batch) -> tf.Tensor:
        """Where a class or a tag is given. A negative one marks a step of padding."""
        labels = batch[self.label]
        given = survey.is_present(labels)
        if self.one_hot:
            given = tf.reduce_all(given, -1)
        elif self.label_shape and labels.dtype != tf.string:
            given &= tf.cast(labels, tf.float64) >= 0
        if self.padded_by:
            given &= survey.is_filled(batch[self.padded_by])
        return given


@dataclasses.dataclass(frozen=True)
class Input:
    """What one input of the network gets.

    Attributes:
        form: "standard" or "raw" for how numbers are scaled, "index" for a category's
            place, or "text" for text as it is.
    """

    columns: list[str]
    form: str = "standard"


@dataclasses.dataclass(frozen=True)
class Withheld:
    """What the encoding is not fitted on, of one site's clients.

    Attributes:
        columns: Those that count as empty there. With none, all its records are meant.
    """

    clients: list[str]
    columns: list[str]


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The features by kind, in the order of their names, and the inputs that get them.

    Attributes:
        inputs: By name, in the network's order. Before there is a network, each array
            and text is one, and the other columns are together in `TABLE`.
        withheld: What sites had too few records of when the run began.
    """

    target: Target
    numbers: dict[str, Scale] = dataclasses.field(default_factory=dict)
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    times: dict[str, Time] = dataclasses.field(default_factory=dict)
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)
    texts: dict[str, Text] = dataclasses.field(default_factory=dict)
    inputs: dict[str, Input] = dataclasses.field(default_factory=dict)
    withheld: list[Withheld] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def feeds(self) -> list[Feed]:
        return list(map(self.feed, self.inputs.values()))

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

    def feed(self, input_: Input) -> Feed:
        first, is_raw = input_.columns[0], input_.form == "raw"
        if input_.form == "text":
            return feeds.Verbatim(first)
        if input_.form == "index":
            return feeds.Index(first, self.categories[first])
        if first in self.texts:
            return feeds.Tokens(first, self.texts[first])
        if first in self.arrays:
            return feeds.Whole(self.arrays[first], is_raw)
        wanted = set(input_.columns)

        def among(kind: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in kind.items() if name in wanted}

        kinds = self.numbers, self.categories, self.times
        return feeds.Vector(among(kinds[0]), among(kinds[1]), among(kinds[2]), is_raw)

    def encode(self, batch: survey.Batch) -> collections.OrderedDict:
        """A batch as `y`, and as `x` with the compact values of each feed."""
        x = tuple(feed.encode(batch) for feed in self.feeds)
        return collections.OrderedDict(x=x, y=self.targets(batch))

    def targets(self, batch: survey.Batch) -> tf.Tensor:
        if self.target.task != "next_token":
            return self.target.encode(batch)
        name = self.target.label
        following = self.texts[name].ids(batch[name], extra=1)[:, 1:]
        return tf.where(following > 0, following, -1)

    def with_plain_inputs(self) -> "Encoding":
        inputs = {name: Input([name]) for name in sorted([*self.arrays, *self.texts])}
        if table := [*self.numbers, *self.categories, *self.times]:
            inputs[TABLE + "_" * (TABLE in inputs)] = Input(table)
        return dataclasses.replace(self, inputs=inputs)

    def with_values_of(self, stored: "Encoding") -> "Encoding":
        """With what an encoding from before format 3 has."""
        target = dataclasses.replace(
            self.target,
            classes=stored.target.classes,
            label_scale=stored.target.label_scale,
        )
        arrays = {
            name: dataclasses.replace(self.arrays[name], scale=array.scale)
            for name, array in stored.arrays.items()
        }
        return Encoding(
            target, stored.numbers, stored.categories, {}, arrays, {}, self.inputs
        )

    def to_json(self) -> dict[str, Any]:
        content = dataclasses.asdict(self)
        if not self.withheld:
            del content["withheld"]
        arrays = list(content["arrays"].values())
        sole = {"array": arrays[0] if len(arrays) == 1 else None}
        return content.pop("target") | sole | content

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Encoding":
        """Of any format. Before format 3, the inputs' forms were not recorded."""
        names = {field.name for field in dataclasses.fields(Target)}
        target = {"task": "classification" if content["classes"] else "regression"}
        target |= {name: value for name, value in content.items() if name in names}
        scale = content["label_scale"] and Scale(**content["label_scale"])
        arrays = content.get("arrays", {})
        if "arrays" not in content and content["array"]:
            arrays = {content["array"]["name"]: content["array"]}

        def each(kind: type, key: str) -> dict[str, Any]:
            return {name: kind(**v) for name, v in content.get(key, {}).items()}

        encoding = cls(
            target=dataclasses.replace(Target(**target), label_scale=scale),  # type: ignore[arg-type]
            numbers=each(Scale, "numbers"),
            categories=content["categories"],
            times=each(Time, "times"),
            arrays={
                name: Array(**array | {"scale": Scale(**array["scale"])})
                for name, array in arrays.items()
            },
            texts=each(Text, "texts"),
            inputs=each(Input, "inputs"),
            withheld=[Withheld(**site) for site in content.get("withheld", [])],
        )
        return encoding if encoding.inputs else encoding.with_plain_inputs()
