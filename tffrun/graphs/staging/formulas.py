"""Writes out what TensorFlow's CPU kernels compute, where XLA's formula differs.

The two agree on ordinary numbers, and part at the edges. For example, the gradient of
`sqrt` at 0 is NaN in XLA. In TensorFlow it is 0 if the incoming gradient is, and so a
masked row of zeros does not spoil a norm's gradient.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.replacing import replace_everywhere

_SELU_SCALE, _SELU_SCALE_ALPHA = 1.0507009873554805, 1.7580993408473768


@dataclasses.dataclass(frozen=True)
class _Maths:
    """Adds ops of one dtype to a graph. A number as an input becomes a constant."""

    builder: Builder
    dtype: int

    def __call__(self, op: str, *inputs: str | float) -> str:
        tensors = [
            x if isinstance(x, str) else self.builder.constant(x, self.dtype)
            for x in inputs
        ]
        return self.builder.op(op, tensors, T=self.dtype)

    def times_mask(self, x: str, mask: str) -> str:
        """A product lets a NaN through, where XLA would choose 0."""
        ones = self.builder.op("Cast", [mask], SrcT=tf.bool, DstT=self.dtype)
        return self("Mul", x, ones)

    def unless_zero(self, slope: str, result: str) -> str:
        return self("SelectV2", self("Equal", slope, 0), 0, result)


def _relu_grad(op: _Maths, slope: str, x: str) -> str:
    return op.times_mask(slope, op("Greater", x, 0))


def _relu6_grad(op: _Maths, slope: str, x: str) -> str:
    return op.times_mask(_relu_grad(op, slope, x), op("Less", x, 6))


def _elu_grad(op: _Maths, slope: str, y: str) -> str:
    below = op("Mul", slope, op("AddV2", y, 1))
    return op("SelectV2", op("Less", y, 0), below, slope)


def _selu_grad(op: _Maths, slope: str, y: str) -> str:
    below = op("AddV2", y, _SELU_SCALE_ALPHA)
    return op(
        "Mul", slope, op("SelectV2", op("GreaterEqual", y, 0), _SELU_SCALE, below)
    )


def _sigmoid_grad(op: _Maths, y: str, slope: str) -> str:
    return op("Mul", slope, op("Mul", y, op("Sub", 1, y)))


def _sqrt_grad(op: _Maths, y: str, slope: str) -> str:
    return op.unless_zero(slope, op("RealDiv", op("Mul", slope, 0.5), y))


def _rsqrt_grad(op: _Maths, y: str, slope: str) -> str:
    factor = op("Mul", op("Square", y), -0.5)
    return op.unless_zero(slope, op("Mul", factor, op("Mul", slope, y)))


def _reciprocal_grad(op: _Maths, y: str, slope: str) -> str:
    return op.unless_zero(slope, op("Mul", op("Neg", slope), op("Square", y)))


def _floor_div(op: _Maths, x: str, y: str) -> str:
    """XLA takes the floor of a bfloat16 quotient before it rounds the quotient."""
    return op("Floor", op("RealDiv", x, y))


def _tan(op: _Maths, x: str) -> str:
    return op("RealDiv", op("Sin", x), op("Cos", x))


_FORMULAS: dict[str, Callable[..., str]] = {
    "ReluGrad": _relu_grad,
    "Relu6Grad": _relu6_grad,
    "EluGrad": _elu_grad,
    "SeluGrad": _selu_grad,
    "SigmoidGrad": _sigmoid_grad,
    "SqrtGrad": _sqrt_grad,
    "RsqrtGrad": _rsqrt_grad,
    "ReciprocalGrad": _reciprocal_grad,
    "FloorDiv": _floor_div,
    "Tan": _tan,
}


def with_formulas(graph: GraphDef) -> GraphDef:
    return replace_everywhere(graph, _has_formula, _written_out)


def _has_formula(node: NodeDef) -> bool:
    return node.op in _FORMULAS and tf.as_dtype(node.attr["T"].type).is_floating


def _written_out(builder: Builder, node: NodeDef) -> Replacement:
    maths = _Maths(builder, node.attr["T"].type)
    result = _FORMULAS[node.op](maths, *nodes.data_inputs(node))
    builder.by_name[result].input.extend(nodes.control_inputs(node))
    return Replacement([result], result)
