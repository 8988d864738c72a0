"""Loads the clients that a worker keeps on its own host."""

import dataclasses
import logging
from pathlib import Path

from tffrun.apps.data import files, sheets
from tffrun.apps.data.records import Columns, ReadOptions, Records

_log = logging.getLogger(__name__)


def load(path: str, options: ReadOptions) -> dict[str, Columns]:
    """Returns each client's columns, by client id and column name.

    Columns are sorted by name, as `tf.data` orders them, and a table's numbers are
    always float64, so that hosts agree on the element type.
    Data without natural clients is one client, named after the file or folder.
    Dates that cannot be read for sure stay as they are written, with a warning.
    """
    location = Path(path).expanduser()
    source = files.read(
        location, dataclasses.replace(options, keeps_unsettled_dates=True)
    )
    if source.test is not None:
        _log.warning("The test records in %s are not offered.", path)
    records = Records(dict(sorted(source.train.columns.items())), source.train.owners)
    if records.owners is None:
        return {sheets.unpacked(location.resolve()).stem: records.columns}
    return {
        client: records.take(rows).columns
        for client, rows in records.rows_by_owner().items()
    }
