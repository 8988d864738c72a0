"""Reads what --data and --eval_data name."""

import dataclasses
import logging
from collections.abc import Collection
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
    is_missing,
    is_text,
)
from tffrun.apps.data.stored import Stored, StoredRecords, StoredSource
from tffrun.apps.training import user_code
from tffrun.apps.training.settings import Settings
from tffrun.launch import startup

_log = logging.getLogger(__name__)

# Data whose records take more than this is read as rounds need it.
LARGE_BYTES = 256 << 20


def read_options(settings: Settings) -> ReadOptions:
    return ReadOptions.of(settings, settings.label_column)


def label_column(settings: Settings, names: Collection[str]) -> str:
    return read_options(settings).label_among(names)


def is_the_users(data: Any) -> bool:
    """Whether it is a file or a function, and no well-known set or the workers' own."""
    return user_code.is_function(data) or data not in ("workers", *named.NAMES)


def read(settings: Settings) -> Source | StoredSource:
    """Reads the labelled records, with the held-out ones in the same form.

    Large data is only opened, and so is any data with --survey_clients above 0.
    """
    most_bytes = {None: LARGE_BYTES, 0: None}.get(settings.survey_clients, 0)
    by_client = settings.partition in (None, "natural")
    source = _read(settings.data, read_options(settings), most_bytes, by_client)
    if isinstance(source, StoredSource) or settings.survey_clients:
        return _with_held_out(_as_stored(source, read_options(settings)), settings)
    label = label_column(settings, source.train.columns)
    train = _labelled(source.train, label, "--data")
    if settings.eval_data is not None:
        return Source(train, read_held_out(settings, train.columns, label))
    if source.test is None or settings.eval_fraction is not None:
        return Source(train)
    return Source(train, _in_form_of(train.columns, source.test, label))


def read_held_out(settings: Settings, train: Columns, label: str) -> Records:
    """Reads --eval_data, or its test split if it has one, in the form of `train`."""
    source = _read(settings.eval_data, _held_out_options(settings, train, label))
    assert isinstance(source, Source)
    return _in_form_of(train, source.test or source.train, label)


def _with_held_out(source: StoredSource, settings: Settings) -> StoredSource:
    columns = source.train.form.columns
    label = label_column(settings, columns)
    _check_label(columns[label], label)
    test = source.test if settings.eval_fraction is None else None
    if settings.eval_data is not None:
        options = _held_out_options(settings, columns, label)
        other = _as_stored(_read(settings.eval_data, options, LARGE_BYTES), options)
        test = other.test or other.train
    if test is not None:
        _check_form(columns, test.form.columns)
    return StoredSource(source.train, test)


def _held_out_options(settings: Settings, train: Columns, label: str) -> ReadOptions:
    return dataclasses.replace(
        read_options(settings),
        label_column=label,
        text_columns=tuple(name for name in train if is_text(train[name])),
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
        clients = user_code.load(data)() if is_the_users(data) else named.clients(data)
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


def _as_stored(source: Source | StoredSource, options: ReadOptions) -> StoredSource:
    if isinstance(source, StoredSource):
        return source
    splits: list[Stored] = [
        StoredRecords.of(split, options.label_among(split.columns))
        for split in (source.train, source.test)
        if split is not None
    ]
    return StoredSource(*splits)


def _in_form_of(train: Columns, test: Records, label: str) -> Records:
    _check_form(train, test.columns)
    columns = {name: test.columns[name] for name in train}
    return _labelled(Records(columns, test.owners), label, "the held-out data")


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


def _check_label(labels: np.ndarray, label: str) -> None:
    if labels.ndim > 1:
        raise errors.Error(
            f"The label {label!r} has shape {labels.shape[1:]}. It must be one class "
            "or one number a record; turn one-hot rows into classes with argmax."
        )


def _labelled(data: Records, label: str, what: str) -> Records:
    _check_label(data.columns[label], label)
    missing = is_missing(data.columns[label])
    if missing.all():
        raise errors.Error(f"No record in {what} has a value for {label!r}.")
    if not missing.any():
        return data
    _log.warning("Left out %d records of %s that have no label.", missing.sum(), what)
    return data.take(~missing)
