"""Clients whose records can be read, wherever those are kept, and their split."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from tffrun.records.options import Schema
from tffrun.records.records import Records

EVAL_FRACTION = 0.2  # Held out by default.


@dataclasses.dataclass(frozen=True)
class ClientSource:
    """Clients with sorted `ids`. Any thread may read them.

    Attributes:
        read: Takes some ids. Returns those clients' records end to end, and how many
            each client has, which may be none.
        checksum: Of the files, if the records stay in files.
    """

    ids: Sequence[str]
    schema: Schema
    read: Callable[[Sequence[str]], tuple[Records, np.ndarray]]
    checksum: Callable[[], object] | None = None

    def part(self, split: "Split", *, held_out: bool) -> "ClientSource":
        """Returns the same clients with only their training or held-out records."""

        def read(ids: Sequence[str]) -> tuple[Records, np.ndarray]:
            records, sizes = self.read(ids)
            rows = split.rows(ids, sizes, held_out=held_out)
            return records.take(rows), sizes_of(rows, sizes)

        return dataclasses.replace(self, read=read)


class Split(Protocol):
    def rows(
        self, ids: Sequence[str], sizes: np.ndarray, *, held_out: bool
    ) -> np.ndarray:
        """Returns the rows of one part, of these clients' records end to end."""


@dataclasses.dataclass(frozen=True)
class SplitById:
    """Holds out a share of each client's records, by the seed and its id alone.

    The number is rounded up or down at random, so that small clients give their share
    too. A client of several records keeps at least one to train on.
    """

    fraction: float
    seed: int

    def rows(
        self, ids: Sequence[str], sizes: np.ndarray, *, held_out: bool
    ) -> np.ndarray:
        hashes = (
            hashlib.blake2b(
                f"{self.seed}:{id_}".encode(errors="replace"), digest_size=8
            )
            for id_ in ids
        )
        keys = np.frombuffer(b"".join(each.digest() for each in hashes), "<u8")
        counts = np.floor(self.fraction * sizes + (keys >> 11) / 2**53)
        counts = np.minimum(counts, np.maximum(sizes - 1, 1))
        owners = np.repeat(np.arange(len(sizes)), sizes)
        within = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
        draws = _mixed(keys[owners], within.astype(np.uint64))
        is_held_out = np.empty(len(owners), bool)
        is_held_out[np.lexsort([draws, owners])] = within < counts[owners]
        return np.flatnonzero(is_held_out == held_out)


def sizes_of(rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Counts the `rows` of each client, where the clients lie end to end."""
    owners = np.searchsorted(np.cumsum(sizes), rows, "right")
    return np.bincount(owners, minlength=len(sizes))


def _mixed(seeds: np.ndarray, places: np.ndarray) -> np.ndarray:
    """SplitMix64, since a generator of NumPy's for each client would take too long."""
    x = seeds + (places + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
