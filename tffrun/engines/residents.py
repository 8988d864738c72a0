"""The clients whose data stays in this process, and what is derived from it here."""

import secrets
from collections.abc import Mapping

import numpy as np

from tffrun import errors
from tffrun.engines.cache import Cache
from tffrun.plan.values import Dataset, ResidentDataset

Columns = Mapping[str, np.ndarray]


class Residents:
    """Any thread may use it.

    Attributes:
        columns: The records of each client, by its id.
    """

    def __init__(self, cache: Cache, columns: Mapping[str, Columns]) -> None:
        self.columns = columns
        self._cache = cache

    def records(self, client_id: str) -> Columns:
        if client_id not in self.columns:
            raise errors.Error(f"This worker has no client {client_id!r}.")
        return self.columns[client_id]

    def keep(self, client_id: str, dataset: Dataset) -> ResidentDataset:
        """Keeps a dataset that cannot be made again, under a name nobody can guess."""
        name = secrets.token_bytes(16)
        self._cache.put((Residents, name), dataset, dataset.nbytes)
        return ResidentDataset(client_id, name=name, is_kept=True)

    def find(self, resident: ResidentDataset) -> Dataset | None:
        """Returns the dataset of that name, or None if it is yet to be made."""
        found = self._cache.get((Residents, resident.name))
        if found is None and resident.is_kept:
            raise errors.Error(
                f"A dataset that this call made earlier from the records of "
                f"{resident.client_id!r} is gone, and would not come out the same "
                "again. The worker was restarted, or needs more --cache_megabytes."
            )
        return found

    def settle(self, resident: ResidentDataset, dataset: Dataset) -> Dataset:
        """Returns the first dataset that was made under this name."""
        key = Residents, resident.name
        return self._cache.setdefault(key, dataset, dataset.nbytes)
