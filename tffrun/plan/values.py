"""The values that graphs take and give."""

import dataclasses
import functools

import numpy as np

from tffrun.plan.blob import Blob


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A dataset as a `pb.Recipe`. Each use of it starts from the beginning."""

    recipe: Blob
    parts: tuple[Blob, ...]

    @functools.cached_property
    def nbytes(self) -> int:
        return len(self.recipe) + sum(map(len, self.parts))


@dataclasses.dataclass(frozen=True)
class ResidentDataset:
    """The dataset of a client that is bound to the worker at `owner`."""

    client_id: str
    transforms: tuple[Blob, ...] = ()
    owner: str = ""
    records: int = 0


Value = np.ndarray | Dataset | ResidentDataset
