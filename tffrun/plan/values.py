"""The values that graphs take and give."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from tffrun.plan.blob import Blob


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A dataset as a `pb.Recipe`. Each use of it starts from the beginning.

    Attributes:
        length: How many elements it has, if that is known without reading it.
        batch_sizes: Those that its pipeline names.
        home: A number that is the same whenever its client is sampled, if it has one.
            None of these three is sent.
    """

    recipe: Blob
    parts: tuple[Blob, ...]
    length: int | None = None
    batch_sizes: frozenset[int] = frozenset()
    home: int | None = None

    @functools.cached_property
    def nbytes(self) -> int:
        return len(self.recipe) + sum(map(len, self.parts))


@dataclasses.dataclass(frozen=True)
class ResidentDataset:
    """The dataset of a client whose records stay on the worker at `owner`.

    Attributes:
        transforms: The graphs that make it from the records, each time it is used.
        name: If it has one, it is made only once, as it would differ a second time.
        is_kept: Whether a pass made it, so that there is nothing but its name.
        varies: Whether two readings may give different elements.
        selection: Which of the client's records the worker is to take, if not all.
        digest: If it is set, the worker refuses unless its records still have this one.
    """

    client_id: str
    transforms: tuple[Blob, ...] = ()
    owner: str = ""
    records: int = 0
    name: bytes = b""
    is_kept: bool = False
    varies: bool = False
    selection: str = ""
    digest: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class KeptTensor:
    """A tensor of a client's state, which stays on the worker at `owner`.

    If a computation is given one, that worker keeps all of the client's results too.

    Attributes:
        store: The run's random name for its clients' states.
        round: That under which new results are kept.
        oldest: The earliest round after which the run may still be resumed.
        name: Of the state, in which this is tensor number `index`. A client that has
            kept nothing yet has no name, and gets `first`.
    """

    client_id: str
    store: str
    round: int
    oldest: int
    name: str
    index: int
    first: np.ndarray
    owner: str = ""


Value = np.ndarray | Dataset | ResidentDataset | KeptTensor
ON_A_WORKER = ResidentDataset | KeptTensor


def bytes_to_send(values: Iterable[Value]) -> int:
    """A resident dataset counts as nothing, since its records stay where they are."""
    return sum(v.nbytes for v in values if not isinstance(v, ON_A_WORKER))
