"""Matches the labels of new records with the run's."""

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tffrun import errors
from tffrun.apps.data.cells import Cells
from tffrun.apps.data.records import Columns, is_text
from tffrun.apps.training import shaping
from tffrun.apps.training.encoding.encoding import Target


def columns(target: Target) -> list[str]:
    """Those of the data that the label is made of."""
    return target.label_columns or [target.label]


def are_text(target: Target) -> bool:
    is_named = target.task == "tags" or target.one_hot
    return not is_named and isinstance((target.classes or [0])[0], str)


def are_single(target: Target) -> bool:
    """Whether a record's label is one cell that names a class."""
    return target.task == "classification" and not (
        target.label_shape or target.one_hot
    )


def of(found: Columns, target: Target, where: str) -> np.ndarray:
    """The labels as training had them. A word among numbers becomes infinite."""
    parts = [found[name] for name in columns(target)]
    labels = parts[0]
    if len(parts) > 1:
        labels = np.stack([shaping.as_numbers(tf.constant(p)) for p in parts], 1)
    shape = (*target.label_shape, *[target.outputs] * target.one_hot)
    if is_text(labels) and are_single(target) and not are_text(target):
        labels = _numbers(labels, target.classes or []) if labels.ndim == 1 else labels
    if labels.shape[1:] != shape or is_text(labels) != are_text(target):
        raise errors.Error(
            f"{where}: the label {target.label!r} is not of the kind or the shape, "
            f"{shape}, that the run had. --ignore_columns leaves it out."
        )
    return labels


def _numbers(text: np.ndarray, classes: list) -> np.ndarray:
    words = pa.array([cell.decode(errors="replace") for cell in text], pa.string())
    cells = Cells.alone(pa.chunked_array([words]))
    is_known = np.isin(cells.with_point, classes)
    numbers = np.where(is_known, cells.with_point, cells.with_comma)
    return np.where(np.isnan(numbers) & ~cells.missing, np.inf, numbers)
