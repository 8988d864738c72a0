"""The clients whose data stays in this process, and what is derived from it here."""

import threading
from collections.abc import Callable, Mapping

import cachetools
import numpy as np

from tffrun import errors
from tffrun.execution.cache import Cache
from tffrun.plan import keys
from tffrun.plan.clients import Client
from tffrun.plan.values import Dataset, ResidentDataset

Columns = Mapping[str, np.ndarray]

SECRET = keys.random()
"""Goes into the key of whatever is drawn on this process's data. It never leaves."""

_NAMES_KEPT = 2**16


def _no_records(client_id: str, selection: str) -> Columns:
    raise errors.Error(f"This worker has no client {client_id!r}.")


class Residents:
    """Any thread may use it.

    Attributes:
        records: Takes a client's id and a selection, and gives those records.
    """

    def __init__(
        self, cache: Cache, records: Callable[[str, str], Columns] = _no_records
    ) -> None:
        self.records = records
        self._cache = cache
        self._digests: cachetools.LRUCache[bytes, bytes]  # Of what each name first was.
        self._digests = cachetools.LRUCache(_NAMES_KEPT)
        self._lock = threading.Lock()

    def keep(self, client: Client, client_id: str, dataset: Dataset) -> ResidentDataset:
        """Keeps a dataset that cannot be made again, under a name nobody can guess.

        The name follows from the content, so a later pass's key does too.
        """
        name = keys.derive(client.key, dataset.recipe.digest)
        self._cache.put((Residents, name), dataset, dataset.nbytes)
        return ResidentDataset(client_id, name=name, is_kept=True)

    def named(
        self, resident: ResidentDataset, make: Callable[[bytes], Dataset]
    ) -> Dataset:
        """Returns the one dataset of that name. `make` takes the key for its draws."""
        name = resident.name
        if (found := self._cache.get((Residents, name))) is not None:
            return found
        if not resident.is_kept:
            made = make(keys.derive(SECRET, name))
            with self._lock:
                found = self._cache.get((Residents, name))  # Another thread's.
                digest = (found or made).recipe.digest
                if self._digests.setdefault(name, digest) == digest:
                    return self._cache.setdefault((Residents, name), made, made.nbytes)
        raise errors.Error(
            f"A dataset that was made earlier from the records of "
            f"{resident.client_id!r} is gone, and would not come out the same again. "
            "The worker was restarted, or needs more --cache_megabytes."
        )
