"""Marks what XLA would drop or do otherwise, for the compiled engine to do itself.

A marker is a custom call, which reaches the HLO as it is. There are three kinds:

- `check` takes booleans that must all be true, or TensorFlow might raise.
- `scramble` turns a stateless op's seed into a key and a counter.
- A distribution's name takes a key, a counter, and the bounds of integers or the binary
  digits of a uniform float. It feeds a bit generator, which gives the draw its shape,
  since a custom call needs its shape in advance.
"""

import ml_dtypes
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.replacing import replace_everywhere

_DISTRIBUTIONS = {
    "StatelessRandomUniform": "uniform",
    "StatelessRandomNormal": "normal",
    "StatelessRandomUniformInt": "integers",
    "StatelessRandomUniformFullInt": "bits",
}
_SEEDING = "StatelessRandomGetKeyCounter"
DRAWS = frozenset({_SEEDING, *_DISTRIBUTIONS, *(f"{op}V2" for op in _DISTRIBUTIONS)})

# The two differ in where a NaN falls in an order, and in what an infinite logit gives.
_NO_NAN = frozenset({"ArgMax", "ArgMin", "ResourceApplyAdaMax"})
_BELOW_INFINITY = frozenset({"Softmax", "LogSoftmax"})  # A mask may be -inf.
_FINITE = frozenset(
    {"InTopKV2", "SoftmaxCrossEntropyWithLogits", "CheckNumerics", "CheckNumericsV2"}
    | {"MaxPool", "MaxPool3D", "MaxPoolGrad", "MaxPool3DGrad"}
)
_LABELLED = frozenset({"SparseSoftmaxCrossEntropyWithLogits", "InTopKV2"})
_CHECKED = (
    _NO_NAN
    | _BELOW_INFINITY
    | _FINITE
    | _LABELLED
    | {"Assert", "ClipByValue", "MatrixBandPart"}
)
_PHILOX, _ANY_ALGORITHM = 1, 3


def with_markers(graph: GraphDef) -> GraphDef:
    graph = replace_everywhere(graph, lambda node: node.op in _CHECKED, _checked)
    return replace_everywhere(graph, lambda node: node.op in DRAWS, _drawn)


def _marker(
    builder: Builder, name: str, inputs: list[str], dtype: tf.DType, shape: list[int]
) -> str:
    return builder.op(
        "XlaCustomCall",
        inputs,
        target_name=name.encode(),
        backend_config=b"",
        T=[builder.dtype(each) for each in inputs if not each.startswith("^")],
        dtype=dtype,
        shape=shape,
    )


def _check(builder: Builder, conditions: list[str], node: NodeDef) -> str:
    inputs = [*conditions, *nodes.control_inputs(node)]
    return _marker(builder, "check", inputs, tf.bool, [])


def _checked(builder: Builder, node: NodeDef) -> Replacement:
    is_update = node.op.startswith("ResourceApply")  # Its last input is the gradient.
    first = nodes.data_inputs(node)[-1 if is_update else 0]
    dtype = builder.dtype(first)
    if node.op == "Assert":
        return Replacement([], _check(builder, [first], node))

    conditions = []
    if node.op in _NO_NAN:
        conditions.append(builder.op("Equal", [first, first], T=dtype))
    if node.op in _BELOW_INFINITY:
        infinity = builder.constant(float("inf"), dtype)
        conditions.append(builder.op("Less", [first, infinity], T=dtype))
    if node.op in _FINITE:
        conditions.append(builder.op("IsFinite", [first], T=dtype))
    if node.op == "ClipByValue":
        conditions.append(builder.op("LessEqual", node.input[1:3], T=dtype))
    if node.op == "MatrixBandPart":  # The band must not be wider than the matrix.
        kind = builder.dtype(node.input[1])
        shape = builder.op("Shape", [first], T=dtype, out_type=kind)
        bounds = (builder.constant([each], tf.int32) for each in (-2, 0, 1))
        sides = builder.op(
            "StridedSlice", [shape, *bounds], T=kind, Index=tf.int32, end_mask=1
        )
        band = builder.op("Pack", node.input[1:3], N=2, T=kind)
        conditions.append(builder.op("LessEqual", [band, sides], T=kind))
    if node.op in _LABELLED:
        labels, kind = node.input[1], builder.dtype(node.input[1])
        shape = builder.op("Shape", [first], T=dtype, out_type=kind)
        classes = builder.op("Unpack", [shape], num=2, T=kind) + ":1"
        zero = builder.constant(0, kind)
        conditions.append(builder.op("GreaterEqual", [labels, zero], T=kind))
        conditions.append(builder.op("Less", [labels, classes], T=kind))
    checked = builder.add(node, "checked/")
    if node.op.startswith("CheckNumerics"):
        nodes.change_op(checked, "Identity")
    checked.input.append(nodes.control(_check(builder, conditions, node)))
    ports = range(len(nodes.outputs(node)))
    return Replacement([f"{checked.name}:{port}" for port in ports], checked.name)


def _drawn(builder: Builder, node: NodeDef) -> Replacement:
    inputs, waits = nodes.data_inputs(node), nodes.control_inputs(node)
    if node.op == _SEEDING:
        state = _scrambled(builder, inputs[0], waits)
        return Replacement(state, nodes.split(state[0])[0])
    if node.op.endswith("V2"):
        shape, key, counter, algorithm, *bounds = inputs
        is_philox = [
            builder.op(
                "Equal", [algorithm, builder.constant(each, tf.int32)], T=tf.int32
            )
            for each in (_PHILOX, _ANY_ALGORITHM)
        ]
        checked = _check(builder, [builder.op("LogicalOr", is_philox)], node)
        waits.append(nodes.control(checked))
    else:
        shape, seed, *bounds = inputs
        key, counter = _scrambled(builder, seed, waits)

    name = _DISTRIBUTIONS[node.op.removesuffix("V2")]
    wanted = tf.as_dtype(node.attr["dtype"].type)
    dtype = tf.float32 if wanted.size == 2 else wanted
    if name == "uniform":
        digits = ml_dtypes.finfo(wanted.as_numpy_dtype).nmant
        bounds = [builder.constant(digits, tf.uint32)]
    source = _marker(builder, name, [key, counter, *bounds, *waits], tf.uint64, [3])
    unsigned = tf.uint32 if dtype.size == 4 else tf.uint64
    bits = builder.op(
        "XlaRngBitGenerator",
        [builder.constant(_PHILOX, tf.int32), source, shape],
        dtype=unsigned,
        Tshape=builder.dtype(shape),
    )
    drawn = builder.op("Bitcast", [f"{bits}:1"], T=unsigned, type=dtype)
    drawn = builder.op("Cast", [drawn], SrcT=dtype, DstT=wanted)
    return Replacement([drawn], drawn)


def _scrambled(builder: Builder, seed: str, waits: list[str]) -> list[str]:
    both = _marker(builder, "scramble", [seed, *waits], tf.uint64, [3])
    sizes, axis = builder.constant([1, 2], tf.int64), builder.constant(0, tf.int32)
    parts = builder.op("SplitV", [both, sizes, axis], num_split=2, T=tf.uint64)
    return [parts, f"{parts}:1"]
