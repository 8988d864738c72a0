"""Reads what --data and --eval_data name."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.apps.data import client_data, files, named
from tffrun.apps.data.records import (
    Columns,
    ReadOptions,
    Records,
    Source,
    column_name,
    is_text,
)
from tffrun.apps.data.stored import Stored, StoredRecords, StoredSource
from tffrun.apps.training import shaping, user_code
from tffrun.apps.training.settings import Settings
from tffrun.launch import startup

# Data whose records take more than this is read as rounds need it.
LARGE_BYTES = 256 << 20


def read_options(settings: Settings) -> ReadOptions:
    label = settings.label_column or next(iter(settings.label_columns), None)
    options = ReadOptions.of(settings, label)
    return dataclasses.replace(
        options,
        text_columns=(*options.text_columns, *map(column_name, settings.tokenize)),
        predates_format_3=settings.predates_format_3,
    )


def is_the_users(data: Any) -> bool:
    """Whether it is a file or a function, and no well-known set or the workers' own."""
    return user_code.is_function(data) or data not in ("workers", *named.NAMES)


def read(settings: Settings) -> Source | StoredSource:
    """Reads the labelled records, with the held-out ones in the same form.

    Large data is only opened, and so is any data with --survey_clients above 0.
    """
    most_bytes = {None: LARGE_BYTES, 0: None}.get(settings.survey_clients, 0)
    by_client = settings.partition in (None, "natural")
    options = read_options(settings)
    source = _read(settings.data, options, most_bytes, by_client)
    first = source.train.form if isinstance(source, StoredSource) else source.train
    shape = shaping.of(settings, shaping.kinds(first.columns))
    if isinstance(source, StoredSource) and shape.changes_records:
        source = _read(settings.data, options)
    if isinstance(source, StoredSource) or settings.survey_clients:
        if shape.changes_records:
            raise errors.Error(
                "--survey_clients does not apply to --label_columns or to the next "
                "token, for which all records are read."
            )
        return _with_held_out(_as_stored(source, shape.label), settings, shape.label)
    train = shape.labelled(source.train, "--data")
    if settings.eval_data is not None:
        return Source(train, read_held_out(settings, train, shape))
    if source.test is None or settings.eval_fraction is not None:
        return Source(train)
    return Source(train, _in_form_of(train.columns, source.test, shape))


def read_held_out(
    settings: Settings, train: Records, shape: shaping.Shaping
) -> Records:
    """Reads --eval_data, or its test split if it has one, in the form of `train`."""
    source = _read(
        settings.eval_data, _held_out_options(settings, train, shape.parts[0])
    )
    assert isinstance(source, Source)
    return _in_form_of(train.columns, source.test or source.train, shape)


def _with_held_out(
    source: StoredSource, settings: Settings, label: str
) -> StoredSource:
    form = source.train.form
    test = source.test if settings.eval_fraction is None else None
    if settings.eval_data is not None:
        options = _held_out_options(settings, form, label)
        other = _as_stored(_read(settings.eval_data, options, LARGE_BYTES), label)
        test = other.test or other.train
    if test is not None:
        _check_form(form.columns, test.form.columns)
    return StoredSource(source.train, test)


def _held_out_options(settings: Settings, train: Records, label: str) -> ReadOptions:
    return dataclasses.replace(
        read_options(settings),
        label_column=label,
        text_columns=tuple(name for name, v in train.columns.items() if is_text(v)),
        known_dates=train.dates,
        names_are_optional=True,
    )


def _read(
    data: Any,
    options: ReadOptions,
    most_bytes: int | None = None,
    by_client: bool = True,
) -> Source | StoredSource:
    """Without `most_bytes`, data of any size is read."""
    if user_code.is_function(data) or data in named.WITH_CLIENTS:
        startup.load_driver()
        where = user_code.describe(data)
        clients = (
            user_code.load(data)()
            if is_the_users(data)
            else named.clients(data, options.label_column)
        )
        if most_bytes is None or not by_client:
            return client_data.read(clients, options, where)
        return client_data.read_or_leave(clients, options, where, most_bytes)
    if data in named.NAMES:
        startup.load_driver()
        return named.read(data, options)
    path = Path(data).expanduser()
    if not path.exists():
        raise errors.Error(
            f"There is no file or folder {path}, and it is none of "
            f"{', '.join(named.NAMES)}, workers or module:function."
        )
    if most_bytes is None:
        return files.read(path, options)
    return files.read_or_leave(path, options, most_bytes, by_client=by_client)


def _as_stored(source: Source | StoredSource, label: str) -> StoredSource:
    if isinstance(source, StoredSource):
        return source
    splits: list[Stored] = [
        StoredRecords.of(split, label)
        for split in (source.train, source.test)
        if split is not None
    ]
    return StoredSource(*splits)


def _in_form_of(train: Columns, test: Records, shape: shaping.Shaping) -> Records:
    _check_form(train, test.columns)
    columns = {name: test.columns[name] for name in train}
    return shape.labelled(Records(columns, test.owners), "the held-out data")


def _check_form(train: Columns, test: Columns) -> None:
    for name, values in train.items():
        if name not in test:
            raise errors.Error(f"The held-out data has no column {name!r}.")
        if _form(test[name]) != _form(values):
            raise errors.Error(
                f"{name!r} holds {_form(values)} in the training data, but "
                f"{_form(test[name])} in the held-out data."
            )


def _form(values: np.ndarray) -> str:
    kind = "text" if is_text(values) else "numbers"
    if values.ndim == 1:
        return kind
    return (
        f"{'bytes' if values.dtype == np.uint8 else kind} of shape {values.shape[1:]}"
    )
