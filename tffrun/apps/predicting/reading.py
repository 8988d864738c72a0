"""Reads new records as the run read its own, and checks that they fit the model."""

import collections
import logging
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tffrun import errors
from tffrun.apps.data import client_data, files, named, sheets
from tffrun.apps.data.records import (
    Columns,
    ReadOptions,
    Records,
    column_name,
    is_text,
    listing,
)
from tffrun.apps.predicting import labels as labelling
from tffrun.apps.training import user_code
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.encoding.feeds import Array
from tffrun.apps.training.encoding.values import Scale
from tffrun.launch import startup

_log = logging.getLogger(__name__)

_EXAMPLES = 3


def options(
    encoding: Encoding, settings: Mapping[str, Any], data: Any, kept: Sequence[str]
) -> ReadOptions:
    """Takes the run's settings, with any that are overridden."""
    target, features = encoding.target, encoding.columns
    labels = labelling.columns(target)
    numbers = [name for name in features if name in encoding.numbers]
    texts = [n for n in features if n not in numbers and n not in encoding.arrays]
    # In a table, a word among numbered classes is then just an unknown label.
    if labelling.are_text(target) or (labelling.are_single(target) and _is_table(data)):
        texts += labels
    elif len(labels) == 1:  # Each of several may hold true and false.
        numbers += labels
    shape = tuple(encoding.arrays["image"].shape) if "image" in encoding.arrays else ()
    return ReadOptions(
        label_column=labels[0],
        text_columns=tuple(texts),
        number_columns=tuple(numbers),
        only_columns=frozenset([*features, *labels, target.padded_by or labels[0]]),
        ignore_columns=tuple(map(column_name, settings["ignore_columns"])),
        written_columns=tuple(map(column_name, kept)),
        decimal=settings.get("decimal"),
        image_size=settings["image_size"],
        image_shape=shape if len(shape) > 1 else (),
        date_format=settings.get("date_format"),
        known_dates={n: time.order for n, time in encoding.times.items() if n in texts},
        names_are_optional=True,
        predates_format_3=settings["predates_format_3"],
    )


def chunks(data: Any, options: ReadOptions) -> Generator[Records, None, None]:
    """All records in their order, those of a test split last."""
    if _is_table(data):
        yield from files.chunks(Path(data).expanduser(), options)
        return
    splits = _splits(data, options)
    if len(splits) > 1:
        _log.warning(
            "%s has %d training records and then %d test records. Rows and metrics are "
            "of both.",
            user_code.describe(data),
            *map(len, splits),
        )
    yield from splits


def features(records: Records, encoding: Encoding, where: str) -> Columns:
    """The columns that the model takes."""
    if missing := [name for name in encoding.columns if name not in records.columns]:
        raise errors.Error(
            f"{where} lacks {listing(missing)}, which the model needs. It takes "
            f"{listing(encoding.columns)}. A column may have empty cells."
        )
    columns = {name: records.columns[name] for name in encoding.columns}
    for name, values in columns.items():
        array = encoding.arrays.get(name)
        wants_text = not array and name not in encoding.numbers
        wanted = form(wants_text, array.shape if array else ())
        if (found := form(is_text(values), values.shape[1:])) != wanted:
            raise errors.Error(
                f"{where}: {name!r} holds {found}, but the model was trained on "
                f"{wanted}."
            )
        if array and (other := _other_values(array, values)):
            raise errors.Error(
                f"{where}: {name!r} holds {values.dtype} from {values.min():g} to "
                f"{values.max():g}, but the model was trained on {other}."
            )
    return columns


def form(holds_text: bool, shape: Sequence[int]) -> str:
    kind = "text" if holds_text else "numbers"
    return f"{kind} of shape {tuple(shape)}" if shape else kind


class Strangers:
    """Counts the values that training did not have, by column."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._examples: dict[str, list] = {}

    def add(self, name: str, values: np.ndarray) -> None:
        if len(values):
            self.counts[name] += len(values)
            first = pd.unique(values)[:_EXAMPLES].tolist()
            known = dict.fromkeys([*self._examples.get(name, ()), *first])
            self._examples[name] = list(known)[:_EXAMPLES]

    def add_categories(self, columns: Columns, encoding: Encoding) -> None:
        as_text = [i.columns[0] for i in encoding.inputs.values() if i.form == "text"]
        for name, values in columns.items():
            if name in encoding.categories and name not in as_text:
                known = [b"", *map(str.encode, encoding.categories[name])]
                self.add(name, values[~pd.Index(values, object).isin(known)])

    def examples(self, name: str) -> str:
        values = self._examples[name]
        return listing(
            [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values]
        )


def _splits(data: Any, options: ReadOptions) -> list[Records]:
    if user_code.is_function(data) or data in named.WITH_CLIENTS:
        startup.load_driver()
        clients = (
            user_code.load(data)()
            if user_code.is_function(data)
            else named.clients(data, options.label_column)
        )
        source = client_data.read(clients, options, user_code.describe(data))
    elif data in named.NAMES:
        source = named.read(data, options)
    else:
        return list(files.chunks(Path(data).expanduser(), options))
    return list(filter(None, (source.train, source.test)))


def _is_table(data: Any) -> bool:
    if user_code.is_function(data):
        return False
    path = Path(data).expanduser()
    return sheets.is_table(path) and not path.is_dir()


def _other_values(array: Array, values: np.ndarray) -> str | None:
    """What the model was trained on, if these cannot be that."""
    is_whole = values.dtype.kind != "f" or bool((values == np.floor(values)).all())
    if array.dtype == "uint8" or array.scale == Scale(0.0, 255.0):
        fits = is_whole and values.min() >= 0 and values.max() <= 255
        return None if fits else "whole numbers from 0 to 255"
    if array.dtype == "int64":
        return None if is_whole else "whole numbers"
    return "floats, and not on bytes" if values.dtype == np.uint8 else None
