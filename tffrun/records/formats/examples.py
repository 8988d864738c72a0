"""Turns serialised `tf.train.Example`s into arrays, without TensorFlow."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory

from tffrun import errors
from tffrun.records import sheets
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.sheets import Sheet

_DTYPES = {"bytes": object, "floats": np.float32, "integers": np.int64}
# An example holds no shapes. These are the images of EMNIST, CIFAR-100 and CelebA.
_KNOWN_SIDES = {
    ("pixels", "floats", 28 * 28): 28,
    ("image", "integers", 32 * 32 * 3): 32,
    ("image", "integers", 84 * 84 * 3): 84,
}


def sheet(serialised: Sequence[Any], options: ReadOptions, where: str) -> Sheet:
    try:
        parsed = (_example().FromString(each).all.entries for each in serialised)
        examples = [{e.name: e.feature for e in entries} for entries in parsed]
        names = sorted({name.decode() for example in examples for name in example})
    except (message.DecodeError, TypeError, UnicodeError):
        raise errors.Error(
            f"{where} has a record that is no tf.train.Example. {WAY_IN}"
        ) from None
    if examples and not names:
        raise errors.Error(f"{where} has records without features. {WAY_IN}")
    columns = {
        name: _array([e.get(title.encode()) for e in examples], title, options, where)
        if options.needs(name)
        else None
        for name, title in zip(options.named(names, where), names, strict=True)
    }
    return sheets.of_columns(columns, where)


def as_images(values: np.ndarray, side: int | None) -> np.ndarray:
    """Folds flat records into squares, grey or RGB, if they have that many values."""
    if side is None or values.ndim != 2 or values.dtype.kind not in "iuf":
        return values
    shapes = {side * side: (side, side), side * side * 3: (side, side, 3)}
    return values.reshape(len(values), *shapes.get(values.shape[1], values.shape[1:]))


def _array(
    features: list[Any], name: str, options: ReadOptions, where: str
) -> np.ndarray:
    lists: list[Any] = [feature.ListFields() if feature else [] for feature in features]
    forms = {(field.name, len(each.values)) for one in lists for field, each in one}
    if len(forms) != 1 or any(len(one) != 1 for one in lists):
        raise errors.Error(
            f"{where}: {name!r} is not of one type and length in all records. Leave "
            f"it out with --ignore_columns. {WAY_IN}"
        )
    ((kind, length),) = forms
    values = np.array([one[0][1].values[:] for one in lists], _DTYPES[kind])
    side = _KNOWN_SIDES.get((name, kind, length), options.image_size)
    values = as_images(values, side)
    if values.ndim > 2 and kind == "integers":
        if values.min() < 0 or values.max() > 255:
            raise errors.Error(
                f"{where}: {name!r} has the size of an image, but not pixels from 0 "
                f"to 255. {WAY_IN}"
            )
        return values.astype(np.uint8)
    return values


@functools.cache
def _example() -> Any:
    """A message class with the wire format of `tf.train.Example`."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages: dict[str, list[tuple[str, Any, Any]]] = {
        "Bytes": [("values", many, field.TYPE_BYTES)],
        "Floats": [("values", many, field.TYPE_FLOAT)],
        "Integers": [("values", many, field.TYPE_INT64)],
        "Feature": [(kind, one, kind.title()) for kind in _DTYPES],
        "Entry": [("name", one, field.TYPE_BYTES), ("feature", one, "Feature")],
        "Features": [("entries", many, "Entry")],
        "Example": [("all", one, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for title, fields in messages.items():
        described = file.message_type.add(name=title)
        for number, (name, label, kind) in enumerate(fields, 1):
            added = described.field.add(name=name, number=number, label=label)
            if isinstance(kind, str):
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = kind
    return message_factory.GetMessages([file])["Example"]
