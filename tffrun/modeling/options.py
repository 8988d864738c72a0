"""What the user has said about the encoding and the model. It needs no TensorFlow."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tffrun.records.records import column_name

BUILT_IN = ("logreg", "2nn", "cnn", "resnet", "lstm")
# Values of --loss: the model's own, and cross-entropy or the squared error.
COMPILED, DEFAULT = "compiled", "default"


@dataclasses.dataclass(frozen=True)
class LabelOptions:
    """The flags of these names, and `runs.choices`."""

    task: str | None = None
    label_columns: Sequence[str] = ()
    extra_classes: Sequence[str | float] = ()
    positive_class: str | None = None
    scales_channels: bool = True
    refuses_new_labels: bool = True
    most_classes: int = 250_000

    def __post_init__(self) -> None:
        _name_columns(self, "label_columns")


@dataclasses.dataclass(frozen=True)
class FeatureOptions:
    """The flags of these names, and `runs.choices`."""

    model: Any = None
    feature_columns: Sequence[str] = ()
    weight_column: str | None = None
    text_columns: Sequence[str] = ()
    number_columns: Sequence[str] = ()
    tokenize: Sequence[str] = ()
    tokens: str = ""
    sequence_length: int | None = None
    vocabulary_size: int | None = None
    scales_channels: bool = True
    drops_ids: bool = True
    as_in_fit: bool = True

    def __post_init__(self) -> None:
        lists = "feature_columns", "text_columns", "number_columns", "tokenize"
        _name_columns(self, *lists)


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The flags of these names, and `runs.choices`."""

    model: Any
    loss: Any = None
    metrics: Sequence[Any] = ()
    task: str | None = None
    scaling: str = "auto"
    client_column: str | None = None
    keras: int = 3
    as_in_fit: bool = True
    raw_columns: Sequence[str] = ()
    scales_by_first_layer: bool = False
    starts_at_zero: bool = True

    @property
    def wants_compiled(self) -> bool:
        return self.loss == COMPILED or (self.loss is None and self.as_in_fit)


def _name_columns(options: object, *fields: str) -> None:
    for field in fields:
        names = dict.fromkeys(map(column_name, getattr(options, field)))
        object.__setattr__(options, field, list(names))
