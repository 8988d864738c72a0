"""Keeps a client's state at this site, and gives the driver only its name."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tffrun import errors
from tffrun.plan.values import KeptTensor, Value
from tffrun.runs.client_states import ClientStates
from tffrun_worker.worker import Worker


class Keeping:
    """One shard's. A client that is given a `KeptTensor` has its results kept too."""

    def __init__(self, worker: Worker) -> None:
        self._sizes, self._states = worker.sizes, ClientStates(worker.state_folder)
        self._places: dict[int, KeptTensor] = {}

    def resolved(self, index: int, values: Sequence[Value]) -> list[Value]:
        """Returns the values of a client, with each kept tensor read."""
        files: dict[tuple[str, ...], list[np.ndarray]] = {}

        def read(kept: KeptTensor) -> np.ndarray:
            place = self._places.setdefault(index, kept)
            if kept.client_id != place.client_id or kept.client_id not in self._sizes:
                raise errors.Malformed(f"This worker has no client {kept.client_id!r}.")
            if not kept.name:
                return kept.first
            if (file := (kept.store, kept.client_id, kept.name)) not in files:
                try:
                    files[file] = self._states.read(*file)
                except errors.Error as error:
                    raise errors.Malformed(f"{error} See --state_dir.") from None
            if kept.index >= len(files[file]):
                raise errors.Malformed("A kept state has no such tensor.")
            return files[file][kept.index]

        return [read(each) if isinstance(each, KeptTensor) else each for each in values]

    def results(self, index: int, values: Sequence[Value]) -> Sequence[Value]:
        """Returns what the driver gets of a client's results."""
        if (place := self._places.get(index)) is None:
            return values
        arrays = [each for each in values if isinstance(each, np.ndarray)]
        try:
            name = self._states.write(
                place.store, place.client_id, place.round, place.oldest, arrays
            )
        except OSError as error:
            raise errors.Malformed(
                f"It cannot keep a client's state in {self._states.root}: "
                f"{error.strerror}. See --state_dir."
            ) from None
        kept = dataclasses.replace(place, name=name, first=np.zeros(()))
        named = (dataclasses.replace(kept, index=at) for at in range(len(arrays)))
        return [next(named) if isinstance(v, np.ndarray) else v for v in values]
