"""What a run has settled that is no flag."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tffrun.modeling.options import LabelOptions
from tffrun.records.labelling import NO_LABEL
from tffrun.records.options import ReadOptions

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Choices:
    """A run stores these, so that it goes on as it began whatever later defaults are.

    `ReadOptions` and `Labelling` explain those that they have too.

    Attributes:
        split: The rule by which records are held out.
        latest_year: That of two-digit years, where --latest_year is not given.
        finds_text: Whether a lone column named `text` is tokenized unasked.
        finds_weights: Whether a column named `sample_weight` has the records' weights.
        drops_ids: Whether nearly unique columns are left out.
        scales_channels: Whether each channel of an array is scaled by itself.
        refuses_new_labels: Whether held-out data may only have the training labels.
        keras: The version of the built-in models.
        as_in_fit: Whether the user's model gets what `fit` would give it. If not, its
            columns are sorted, and it has its compiled loss only on request.
        raw_columns: If not, those that --scaling=auto leaves as they are.
        scales_by_first_layer: Whether the model's first layer decides that instead.
        starts_at_zero: Whether a built-in linear model's first weights are 0.
        clips_by_default: Whether a built-in model's gradients may be clipped unasked.
        averages_statistics: Whether batch normalisation's statistics are averaged.
        guards_statistics: Whether --robust covers them too.
        covers_encoding: Whether a private run's epsilon covers its encoding.
    """

    split: str = "by_id"
    finds_dates: bool = True
    finds_layout: bool = True
    trusts_types: bool = True
    keeps_pixels: bool = True
    booleans: Sequence[str] = ReadOptions.booleans
    latest_year: int | None = None
    no_label: Sequence[str] = NO_LABEL
    finds_text: bool = True
    finds_weights: bool = True
    drops_ids: bool = True
    scales_channels: bool = True
    refuses_new_labels: bool = True
    most_classes: int = LabelOptions.most_classes
    keras: int = 3
    as_in_fit: bool = True
    raw_columns: Sequence[str] = ()
    scales_by_first_layer: bool = False
    starts_at_zero: bool = True
    clips_by_default: bool = True
    averages_statistics: bool = True
    guards_statistics: bool = True
    covers_encoding: bool = True

    def __post_init__(self) -> None:
        for name in ("booleans", "no_label", "raw_columns"):  # JSON gives lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def words_for_no_label(self, classes: Iterable[object]) -> list[str]:
        """A word such as NA is a label after all if it is among these classes."""
        named = set(map(str, classes))
        return [word for word in self.no_label if word not in named]

    def config(self, kind: type[T], settings: Mapping[str, Any], **others: Any) -> T:
        """Makes one part's options of the settings and the choices that it has."""
        given = vars(self) | {n: v for n, v in settings.items() if v is not None}
        names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
        return kind(**{n: given[n] for n in names if n in given} | others)
