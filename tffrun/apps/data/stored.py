"""Data that stays where it is, and is read a few clients at a time."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tffrun.apps.data.records import Records


@dataclasses.dataclass(frozen=True)
class StoredRecords:
    """Records that can be read by their numbers.

    Attributes:
        index: The label and the owner of every record.
        take: Reads all columns at these rows, of which there is at least one.
        signature: What is cheap to know, and likely to change with the content.
    """

    index: Records
    take: Callable[[np.ndarray], Records]
    signature: object = None

    @classmethod
    def of(cls, records: Records, label: str) -> "StoredRecords":
        index = Records({label: records.columns[label]}, records.owners)
        return cls(index, Records(records.columns).take)

    @property
    def form(self) -> Records:
        """No records, in the columns that all have."""
        return self.take(np.array([0])).take(slice(0))


@dataclasses.dataclass(frozen=True)
class StoredClients:
    """Clients of which nothing but the id is known until they are read.

    Attributes:
        ids: Sorted.
        read: A client's records, which may be none.
        form: No records, in the columns that all have.
    """

    ids: list[str]
    read: Callable[[str], Records]
    form: Records


Stored = StoredRecords | StoredClients


@dataclasses.dataclass(frozen=True)
class StoredSource:
    """A data set, with the records that it sets apart for testing, if any."""

    train: Stored
    test: Stored | None = None
