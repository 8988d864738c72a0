"""Which of a site's records a driver means."""

import dataclasses
import json
from collections.abc import Sequence

from tffrun.privacy.releases import DpSgd
from tffrun.records.labelling import Labelling
from tffrun.records.options import ReadOptions
from tffrun.records.records import listing

NOISE_COLUMN = "Noise"  # A column of records has a name in lower case.


@dataclasses.dataclass(frozen=True)
class Selection:
    """The training or the held-out records of a run. It travels as JSON.

    The fields from `categories` on are only known once the records have been surveyed.

    Attributes:
        columns: Those that the run reads.
        fraction: The share to hold out. With None, a site's own test split is held out
            if it has one, or else `EVAL_FRACTION`.
        booleans: See `ReadOptions`.
        dp_unit: That of a private run. A site then changes no unit's records by what it
            finds in another's.
        categories: The columns that the model takes as such.
        is_amount: Whether the label is one, and no class.
        sums: The name of each total that a pass over held-out records returns.
        dp_sgd: For a pass of that. The site adds its noise as `NOISE_COLUMN`.
    """

    columns: Sequence[str]
    labelling: Labelling
    rule: str
    fraction: float | None
    seed: int
    held_out: bool = False
    booleans: Sequence[str] = ReadOptions.booleans
    dp_unit: str = ""
    categories: Sequence[str] = ()
    is_amount: bool = False
    sums: Sequence[str] = ()
    dp_sgd: DpSgd | None = None

    def __str__(self) -> str:
        return json.dumps(dataclasses.asdict(self), sort_keys=True)

    @classmethod
    def parse(cls, text: str) -> "Selection":
        content = json.loads(text)
        content["held_out"] = bool(content["held_out"])  # It serves as an index too.
        content["dp_sgd"] = content["dp_sgd"] and DpSgd(**content["dp_sgd"])
        return cls(**content | {"labelling": Labelling(**content["labelling"])})

    @property
    def without_noise(self) -> "Selection":
        """What a site approves. The noise follows from the sizes of the clients."""
        plan = self.dp_sgd and dataclasses.replace(self.dp_sgd, noise=0.0)
        return dataclasses.replace(self, dp_sgd=plan)

    @property
    def in_words(self) -> str:
        part = "held-out" if self.held_out else "training"
        words = f"the {part} records, with {self.labelling.label!r} as the label"
        if plan := self.dp_sgd:
            words += f", for DP-SGD with batches of about {plan.batch_size}"
        return words

    @property
    def columns_in_words(self) -> str:
        return f"It can read the columns {listing(self.columns, 100)}."
