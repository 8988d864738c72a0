"""Reads a TFF `ClientData` into memory.

Its datasets may lean on the driver's files or Python functions, which a worker on
another host does not have.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.apps.data.records import ReadOptions, Records, Source, from_arrays

_RECORDS_A_READ = 4096


def read(data: Any, options: ReadOptions, where: str) -> Source:
    """Reads a `ClientData` of single records, or a pair to train and to test on."""
    import tensorflow_federated as tff

    splits = data if isinstance(data, tuple | list) and len(data) == 2 else [data]
    for split in splits:
        if not isinstance(split, tff.simulation.datasets.ClientData):
            raise errors.Error(
                f"{where} returned a {type(split).__name__}. Expected a "
                "tff.simulation.datasets.ClientData, or a pair of them."
            )
    return Source(*(_records(split, options, where) for split in splits))


def _records(data: Any, options: ReadOptions, where: str) -> Records:
    import tensorflow as tf

    for name, spec in _fields(data.element_type_structure, where):
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.is_fully_defined():
            raise errors.Error(
                f"{where}: {name!r} is {spec}. Expected single records of a fixed "
                "shape, not batches."
            )
    chunks: dict[str, list[np.ndarray]] = {}
    owners: list[str] = []
    for client in data.client_ids:
        dataset = data.create_tf_dataset_for_client(client)
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise errors.Error(f"{where}: client {client!r} repeats without end.")
        for batch in dataset.batch(_RECORDS_A_READ).as_numpy_iterator():
            for name, values in _fields(batch, where):
                chunks.setdefault(name, []).append(values)
            owners += [str(client)] * len(values)
    if not owners:
        raise errors.Error(f"{where} holds no records.")
    arrays = {name: np.concatenate(chunks.pop(name)) for name in list(chunks)}
    records = from_arrays(arrays, options, where)
    if records.owners is not None:
        return records
    return Records(records.columns, np.array(owners, object))


def _fields(element: Any, where: str) -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts under their own keys. A pair is `x` and `y`."""
    if hasattr(element, "_asdict"):
        element = element._asdict()
    if isinstance(element, tuple) and len(element) == 2:
        element = dict(zip("xy", element, strict=True))
    if not isinstance(element, Mapping):
        raise errors.Error(f"{where}: a record must be a dict or a pair (x, y).")
    for name, value in element.items():
        if isinstance(value, Mapping):
            yield from _fields(value, where)
        else:
            yield name, value
