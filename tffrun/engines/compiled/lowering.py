"""Has TensorFlow lower a stage's graph to HLO, and reads the result into plain data."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.engines.compiled.hlo import (
    Array,
    Computation,
    Instruction,
    Type,
    Unsupported,
)
from tffrun.execution import eager
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import identities, resources
from tffrun.graphs.staging import (
    formulas,
    list_bounds,
    markers,
    saved_values,
    substitutes,
    warps,
)
from tffrun.plan.blob import Blob

_DTYPES = {
    "PRED": ("bool", "preds"),
    "S8": ("int8", "s8s"),
    "S16": ("int16", "s16s"),
    "S32": ("int32", "s32s"),
    "S64": ("int64", "s64s"),
    "U8": ("uint8", "u8s"),
    "U16": ("uint16", "u16s"),
    "U32": ("uint32", "u32s"),
    "U64": ("uint64", "u64s"),
    "F16": ("float16", "f16s"),
    "BF16": ("bfloat16", "bf16s"),
    "F32": ("float32", "f32s"),
    "F64": ("float64", "f64s"),
}
# These fields are read on their own, follow from the types, or change no result.
_NOT_OPTIONS = frozenset(
    {"name", "id", "opcode", "shape", "operand_ids", "called_computation_ids"}
    | {"literal", "metadata", "frontend_attributes", "statistics_viz"}
    | {"dynamic_slice_sizes", "gather_slice_sizes", "original_value"}
    | {"result_accuracy", "indices_are_sorted", "unique_indices"}
    | {"custom_call_api_version", "rng_algorithm", "parameter_replication"}
)


def lower(graph: Blob, arguments: Sequence[Array]) -> Computation:
    """Returns the module for these arguments. Its root is a tuple of the results."""
    function, variables, count = _loaded(graph)
    specs = [tf.TensorSpec(each.dims, each.dtype) for each in arguments]
    try:
        serialized = function.hlo(specs, list(map(_blank_variable, variables)))
    except (ValueError, tf.errors.OpError) as error:
        # The first sentence. A long account of XLA follows it.
        cause = re.split(r"\.\s|\n", str(error))[0].strip("' .")
        cause = cause.removeprefix("Failed getting HLO text: '")
        raise Unsupported(f"TensorFlow cannot lower it to XLA: {cause}.") from None
    module = hlo_pb2.HloModuleProto.FromString(serialized)
    entry = _Reader(module).computation(module.entry_computation_id, count)
    for each in entry.instructions:
        is_parameter = each.opcode == "parameter"
        if is_parameter and each.options.get("parameter_number", 0) >= len(specs):
            raise Unsupported("It may read a variable that has no value yet.")
    if isinstance(kind := entry.instructions[entry.root].type, Array):  # A lone result.
        root = Instruction("tuple", [kind], (entry.root,))
        return Computation((*entry.instructions, root), len(entry.instructions))
    return entry


@functools.lru_cache(4)  # A step is lowered once for each size of batch.
def _loaded(blob: Blob) -> tuple[eager.Function, list[tf.TensorSpec], int]:
    """XLA makes no variables, so the function takes them after its arguments."""
    graph = identities.bypass_identities(GraphDef.FromString(bytes(blob.data)))
    if not list_bounds.only_gradients_read_lists(graph):
        raise Unsupported("It reads a list that grows, whose length XLA does not keep.")
    graph = saved_values.simplify_saved_values(list_bounds.bound_lists(graph))
    graph = formulas.with_formulas(substitutes.with_substitutes(graph))
    graph = markers.with_markers(warps.with_gathers(graph))
    variables, first = list[tf.TensorSpec](), len(nodes.arguments(graph))
    for node in graph.node:
        if node.op == "VarHandleOp":
            spec = tf.TensorSpec(node.attr["shape"].shape, node.attr["dtype"].type)
            if not spec.shape.is_fully_defined():
                raise Unsupported("It has a variable whose shape can change.")
            node.op = "_Arg"
            node.ClearField("attr")
            node.attr["T"].type = tf.resource.as_datatype_enum
            node.attr["index"].i = first + len(variables)
            variables.append(spec)
    return eager.Function(graph), variables, len(nodes.results(graph))


def _blank_variable(spec: tf.TensorSpec) -> tf.Tensor:
    with tf.device(nodes.HOST):
        name = resources.ANONYMOUS
        handle = tf.raw_ops.VarHandleOp(
            dtype=spec.dtype, shape=spec.shape, shared_name=name
        )
        value = tf.raw_ops.Empty(shape=spec.shape.as_list(), dtype=spec.dtype)
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


class _Reader:
    def __init__(self, module: hlo_pb2.HloModuleProto) -> None:
        self._protos = {each.id: each for each in module.computations}

    def computation(self, number: int, results: int | None = None) -> Computation:
        """Reads what the root, or its first `results`, and any checks need."""
        proto = self._protos[number]
        (root,) = (each for each in proto.instructions if each.id == proto.root_id)
        if results is not None and root.opcode == "tuple":
            del root.operand_ids[results:], root.shape.tuple_shapes[results:]
        needed, live = {proto.root_id}, []
        for each in reversed(proto.instructions):
            if each.id in needed or self._may_fail(each):
                needed.update(each.operand_ids)
                live.append(each)
        places = {each.id: at for at, each in enumerate(reversed(live))}
        instructions = (self._instruction(each, places) for each in reversed(live))
        return Computation(tuple(instructions), places[proto.root_id])

    def _may_fail(self, proto: Any) -> bool:
        return proto.opcode in ("custom-call", "gather", "scatter") or any(
            self._may_fail(each)
            for number in proto.called_computation_ids
            for each in self._protos[number].instructions
        )

    def _instruction(self, proto: Any, places: dict[int, int]) -> Instruction:
        found = Instruction(proto.opcode, [], origin=proto.metadata.op_type)
        kind = _type(proto.shape, found)
        options = {
            field.name: plain
            for field, value in proto.ListFields()
            if field.name not in _NOT_OPTIONS and (plain := _plain(value))
        }
        for each in options.get("slice_dimensions", ()):
            each.pop("limit", None)
        for each in options.get("padding_config", {}).get("dimensions", ()):
            each.pop("edge_padding_high", None)
        return dataclasses.replace(
            found,
            type=kind,
            operands=tuple(places[each] for each in proto.operand_ids),
            options=options,
            called=tuple(map(self.computation, proto.called_computation_ids)),
            literal=_literal(proto, kind, found)
            if proto.opcode == "constant"
            else None,
        )


def _type(shape: Any, owner: Instruction) -> Type:
    name = xla_data_pb2.PrimitiveType.Name(shape.element_type)
    if name == "TUPLE":
        return [_type(each, owner) for each in shape.tuple_shapes]
    if name not in _DTYPES:
        raise owner.refused(f"has the type {name}")
    if any(shape.is_dynamic_dimension):
        raise owner.refused("has a size that depends on the data")
    return Array(_DTYPES[name][0], tuple(shape.dimensions))


def _literal(proto: Any, kind: Type, owner: Instruction) -> np.ndarray:
    if not isinstance(kind, Array):
        raise owner.refused("is a tuple")
    _, field = _DTYPES[xla_data_pb2.PrimitiveType.Name(proto.shape.element_type)]
    content = getattr(proto.literal, field)
    read = np.frombuffer if isinstance(content, bytes) else np.array
    major_first = list(proto.literal.shape.layout.minor_to_major)[::-1]
    stored = read(content, kind.dtype).reshape([kind.dims[at] for at in major_first])
    return stored.transpose(np.argsort(major_first).tolist())


def _plain(value: Any) -> Any:
    """Turns a field into numbers, tuples and dictionaries. Defaults are left out."""
    if hasattr(value, "ListFields"):
        return {field.name: _plain(each) for field, each in value.ListFields()}
    if isinstance(value, str | bytes | int | float):
        return value
    return tuple(map(_plain, value))
