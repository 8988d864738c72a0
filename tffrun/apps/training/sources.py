"""Reads what --data and --eval_data name."""

import dataclasses
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.apps.data import client_data, files, named, records
from tffrun.apps.data.records import Columns, ReadOptions, Records, Source, is_text
from tffrun.apps.training import user_code
from tffrun.apps.training.settings import Settings
from tffrun.launch import startup

_log = logging.getLogger(__name__)


def read_options(settings: Settings) -> ReadOptions:
    return ReadOptions.of(settings, settings.label_column)


def label_column(settings: Settings, names: Collection[str]) -> str:
    named_label = read_options(settings).label_column
    for name in [named_label] if named_label else ["label", "y"]:
        if name in names:
            return name
    raise errors.Error(
        f"Say with --label_column which of {records.listing(names)} to predict."
    )


def is_the_users(data: Any) -> bool:
    """Whether it is a file or a function, and no well-known set or the workers' own."""
    return user_code.is_function(data) or data not in ("workers", *named.NAMES)


def read(settings: Settings) -> Source:
    """Reads the labelled records, with the held-out ones in the same form."""
    source = _read(settings.data, read_options(settings))
    label = label_column(settings, source.train.columns)
    train = _labelled(source.train, label, "--data")
    if settings.eval_data is not None:
        return Source(train, read_held_out(settings, train.columns, label))
    if source.test is None or settings.eval_fraction is not None:
        return Source(train)
    return Source(train, _in_form_of(train.columns, source.test, label))


def read_held_out(settings: Settings, train: Columns, label: str) -> Records:
    """Reads --eval_data, or its test split if it has one, in the form of `train`."""
    options = dataclasses.replace(
        read_options(settings),
        label_column=label,
        text_columns=tuple(name for name in train if is_text(train[name])),
        names_are_optional=True,
    )
    source = _read(settings.eval_data, options)
    return _in_form_of(train, source.test or source.train, label)


def _read(data: Any, options: ReadOptions) -> Source:
    if user_code.is_function(data):
        startup.load_driver()
        where = user_code.describe(data)
        return client_data.read(user_code.load(data)(), options, where)
    if data in named.NAMES:
        startup.load_driver()
        return named.read(data, options)
    path = Path(data).expanduser()
    if not path.exists():
        raise errors.Error(
            f"There is no file or folder {path}, and it is none of "
            f"{', '.join(named.NAMES)}, workers or module:function."
        )
    return files.read(path, options)


def _in_form_of(train: Columns, test: Records, label: str) -> Records:
    for name, values in train.items():
        if name not in test.columns:
            raise errors.Error(f"The held-out data has no column {name!r}.")
        if _form(test.columns[name]) != _form(values):
            raise errors.Error(
                f"{name!r} holds {_form(values)} in the training data, but "
                f"{_form(test.columns[name])} in the held-out data."
            )
    columns = {name: test.columns[name] for name in train}
    return _labelled(Records(columns, test.owners), label, "the held-out data")


def _form(values: np.ndarray) -> str:
    kind = "text" if is_text(values) else "numbers"
    if values.ndim == 1:
        return kind
    return (
        f"{'bytes' if values.dtype == np.uint8 else kind} of shape {values.shape[1:]}"
    )


def _labelled(data: Records, label: str, what: str) -> Records:
    labels = data.columns[label]
    if labels.ndim > 1:
        raise errors.Error(
            f"The label {label!r} has shape {labels.shape[1:]}. It must be one class "
            "or one number a record; turn one-hot rows into classes with argmax."
        )
    missing = labels == b"" if is_text(labels) else np.isnan(labels)
    if missing.all():
        raise errors.Error(f"No record in {what} has a value for {label!r}.")
    if not missing.any():
        return data
    _log.warning("Left out %d records of %s that have no label.", missing.sum(), what)
    return data.take(~missing)
