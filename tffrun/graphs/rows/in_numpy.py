"""Runs a small graph in NumPy, where a call of TensorFlow would cost more than it does.

It knows the ops with which records are usually scaled and shaped, and seeds are made.
Ops such as `Exp` are left out, since NumPy may round them differently.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.plan import philox

Function = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""It raises `ValueError` for shapes that do not fit, and `FloatingPointError` for a
number so small that TensorFlow would take it for zero."""

_Op = Callable[..., Any]

_ELEMENTWISE: dict[str, _Op] = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Square": np.square,
    "Floor": np.floor,
    "IsNan": np.isnan,
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalNot": np.logical_not,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "SelectV2": np.where,
}
_FLOATS = {tf.float32, tf.float64}
_NUMBERS = _FLOATS | {tf.bool, tf.uint8, tf.int8, tf.int16, tf.int32, tf.int64}
_IDLE = {"_Arg", "_Retval", "NoOp", "Identity", "DummySeedGenerator"}


class _Unknown(Exception):
    pass


class _Plan:
    """The steps that compute a graph's tensors, in order.

    A tensor's *place* is its position among the arguments and then the steps' results.
    """

    def __init__(self, graph: GraphDef, columns: int) -> None:
        arguments = nodes.arguments(graph)
        self.has_rows = [at < columns for at in range(len(arguments))]
        self.steps: list[tuple[_Op, list[int]]] = []
        self._by_name = {node.name: node for node in graph.node}
        self._places = {(node.name, 0): at for at, node in enumerate(arguments)}

    def place(self, tensor: str) -> int:
        """Adds the steps that `tensor` still needs."""
        if (key := nodes.origin(tensor, self._by_name)) not in self._places:
            node = self._by_name[key[0]]
            inputs = list(map(self.place, nodes.data_inputs(node)))
            rows = [self.has_rows[at] for at in inputs]
            self.steps.append((_rule(node, key[1], rows), inputs))
            self._places[key] = len(self.has_rows)
            self.has_rows.append(any(rows))
        return self._places[key]


def translate(graph: GraphDef, columns: int = 0) -> Function | None:
    """Returns None if it cannot. It makes no dataset, so the results must need none.

    The first `columns` arguments get an axis of rows in front, and so do all results.
    """
    plan = _Plan(graph, columns)
    place, has_rows, steps = plan.place, plan.has_rows, plan.steps
    try:
        for node in graph.node:  # Also those that are only waited for, such as checks.
            if node.op not in _IDLE and not nodes.makes_dataset(node):
                place(node.name)
        results = [place(node.input[0]) for node in nodes.results(graph)]
    except _Unknown:
        return None
    if columns and not all(has_rows[at] for at in results):
        return None

    def function(given: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = list(given)
        with np.errstate(all="ignore", under="raise"):
            for value in given if columns and steps else ():
                if value.dtype.kind == "f":
                    np.multiply(
                        value, value.dtype.type(0.3)
                    )  # Only to see it underflow.
            for op, inputs in steps:
                values.append(np.asarray(op(*[values[at] for at in inputs])))
        return [values[at] for at in results]

    return function


def _rule(node: NodeDef, port: int, rows: Sequence[bool]) -> _Op:
    """`rows` says which of the node's inputs have an axis of rows."""
    named = (node.attr[name].type for name in node.attr)
    dtypes = {tf.as_dtype(dtype) for dtype in named if dtype}
    if not dtypes <= _NUMBERS:
        raise _Unknown
    if node.op in _ELEMENTWISE:
        return _row_by_row(_ELEMENTWISE[node.op], rows)
    if node.op == "RealDiv" and dtypes <= _FLOATS:
        return _row_by_row(np.divide, rows)
    if node.op == "Cast" and not nodes.attribute(node, "Truncate").b:
        before, after = (tf.as_dtype(node.attr[name].type) for name in ("SrcT", "DstT"))
        if not (before.is_floating and after.is_integer):  # It may be out of range.
            return lambda x: x.astype(after.as_numpy_dtype, copy=False)
    if any(rows[1:]):
        raise _Unknown
    if node.op in ("Reshape", "ExpandDims"):
        return functools.partial(_reshape, node.op, int(rows[0]))
    if node.op == "OneHot" and nodes.attribute(node, "axis").i == -1:
        return _one_hot
    if any(rows):
        raise _Unknown
    return _rule_without_rows(node, port, dtypes)


def _rule_without_rows(node: NodeDef, port: int, dtypes: set[tf.DType]) -> _Op:
    if node.op == "Const":
        value = tf.make_ndarray(node.attr["value"].tensor)
        return lambda: value
    if node.op == "Pack" and not nodes.attribute(node, "axis").i:
        return lambda *parts: np.array(parts)
    if node.op == "Unpack" and not nodes.attribute(node, "axis").i:
        count = node.attr["num"].i
        return lambda whole: whole.reshape(count, *whole.shape[1:])[port]
    if (
        node.op == "StatelessRandomUniformFullInt"
        and node.attr["dtype"].type == tf.int64
    ):
        return lambda shape, seed: philox.stateless_pair(seed).reshape(shape)
    raise _Unknown


def _row_by_row(op: _Op, rows: Sequence[bool]) -> _Op:
    """Shapes are matched from the right, which must leave the rows in front."""

    def aligned(*operands: np.ndarray) -> np.ndarray:
        pairs = list(zip(operands, rows, strict=True))
        rank = max(x.ndim + (not has_rows) for x, has_rows in pairs)
        return op(*(x[:, *[None] * (rank - x.ndim)] if r else x for x, r in pairs))

    return aligned if any(rows) else op


def _reshape(op: str, skipped: int, x: np.ndarray, value: np.ndarray) -> np.ndarray:
    row: np.ndarray = np.empty(x.shape[skipped:], [])  # A shape that takes no memory.
    if op == "ExpandDims":
        row = np.expand_dims(row, value.item())
    elif value.ndim == 1 and value.min(initial=0) >= -1:  # NumPy would take more.
        row = row.reshape(value)
    else:
        raise ValueError("That is no shape.")
    return x.reshape((*x.shape[:skipped], *row.shape))


def _one_hot(labels: Any, depth: Any, on: Any, off: Any) -> np.ndarray:
    if depth.ndim or on.ndim or off.ndim or depth < 0:
        raise ValueError("That is no depth.")
    return np.where(labels[..., None] == np.arange(depth), on, off)
