"""Which columns a prediction takes in the file, for each kind of label."""

import collections
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tffrun import errors
from tffrun.modeling.encoding import Encoding, Target
from tffrun.records.records import column_name

_TOO_MANY = 1000  # Classes or numbers, to have a column each.
_TOP = 5
_NEGATIVE = re.compile(r"-[.,]?\d[\d.,]*([eE][-+]?\d+)?")


def predicted(encoding: Encoding) -> Target:
    """Returns a target for what the model gives, with a name for each number."""
    target = encoding.target
    shapes: dict[str, Any] = target.heads
    if target.label_columns[1:] and not (shapes or target.classes):
        schema = encoding.schema  # That of an older run lacks a label's single columns.
        shapes = {
            n: schema[n].shape if n in schema else () for n in target.label_columns
        }
    if not shapes:
        return target
    if len(shapes) == 1:
        (shape,) = shapes.values()
        return Target("", "regression", label_shape=[] if shape == [1] else shape)
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    names = [
        f"{name}_{place}" if size > 1 else name
        for name, size in sizes.items()
        for place in range(size)
    ]
    return Target("", "regression", label_shape=[len(names)], label_columns=names)


def header(target: Target, kept: Sequence[str]) -> list[str]:
    steps = target.label_shape if target.task == "classification" else []
    own = list(columns(target, np.zeros([0, *steps, target.outputs], np.float32)))
    taken = set(map(column_name, own))
    for name in kept:
        if column_name(name) in taken:
            raise errors.Error(
                f"The file would have two columns named {name!r}. Take it out of "
                "--keep_columns, or rename it in the data."
            )
        taken.add(column_name(name))
    return [*own, *kept]


def columns(target: Target, values: np.ndarray) -> dict[str, Sequence[Any]]:
    """Takes what `Scorer.predict` gives. Where that is NaN, the cell is empty."""
    if not target.classes:
        return _of_numbers(target, values)
    classes = np.array(target.classes, object)
    if target.task == "tags":
        found = {"prediction": [_json(classes[row > 0.5]) for row in values]}
    else:
        gaps = np.isnan(values).any(-1)
        likeliest = np.where(gaps, np.array(None), classes[values.argmax(-1)])
        if values.ndim > 2:
            return {
                "prediction": list(map(_json, likeliest)),
                "probability": list(map(_json, _rounded(values.max(-1)))),
            }
        found = {"prediction": likeliest.tolist()}
    if len(classes) < _TOO_MANY and target.task != "next_token":
        names = [f"probability_{label}" for label in classes]
        return found | dict(zip(names, map(_digits, values.T), strict=True))
    return found | _top(classes, values)


def as_written(cells: np.ndarray) -> list[Any]:
    """`write_table` guards a `str` that starts with a minus, and no other object."""
    return [
        collections.UserString(cell) if _NEGATIVE.fullmatch(cell) else cell
        for cell in cells
    ]


def _of_numbers(target: Target, values: np.ndarray) -> dict[str, Sequence[Any]]:
    values = np.where(np.isfinite(values), values, np.array(None))
    if target.outputs >= _TOO_MANY and not target.label_columns:
        return {"prediction": list(map(_json, values))}
    flat = values.reshape(len(values), target.outputs).T.tolist()
    if not target.label_shape:
        return {"prediction": flat[0]}
    places = ("_".join(map(str, at)) for at in np.ndindex(*target.label_shape))
    names = target.label_columns if len(target.label_columns) > 1 else places
    return {f"prediction_{n}": column for n, column in zip(names, flat, strict=True)}


def _top(classes: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    found, left = {}, values.copy()
    rows = np.arange(len(values))
    for rank in range(1, min(_TOP, len(classes)) + 1):
        places = left.argmax(1)
        chances = values[rows, places]
        labels = np.where(np.isnan(chances), np.array(None), classes[places])
        found[f"top_{rank}"] = labels.tolist()
        found[f"top_{rank}_probability"] = _digits(chances)
        left[rows, places] = -1
    return found


def _digits(probabilities: np.ndarray) -> list[Any]:
    """As few as give the same single-precision number."""
    text = pa.array(probabilities, from_pandas=True).cast(pa.string())
    return text.to_numpy(zero_copy_only=False).tolist()


def _rounded(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), np.array(None), values.astype(float).round(6))


def _json(values: np.ndarray) -> str:
    return json.dumps(values.tolist(), ensure_ascii=False)
