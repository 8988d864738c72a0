"""Stored data as clients, whose labelled records are read a cohort at a time."""

import bisect
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np

from tffrun import errors
from tffrun.apps.data import partitions
from tffrun.apps.data.records import Records, joined
from tffrun.apps.data.stored import StoredClients, StoredRecords
from tffrun.apps.training.federation import Draw
from tffrun.apps.training.shaping import lack_label

_log = logging.getLogger(__name__)

# Takes a client's place among the ids and its size. Marks the records to read.
_Choice = Callable[[int, int], np.ndarray]
_Read = Callable[[list[int], _Choice], tuple[Records, list[int]]]


@dataclasses.dataclass(frozen=True)
class Population:
    """Clients with sorted `ids`, and a choice among each one's records."""

    ids: list[str]
    at_places: _Read
    choose: _Choice = lambda _, size: np.ones(size, bool)

    def read(self, ids: Sequence[str]) -> tuple[Records, list[int]]:
        """Those clients' records end to end, and how many each has."""
        places = [bisect.bisect_left(self.ids, client) for client in ids]
        return self.at_places(places, self.choose)

    def split(self, fraction: float, seed: int) -> tuple["Population", "Population"]:
        """The training records and the held-out ones. No client's depend on another."""

        def held_out(place: int, size: int) -> np.ndarray:
            rng = Draw.HOLD_OUT.rng(seed, place + 1)
            return partitions.held_out_alone(size, fraction, rng)

        return (
            dataclasses.replace(self, choose=lambda *client: ~held_out(*client)),
            dataclasses.replace(self, choose=held_out),
        )


def of_clients(stored: StoredClients, label: str, what: str) -> Population:
    warn_once = functools.cache(_log.warning)

    def read(places: list[int], choose: _Choice) -> tuple[Records, list[int]]:
        parts = []
        for place in places:
            records = stored.read(stored.ids[place])
            rows = np.flatnonzero(~lack_label(records.columns[label]))
            if len(rows) < len(records):
                warn_once("Records of %s that have no label are left out.", what)
            parts.append(records.take(rows[choose(place, len(rows))]))
        return joined(parts), list(map(len, parts))

    return Population(stored.ids, read)


def of_records(
    stored: StoredRecords,
    label: str,
    what: str,
    deal: Callable[[np.ndarray], dict[str, np.ndarray]] | None,
) -> Population:
    """`deal` takes the labels and gives each client's rows. Without it, owners do."""
    index, labelled = stored.index, None
    if (missing := lack_label(index.columns[label])).all():
        raise errors.Error(f"No record in {what} has a value for {label!r}.")
    if missing.any():
        _log.warning(
            "Left out %d records of %s that have no label.", missing.sum(), what
        )
        labelled = np.flatnonzero(~missing)
        index = index.take(labelled)
    if deal:
        hands = deal(index.columns[label])
        ids, order = list(hands), np.concatenate(list(hands.values()))
        sizes = np.array(list(map(len, hands.values())))
    else:
        ids, order, sizes = index.grouped()
    order = order if labelled is None else labelled[order]
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    take, form = stored.take, stored.form

    def read(places: list[int], choose: _Choice) -> tuple[Records, list[int]]:
        parts = [order[bounds[p] : bounds[p + 1]][choose(p, sizes[p])] for p in places]
        rows = np.concatenate(parts)
        return take(rows) if len(rows) else form, list(map(len, parts))

    return Population(ids, read)
