"""Reads the `Value` messages that TFF's own `RemoteExecutor` sends."""

from typing import Any

import tensorflow_federated as tff

from tffrun.engine import datasets
from tffrun.frontend import arguments
from tffrun.frontend.typed import Typed
from tffrun.planning import structs
from tffrun.tff_private import computation_pb2, type_serialization


def read(message: Any, num_clients: int) -> Typed:
    match message.WhichOneof("value"):
        case "struct":
            return Typed.struct(
                (element.name or None, read(element.value, num_clients))
                for element in message.struct.element
            )
        case "sequence":
            # TFF's reader would build the dataset before its graph could be checked.
            element = type_serialization.deserialize_type(message.sequence.element_type)
            dataset, _ = datasets.from_serialized(message.sequence.serialized_graph_def)
            return Typed(tff.SequenceType(element), (dataset,))
        case "federated":
            return _federated(message.federated, num_clients)
    value, type_spec = tff.framework.deserialize_value(message)
    return Typed(type_spec, tuple(arguments.to_leaves(value, type_spec)))


def _federated(message: Any, num_clients: int) -> Typed:
    type_message = computation_pb2.Type(federated=message.type)
    type_spec = type_serialization.deserialize_type(type_message)
    members = [read(value, num_clients).leaves for value in message.value]
    per_client = structs.is_per_client(type_spec)
    if len(members) != (expected := num_clients if per_client else 1):
        raise ValueError(f"Expected {expected} of {type_spec}, but got {len(members)}.")
    leaves = arguments.by_leaf(members, type_spec) if per_client else members[0]
    return Typed(type_spec, tuple(leaves))
