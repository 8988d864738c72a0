"""Opens what --data and --eval_data name: a file, a folder, a function or an object."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tffrun import errors
from tffrun.apps import client_data, well_known
from tffrun.launch import startup
from tffrun.modeling import user_code
from tffrun.records import files, folders, stores
from tffrun.records.formats import excel, objects
from tffrun.records.options import ReadOptions, Schema
from tffrun.records.records import plain
from tffrun.records.sheets import Delivery
from tffrun.records.stores import Data, Rows, Store


def deliver(data: Any, options: ReadOptions) -> Sequence[Delivery]:
    """Returns the training records, and any test records, as their format has them."""
    where = user_code.describe(data)
    is_given = isinstance(data, user_code.Given)
    if is_given and objects.is_data(data.value):  # It needs no TensorFlow.
        return objects.deliver(data.value, options, where)
    if is_given or user_code.is_function(data):
        startup.load_driver()
        found = data.value if is_given else user_code.load(data)()
        reader = objects if objects.is_data(found) else client_data
        return reader.deliver(found, options, where)
    if data in well_known.NAMES:
        startup.load_driver()
        return well_known.deliver(data, options)
    path = Path(data).expanduser()
    if not excel.file_of(path).exists():
        raise errors.Error(
            f"There is no file or folder {path}, and it is none of "
            f"{', '.join(well_known.NAMES)}, workers or module:function."
        )
    return folders.deliver(path, options)


def open_data(data: Any, options: ReadOptions) -> Data:
    with files.explained(user_code.describe(data)):
        return stores.opened(deliver(data, options), options)


def open_held_out(data: Any, options: ReadOptions, schema: Schema) -> Store:
    """Opens --eval_data, or its test split if it has one, by the training schema."""
    options = dataclasses.replace(stores.like(options, schema), keeps_clients=True)
    found = open_data(data, options)
    return found.test or found.train


def with_classes_of(train: Store, options: ReadOptions) -> ReadOptions:
    """Lets the training labels tell which of another folder's levels are classes."""
    with contextlib.suppress(ValueError):  # There may be no label, or several.
        (label,) = options.labels_among(train.schema)
        if isinstance(train, Rows) and train.schema[label].kind == "text":
            labels = pd.unique(train.read(None, [label])[label].ravel())
            return dataclasses.replace(options, classes=set(map(plain, labels)))
    return options
