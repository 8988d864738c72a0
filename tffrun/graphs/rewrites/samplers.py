"""The stateless op that draws from the same distribution as each stateful one."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder

Rule = Callable[[Builder, NodeDef, str], None]
"""Edits a node in place, to draw from a key of two 64-bit integers."""

_PHILOX = 1


def _with_seed(op: str, position: int = 1, **attributes: str) -> Rule:
    def rule(builder: Builder, node: NodeDef, key: str) -> None:
        node.input.insert(position, key)
        nodes.change_op(node, op, **attributes)
        node.attr["Tseed"].type = tf.int64.as_datatype_enum

    return rule


def _for_each_parameter(op: str, **attributes: str) -> Rule:
    """For an op whose stateless form takes the shape of its whole result."""

    def rule(builder: Builder, node: NodeDef, key: str) -> None:
        samples, parameter = node.input[:2]
        dtype = builder.dtype(samples)
        shape = builder.op(
            "Shape", [parameter], T=builder.dtype(parameter), out_type=dtype
        )
        axis = builder.constant(0, tf.int32)
        node.input[0] = builder.op("ConcatV2", [samples, shape, axis], N=2, T=dtype)
        _with_seed(op, 1, **attributes)(builder, node, key)

    return rule


def _truncated_normal(builder: Builder, node: NodeDef, key: str) -> None:
    """Its parameters go with the first axis, and the stateless op's with the last."""
    shape, dtype = node.input[0], builder.dtype(node.input[0])
    ones = builder.op("OnesLike", [shape], T=dtype)
    first, any_size = builder.constant([[0]], tf.int32), builder.constant([-1], dtype)
    column = builder.op(
        "TensorScatterUpdate", [ones, first, any_size], T=dtype, Tindices=tf.int32
    )
    for at in range(1, 5):
        kind = builder.dtype(node.input[at])
        value = builder.op("Reshape", [node.input[at], column], T=kind, Tshape=dtype)
        node.input[at] = builder.op("BroadcastTo", [value, shape], T=kind, Tidx=dtype)
    _with_seed("StatelessParameterizedTruncatedNormal", S="T")(builder, node, key)


def _shuffle(builder: Builder, node: NodeDef, key: str) -> None:
    state = builder.op("StatelessRandomGetKeyCounter", [key], Tseed=tf.int64)
    node.input[1:1] = [state, f"{state}:1", builder.constant(_PHILOX, tf.int32)]
    nodes.change_op(node, "StatelessShuffle")


RULES: dict[str, Rule] = {
    "RandomUniform": _with_seed("StatelessRandomUniform"),
    "RandomUniformInt": _with_seed("StatelessRandomUniformInt", dtype="Tout"),
    "RandomStandardNormal": _with_seed("StatelessRandomNormal"),
    "TruncatedNormal": _with_seed("StatelessTruncatedNormal"),
    "ParameterizedTruncatedNormal": _truncated_normal,
    "NonDeterministicInts": _with_seed(
        "StatelessRandomUniformFullInt", T="shape_dtype"
    ),
    "Multinomial": _with_seed("StatelessMultinomial", 2),
    "RandomGamma": _for_each_parameter("StatelessRandomGammaV2", dtype="T", T="S"),
    "RandomPoissonV2": _for_each_parameter("StatelessRandomPoisson", Rtype="R", T="S"),
    "RandomShuffle": _shuffle,
    "SampleDistortedBoundingBoxV2": _with_seed(
        "StatelessSampleDistortedBoundingBox", 3
    ),
}
