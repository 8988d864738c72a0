"""Makes a sheet of a DataFrame, or of arrays that a program has in memory."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tffrun import errors
from tffrun.records import sheets, split_names
from tffrun.records.formats import arrow
from tffrun.records.options import ReadOptions
from tffrun.records.sheets import Sheet


def is_data(value: object) -> bool:
    if isinstance(value, tuple | list):
        return len(value) == 2 and is_data(value[0])
    is_dict = isinstance(value, Mapping) and bool(value)
    return is_dict or isinstance(value, pd.DataFrame | np.ndarray)


def deliver(data: Any, options: ReadOptions, where: str) -> list[Sheet]:
    """Takes `x` or `(x, y)`, or a pair of those to train and to test on.

    `x` is a DataFrame, an array, or a dict of arrays.
    """
    if isinstance(data, Mapping):  # Such as {"train": frame, "test": frame}.
        named = {split_names.parse(str(name)): part for name, part in data.items()}
        if (split_names.TRAIN, "") in named:
            parts = {split: part for (split, rest), part in named.items() if not rest}
            used = split_names.used(parts, options, where)
            return [_sheet(parts[split], options, where) for split in used]
    is_pair = isinstance(data, tuple | list)
    if is_pair and not isinstance(data[0], np.ndarray) and _alike(*data):
        return [_sheet(split, options, where) for split in data]
    return [_sheet(data, options, where)]


def _alike(first: Any, second: Any) -> bool:
    if isinstance(first, tuple | list):
        return isinstance(second, tuple | list)
    return type(first) is type(second) and bool(set(first) & set(second))


def _sheet(data: Any, options: ReadOptions, where: str) -> Sheet:
    x, y = data if isinstance(data, tuple | list) else (data, None)
    if isinstance(x, pd.DataFrame):
        sheet = _of_frame(x, options, where)
    elif isinstance(x, Mapping):
        sheet = sheets.of_arrays(x, options, where)
    else:  # It stands for the training data's array, if there was just one.
        arrays = [name for name, column in options.schema.items() if column.shape]
        arrays = [name for name in arrays if name != options.label_column]
        name = arrays[0] if len(arrays) == 1 else "x"
        sheet = sheets.of_arrays({name: x}, options, where)
    if y is None:
        return sheet
    if isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame):
        _check_order(x.index, y.index, where)
    label = options.label_column or "y"
    if isinstance(y, pd.Series):
        y = y.to_frame(label).reset_index(drop=True)
    if isinstance(y, pd.DataFrame) and options.label_columns:
        labels = _of_frame(y, options, where)
    elif isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        labels = _of_frame(y.set_axis([label], axis=1), options, where)
    else:
        labels = sheets.of_arrays({label: y}, options, where)
    if both := sheet.columns.keys() & labels.columns.keys():
        raise errors.Error(f"{where}: both x and y have a column {min(both)!r}.")
    whole = sheets.of_columns(sheet.columns | labels.columns, where)
    return dataclasses.replace(whole, texts=sheet.texts | labels.texts)


def _check_order(ours: pd.Index, theirs: pd.Index, where: str) -> None:
    if not ours.equals(theirs) and len(ours) == len(theirs) and ours.isin(theirs).all():
        raise errors.Error(
            f"{where}: x and y have the same index in different orders. Give "
            "y.loc[x.index] to pair them by index, or y.to_numpy() to do so by place."
        )


def _of_frame(frame: pd.DataFrame, options: ReadOptions, where: str) -> Sheet:
    """A named index is a column too, as it is in the frame's Parquet file."""
    if frame.empty:
        raise errors.Error(f"{where} holds no records.")
    if named := [n for n in frame.index.names if n is not None and n not in frame]:
        frame = frame.reset_index(named)
    columns: dict[str, pa.ChunkedArray | None] = {}
    arrays, mixed = {}, set()
    for place, name in enumerate(options.named(frame.columns, where)):
        series, columns[name] = frame.iloc[:, place], None
        if not options.needs(name):
            continue
        if isinstance(getattr(series.dtype, "categories", None), pd.IntervalIndex):
            series = series.astype("string")
        try:
            table = pa.Table.from_pandas(series.to_frame("c"), preserve_index=False)
            columns[name] = table["c"]
        except pa.ArrowException:
            if isinstance(series.iloc[0], np.ndarray):
                arrays[name] = _stacked(series, f"{where}: {name!r}")
            else:  # Numbers among text are typed as they would be in a CSV file.
                columns[name] = pa.chunked_array([pa.array(series.astype("string"))])
                mixed.add(name)
    sheet = arrow.sheet(columns, where, options)
    sheet.columns.update(arrays)
    return dataclasses.replace(sheet, count=len(frame), texts=sheet.texts - mixed)


def _stacked(series: pd.Series, what: str) -> np.ndarray:
    try:
        return np.stack(series.tolist())
    except ValueError:
        raise errors.Error(f"{what} has arrays of several shapes. Pad them.") from None
