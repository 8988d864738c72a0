"""Says which nodes the compiled engine can run.

XLA has kernels for more ops than are listed here. But some of those answer otherwise
than TensorFlow's, or say nothing where TensorFlow raises. So an op is listed only if
the two agree, given `substitutes`, `formulas`, `warps`, the checks of `markers`, and
those on indices in the translator.
"""

import functools
import re

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library
from tffrun.graphs.rewrites import inlining
from tffrun.graphs.staging import markers

ON_ANY_NUMBERS = r"""
    _Arg | _Retval | NoOp | Const | Identity(N)? | StopGradient | PreventGradient
    | Snapshot | EnsureShape | Assert | CheckNumerics(V2)?
    | (Stateless)?(If|While|Case) | (Stateful)?PartitionedCall | XlaCallModule
    | VarHandleOp | (Read|Assign(Add|Sub)?)VariableOp | VariableShape
    | DisableCopyOnRead | ResourceGather | ResourceScatter(Add|Sub)
    | Shape(N)? | Size | Rank | Reshape | ExpandDims | Squeeze | Transpose
    | InvertPermutation | BroadcastTo | BroadcastArgs | BroadcastGradientArgs
    | Fill | (Zeros|Ones)Like | Range | OneHot | Cast | Bitcast
    | Pack | Unpack | ConcatV2 | ConcatOffset | Split(V)? | Slice | StridedSlice(Grad)?
    | Tile | Pad(V2)? | MirrorPad | ReverseV2 | DynamicStitch
    | SpaceToBatchND | BatchToSpaceND | SpaceToDepth | DepthToSpace
    | MatrixBandPart | MatrixDiag(Part)?V3
    | Gather(V2|Nd) | ScatterNd | TensorScatter(Add|Sub) | UnsortedSegmentSum
    | Add(V2|N)? | Sub | Mul | Div | FloorDiv | (Floor|Truncate)Mod | Neg | Abs | Sign
    | Square | SquaredDifference | Maximum | Minimum | ClipByValue
    | (Not)?Equal | (Less|Greater)(Equal)? | Logical(And|Or|Not) | Select(V2)?
    | Bitwise(And|Or|Xor) | Invert
    | Sum | Prod | Max | Min | All | Any | Cumsum | Arg(Max|Min) | InTopKV2
    | TopKV2 | DenseToDenseSetOperation | ImageProjectiveTransformV3
    | EmptyTensorList
    | TensorList(
        Reserve | FromTensor | Stack | (Get|Set)Item | (Push|Pop)Back | Length
        | ElementShape
    )
"""
ON_FLOATS = r"""
    RealDiv | (Div|Mul)NoNan | Reciprocal(Grad)? | Pow | Mean | L2Loss
    | (Sqrt|Rsqrt|Tanh|Sigmoid)(Grad)? | Exp | Expm1 | Log | Log1p | Xlogy | Xdivy
    | Sin | Cos | Tan | Erf | Erfc | Floor | Ceil | Round | Rint | Is(Finite|Inf|Nan)
    | (Relu|Relu6|LeakyRelu|Elu|Selu|Softplus|Softsign)(Grad)? | (Log)?Softmax
    | (Sparse)?SoftmaxCrossEntropyWithLogits
    | MatMul | BatchMatMulV[23] | Einsum | BiasAdd(Grad)?
    | Conv2D(Backprop(Input|Filter))? | Conv3D(Backprop(Input|Filter)V2)?
    | DepthwiseConv2dNative(Backprop(Input|Filter))?
    | (Max|Avg)Pool(3D)?(Grad)? | FusedBatchNorm(Grad)?V3
    | ResourceApply(
        GradientDescent | (Keras)?Momentum | Adam | AdaMax | Adagrad(V2)? | Adadelta
        | (Centered)?RMSProp
    )
"""
_DTYPES = frozenset(
    dtype.as_datatype_enum
    for dtype in (
        *(tf.bool, tf.bfloat16, tf.float16, tf.float32, tf.float64),
        *(tf.int8, tf.int16, tf.int32, tf.int64),
        *(tf.uint8, tf.uint16, tf.uint32, tf.uint64),
        *(tf.resource, tf.variant),
    )
)


def of_node(node: NodeDef, library: Library, *, by_xla: bool = False) -> str:
    """Returns what keeps a node, with the functions that it names, from compiling.

    `by_xla` says that TensorFlow would compile it too, and draw XLA's numbers.
    """
    if node.op in markers.DRAWS:
        if by_xla:
            return "a draw in a function with jit_compile=True"
    elif _matches(ON_FLOATS, node.op):
        if not tf.as_dtype(
            node.attr["T" if "T" in node.attr else "Tout"].type
        ).is_floating:
            return f"the op {node.op} on integers"
    elif node.op == "OneHot" and tf.as_dtype(nodes.attribute(node, "TI").type).size < 4:
        return "the op OneHot on narrow indices"
    elif not _matches(ON_ANY_NUMBERS, node.op):
        return f"the op {node.op}"

    if node.op != "Assert" and not _is_message(node):
        for name in _type_attributes(node.op):
            value = nodes.attribute(node, name)
            for dtype in value.list.type if value.HasField("list") else [value.type]:
                if dtype not in _DTYPES:
                    return f"the op {node.op} on {tf.as_dtype(dtype).name}"
    for callee in nodes.functions_of(node):
        function = library[callee.name]
        inside = by_xla or inlining.must_compile(function)
        for each in function.node_def:
            if found := of_node(each, library, by_xla=inside):
                return found
    return ""


def _is_message(node: NodeDef) -> bool:
    """A constant text may be an assertion's. Any other reader of it is an obstacle."""
    return node.op == "Const" and node.attr["dtype"].type == tf.string


@functools.cache
def _matches(pattern: str, op: str) -> bool:
    return bool(re.fullmatch(pattern, op, re.VERBOSE))


@functools.cache
def _type_attributes(op: str) -> list[str]:
    return [each.name for each in nodes.op_def(op).attr if "type" in each.type]
