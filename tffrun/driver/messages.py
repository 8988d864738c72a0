"""Reads and writes the `Value` messages of TFF's own `RemoteExecutor`."""

from typing import Any

import tensorflow_federated as tff

from tffrun.compiler import structs
from tffrun.compiler.planner import Computation
from tffrun.compiler.tff_private import (
    computation_pb2,
    executor_pb2,
    type_serialization,
)
from tffrun.driver import arguments, results
from tffrun.driver.typed import Typed
from tffrun.execution import datasets
from tffrun.execution.caller import Caller


def read(message: Any, num_clients: int) -> Typed:
    match message.WhichOneof("value"):
        case None:
            raise NotImplementedError("The value is empty, or of an unknown kind.")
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


def write(value: Typed, num_clients: int, caller: Caller) -> Any:
    match value.type_spec, value.leaves:
        case tff.FunctionType(), [Computation(proto)]:
            return executor_pb2.Value(computation=proto)
    result = results.from_leaves(value.leaves, value.type_spec, num_clients, caller)
    return tff.framework.serialize_value(result, value.type_spec)[0]


def _federated(message: Any, num_clients: int) -> Typed:
    type_message = computation_pb2.Type(federated=message.type)
    type_spec = type_serialization.deserialize_type(type_message)
    members = [read(value, num_clients).leaves for value in message.value]
    per_client = structs.is_per_client(type_spec)
    if len(members) != (expected := num_clients if per_client else 1):
        raise ValueError(f"Expected {expected} of {type_spec}, but got {len(members)}.")
    leaves = arguments.by_leaf(members, type_spec) if per_client else members[0]
    return Typed(type_spec, tuple(leaves))
