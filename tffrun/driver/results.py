"""Turns leaves back into the Python values that TFF's runtime would give."""

from collections.abc import Iterable
from typing import Any

import tensorflow_federated as tff

from tffrun import errors
from tffrun.compiler import structs, tff_private
from tffrun.driver.handles import DatasetHandle
from tffrun.execution import datasets, donation
from tffrun.execution.caller import Caller
from tffrun.plan.values import KeptTensor, ResidentDataset


def from_leaves(
    leaves: Iterable[Any], type_spec: tff.Type, num_clients: int, caller: Caller
) -> Any:
    """Returns a value that shares no memory with `leaves`."""
    leaves = iter(leaves)
    match type_spec:
        case tff.TensorType():
            leaf = next(leaves)
            return leaf if isinstance(leaf, KeptTensor) else donation.copy(leaf)[()]
        case tff.SequenceType():
            dataset = next(leaves)
            if isinstance(dataset, ResidentDataset):
                return DatasetHandle(dataset, type_spec.element)
            graph = datasets.serialize(caller.dataset(dataset))
            return tff_private.dataset_from_graph(graph, type_spec.element)
        case tff.StructType():
            return tff.structure.Struct(
                (name, from_leaves(leaves, part, num_clients, caller))
                for name, part in tff.structure.iter_elements(type_spec)
            )
        case tff.FederatedType() if structs.is_per_client(type_spec):
            lists = [next(leaves) for _ in structs.leaf_types(type_spec)]
            members = ([each[i] for each in lists] for i in range(num_clients))
            return [from_leaves(m, type_spec.member, 0, caller) for m in members]
        case tff.FederatedType():
            return from_leaves(leaves, type_spec.member, num_clients, caller)
    raise errors.Error(f"A value of type {type_spec} cannot be returned to Python.")
