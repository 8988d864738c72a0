"""Turns a caller's Python values into leaves, refusing what TFF's runtime refuses."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun.compiler import structs, tff_private
from tffrun.compiler.planner import Computation
from tffrun.driver.handles import DatasetHandle
from tffrun.execution import datasets
from tffrun.plan.values import Dataset, KeptTensor, ResidentDataset

_TENSORS = (bool, int, float, complex, str, bytes, np.generic, np.ndarray)

# A dataset object that is used again is not serialised again.
_captured: weakref.WeakKeyDictionary[tf.data.Dataset, tuple[tff.Type, Dataset]]
_captured = weakref.WeakKeyDictionary()


def to_leaves(value: Any, type_spec: tff.Type) -> list[Any]:
    """Returns the leaves of `value`, as `Interpreter` takes them."""
    match type_spec:
        case tff.TensorType():
            return [
                value if isinstance(value, KeptTensor) else _tensor(value, type_spec)
            ]
        case tff.SequenceType():
            return [_dataset(value, type_spec)]
        case tff.StructType():
            parts = tff.structure.from_container(value)
            if len(parts) != len(type_spec):
                raise TypeError(
                    f"Expected {len(type_spec)} values for the type {type_spec}, "
                    f"but got {len(parts)}."
                )
            pairs = zip(parts, type_spec, strict=True)
            return [leaf for pair in pairs for leaf in to_leaves(*pair)]
        case tff.FederatedType(all_equal=True):
            return to_leaves(value, type_spec.member)
        case tff.FederatedType():
            if not isinstance(value, list | tuple):
                raise TypeError(
                    f"Expected a list for the type {type_spec}, but got a "
                    f"{type(value).__name__}."
                )
            members = [to_leaves(member, type_spec.member) for member in value]
            return by_leaf(members, type_spec)
    if isinstance(value, tff.framework.ConcreteComputation):
        return [Computation.of(value)]
    if isinstance(value, tff_private.computation_pb2.Computation):
        return [Computation(value)]
    raise ValueError(f"Cannot pass a {type(value).__name__} as the type {type_spec}.")


def by_leaf(members: Sequence[Sequence[Any]], type_spec: tff.Type) -> list[list[Any]]:
    """Turns the leaves of each client into the clients of each leaf."""
    count = len(list(structs.leaf_types(type_spec)))
    return [[member[position] for member in members] for position in range(count)]


def _tensor(value: Any, type_spec: tff.TensorType) -> np.ndarray:
    dtype, array = type_spec.dtype.type, tff_private.array
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        items = tf.nest.flatten(list(value))
        fits = all(array.is_compatible_dtype(item, dtype) for item in items)
    elif isinstance(value, _TENSORS):
        fits = array.is_compatible_dtype(value, dtype)
    else:
        raise NotImplementedError(f"A {type(value).__name__} cannot be a {type_spec}.")
    if not fits:
        found = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"Expected the type {type_spec}, but got {found}.")

    tensor = _strings(value) if dtype is np.str_ else np.asarray(value, dtype)
    if not array.is_compatible_shape(tensor, type_spec.shape):
        raise TypeError(f"Expected the type {type_spec}, but got shape {tensor.shape}.")
    return tensor


def _strings(value: Any) -> np.ndarray:
    strings = np.array(value, object)
    for index, item in np.ndenumerate(strings):
        if not isinstance(item, str | bytes):
            raise TypeError(f"Expected strings, but got a {type(item).__name__}.")
        strings[index] = item.encode() if isinstance(item, str) else bytes(item)
    return strings


def _dataset(value: Any, type_spec: tff.SequenceType) -> Dataset | ResidentDataset:
    if isinstance(value, DatasetHandle):
        _check_elements(value.element_type, type_spec)
        return value.value
    if isinstance(value, list):
        value = tff_private.tensorflow_utils.make_data_set_from_elements(
            None, value, type_spec.element
        )
    if not isinstance(value, tf.data.Dataset):
        raise TypeError(
            f"Expected a tf.data.Dataset for the type {type_spec}, but got a "
            f"{type(value).__name__}."
        )
    if known := _captured.get(value):
        _check_elements(known[0], type_spec)
        return known[1]

    element = tff.types.tensorflow_to_type(value.element_spec)
    tff_private.check_element_containers(element)
    _check_elements(element, type_spec)
    dataset, immutable = datasets.capture(tf.data.experimental.to_variant(value))
    if immutable:
        _captured[value] = element, dataset
    return dataset


def _check_elements(element: tff.Type, type_spec: tff.SequenceType) -> None:
    if not type_spec.element.is_assignable_from(element):
        raise TypeError(
            f"Expected a dataset of {type_spec.element}, but got one of {element}."
        )
