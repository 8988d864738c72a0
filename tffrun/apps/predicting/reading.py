"""Reads new records as the run read its own, and checks that they fit the model."""

import logging
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tffrun import errors
from tffrun.apps import reading
from tffrun.modeling import user_code
from tffrun.records import files, schema, sheets, stores, streaming
from tffrun.records.cells import Cells
from tffrun.records.labelling import Labelling
from tffrun.records.options import Column, ReadOptions
from tffrun.records.records import Columns, Records, column_name, listing
from tffrun.records.sheets import ByClient, Sheet
from tffrun.runs.run_folder import Record

_log = logging.getLogger(__name__)


class Reader:
    """It needs no TensorFlow, so that bad data fails at once.

    Attributes:
        label: The columns that the label is made of.
        kept: Those to copy beside the predictions, as the user has spelled them.
    """

    def __init__(self, record: Record, data: Any, kept: Sequence[str]) -> None:
        encoding: Any = record.encoding
        self._data, self._where, self.kept = data, user_code.describe(data), kept
        self._classes = encoding["classes"] or [""]
        inputs = [each["columns"] for each in encoding["inputs"].values()]
        self._features = [
            n for each in inputs or encoding["offered"].values() for n in each
        ]
        self.label = encoding["label_columns"] or [encoding["label"]]
        self.label = [] if encoding["task"] == "reconstruction" else self.label
        no_label = record.choices.words_for_no_label(self._classes)
        self._labelling = Labelling(self.label, no_label=no_label)
        needed = {*self._features, *self.label, encoding.get("padded_by")}
        columns = {n: Column(**c) for n, c in encoding["schema"].items() if n in needed}
        label = columns.get(encoding["label"])
        if encoding["task"] == "classification" and label and not label.shape:
            # A word among numbered classes is then just an unknown label.
            columns[encoding["label"]] = Column("text", missing=label.missing)
        self._options = record.choices.config(
            ReadOptions,
            record.settings,
            label_column=self.label[0] if len(self.label) == 1 else None,
            client_column=None,
            schema=columns,
            only_columns=needed - {None},
            written_columns=kept,
            classes=set(map(str, encoding["classes"] or ())),
        )

    def chunks(self) -> Generator[tuple[Records, Columns], None, None]:
        """Yields all records in their order, with the cells that are to be kept."""
        with files.explained(self._where):
            for sheet, count in self._sheets():
                names = f"Its columns are {listing(sheet.columns)}."
                read = {n for n, values in sheet.columns.items() if values is not None}
                read -= {*self._options.ignore_columns}
                if absent := [name for name in self._features if name not in read]:
                    raise errors.Error(
                        f"{self._where} lacks {listing(absent)}, which the model "
                        f"needs. {names} See --rename_columns."
                    )
                kept = {}
                for title in self.kept:
                    if (name := column_name(title)) not in sheet.columns:
                        raise errors.Error(
                            f"{self._where} has no column {name!r} to keep. {names}"
                        )
                    kept[title] = schema.written(sheet, name)[:count]
                yield schema.read(sheet, self._options)[1].take(np.arange(count)), kept

    def labels(self, records: Records) -> np.ndarray:
        """Returns the labels as training had them. A word among numbers is infinite."""
        labels, classes = self._labelling.values(records), self._classes
        if labels.dtype != object or isinstance(classes[0], str):
            return labels
        column = pa.chunked_array([pa.array(labels, pa.binary()).cast(pa.string())])
        (cells,) = Cells.of(sheets.of_columns({"": column}, self._where), [""])
        with_point = cells.numbers(".")
        numbers = np.where(np.isin(with_point, classes), with_point, cells.numbers(","))
        return np.where(np.isnan(numbers) & ~cells.missing, np.inf, numbers)

    def _sheets(self) -> Iterator[tuple[Sheet, int]]:
        """One table comes in pieces. Other data comes a split at a time."""
        data, options = self._data, self._options
        if not (isinstance(data, user_code.Given) or user_code.is_function(data)):
            path = Path(data).expanduser()
            if files.is_table(path) and not path.is_dir():
                yield from streaming.pieces(path, options)
                return
        found: list[Any] = [*reading.deliver(data, options)]
        splits = [stores.whole(s) if isinstance(s, ByClient) else s for s in found]
        if len(splits) > 1:
            _log.warning(
                "%s has %d training records and then %d test records. Rows and metrics "
                "are of both.",
                *(self._where, splits[0].count, splits[1].count),
            )
        yield from ((sheet, sheet.count) for sheet in splits)
