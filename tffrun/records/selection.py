"""Which of a site's records a driver means."""

import dataclasses
import json
from collections.abc import Sequence

from tffrun.records.labelling import Labelling
from tffrun.records.options import ReadOptions
from tffrun.records.records import listing


@dataclasses.dataclass(frozen=True)
class Selection:
    """The training or the held-out records of a run. It travels as JSON.

    The last three fields are only known once the records have been surveyed.

    Attributes:
        columns: Those that the run reads.
        fraction: The share to hold out. With None, a site's own test split is held out
            if it has one, or else `EVAL_FRACTION`.
        booleans: See `ReadOptions`.
        categories: The columns that the model takes as such.
        is_amount: Whether the label is one, and no class.
        sums: The name of each total that a pass over held-out records returns.
    """

    columns: Sequence[str]
    labelling: Labelling
    rule: str
    fraction: float | None
    seed: int
    held_out: bool = False
    booleans: Sequence[str] = ReadOptions.booleans
    categories: Sequence[str] = ()
    is_amount: bool = False
    sums: Sequence[str] = ()

    def __str__(self) -> str:
        return json.dumps(dataclasses.asdict(self), sort_keys=True)

    @classmethod
    def parse(cls, text: str) -> "Selection":
        content = json.loads(text)
        return cls(**content | {"labelling": Labelling(**content["labelling"])})

    @property
    def in_words(self) -> str:
        part = "held-out" if self.held_out else "training"
        return f"the {part} records, with {self.labelling.label!r} as the label"

    @property
    def columns_in_words(self) -> str:
        return f"It can read the columns {listing(self.columns, 100)}."
