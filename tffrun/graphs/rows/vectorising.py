"""Turns a function of one row into a function of all rows, where that is exact.

It knows the ops with which records are usually scaled and shaped. Those such as `Exp`
are left out, as their last bit can depend on an element's place in its tensor.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library

_ELEMENTWISE = {
    *("Identity", "Cast", "Neg", "Abs", "Square", "Floor", "LogicalNot", "IsNan"),
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "LogicalAnd", "LogicalOr", "SelectV2"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
}


class _Tensor(NamedTuple):
    """`shape` is that for one row. If `has_rows`, an axis of rows now comes first."""

    shape: tuple[int, ...]
    has_rows: bool


class _Unknown(Exception):
    pass


def over_rows(
    function: GraphDef, shapes: Sequence[tuple[int, ...]], columns: int
) -> GraphDef | None:
    """Returns None if it cannot. The first `columns` arguments get an axis of rows."""
    library = Library()
    builder = Builder.editing(function, library)
    known = {
        node.name: _Tensor(shapes[position], position < columns)
        for position, node in enumerate(nodes.arguments(function))
    }

    def visit(reference: str) -> _Tensor:
        if (name := nodes.split(reference)[0]) not in known:
            node = builder.by_name[name]
            if node.op not in _RULES:
                raise _Unknown
            operands = list(map(visit, nodes.data_inputs(node)))
            known[name] = _RULES[node.op](builder, node, operands)
        return known[name]

    try:
        for node in function.node:
            if node.op not in ("NoOp", "_Retval"):
                visit(node.name)
    except (_Unknown, ValueError):
        return None
    if not all(visit(node.input[0]).has_rows for node in nodes.results(function)):
        return None
    for node in builder.graph.node:
        node.attr.pop("_output_shapes", None)
    return library.close(builder.graph)


def _constant(_: Builder, node: NodeDef, __: Sequence[_Tensor]) -> _Tensor:
    dims = node.attr["value"].tensor.tensor_shape.dim
    return _Tensor(tuple(each.size for each in dims), False)


def _elementwise(
    builder: Builder, node: NodeDef, operands: Sequence[_Tensor]
) -> _Tensor:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    for at, each in enumerate(operands):
        # Shapes are matched from the right, which must leave the rows first.
        if each.has_rows and (missing := len(shape) - len(each.shape)):
            target = builder.constant([-1, *[1] * missing, *each.shape], tf.int64)
            inputs, dtype = [node.input[at], target], builder.dtype(node.input[at])
            node.input[at] = builder.op("Reshape", inputs, T=dtype, Tshape=tf.int64)
    return _Tensor(shape, any(each.has_rows for each in operands))


def _reshape(builder: Builder, node: NodeDef, operands: Sequence[_Tensor]) -> _Tensor:
    before, value = operands[0], _value(builder, node.input[1])
    blank = np.broadcast_to(False, before.shape)
    if node.op == "Reshape":
        if value.ndim != 1 or (value < -1).any():  # NumPy would take these.
            raise _Unknown
        shape = blank.reshape(value).shape
    else:
        shape = np.expand_dims(blank, value.item()).shape
    if not before.has_rows or 0 in shape:
        raise _Unknown
    nodes.change_op(node, "Reshape")
    node.input[1] = builder.constant([-1, *shape], tf.int64)
    node.attr["Tshape"].type = tf.int64.as_datatype_enum
    return _Tensor(shape, True)


def _one_hot(builder: Builder, node: NodeDef, operands: Sequence[_Tensor]) -> _Tensor:
    labels, *others = operands
    if nodes.attribute(node, "axis").i != -1 or any(each.has_rows for each in others):
        raise _Unknown
    depth = _value(builder, node.input[1]).item()
    return _Tensor((*labels.shape, depth), labels.has_rows)


def _value(builder: Builder, tensor: str) -> np.ndarray:
    node = builder.by_name[nodes.origin(tensor, builder.by_name)[0]]
    if node.op != "Const":
        raise _Unknown
    return tf.make_ndarray(node.attr["value"].tensor)


_RULES: dict[str, Callable[[Builder, NodeDef, Sequence[_Tensor]], _Tensor]] = {
    "Const": _constant,
    "Reshape": _reshape,
    "ExpandDims": _reshape,
    "OneHot": _one_hot,
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
}
