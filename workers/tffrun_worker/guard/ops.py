"""The ops that a guarded worker runs.

`effects` knows the ops that have state or make a dataset, and what each does. It takes
any other op to be pure, though some read files or end the process. So those others must
be named here, or be among the maths that the compiled engine knows.
"""

import functools
import re
from collections.abc import Iterable

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.ir import nodes
from tffrun.graphs.staging import obstacles
from tffrun_worker.guard.rules import Forbidden

_ALSO_PURE = r"""
    Placeholder(WithDefault)? | FakeParam | ToBool | DatasetCardinality
    | Switch | Merge | Enter | Exit | NextIteration | LoopCond
    | Optional(FromValue|GetValue|HasValue|None)
    | TensorList(Concat(V2)?|Gather|Resize|Scatter(V2|IntoExistingList)?|Split)
    | Where | Unique(WithCounts)?(V2)? | ListDiff | (Lower|Upper)Bound | Bucketize
    | (Dense|Ragged|Sparse)?Bincount | HistogramFixedWidth | NthElement | UnravelIndex
    | DynamicPartition | Roll | ReverseSequence | MirrorPadGrad | LinSpace
    | (Unsorted)?Segment(Max|Mean|Min|Prod|Sum)(V2)? | TensorScatter(Max|Min|Update)
    | TensorStridedSliceUpdate | Diag(Part)? | MatrixSetDiagV3 | ConjugateTranspose
    | A?(Sin|Cos|Tan)h? | A(sin|cos|tan)h? | Atan2 | Erfinv | Ndtri | Xlog1py | Mod
    | (Di|L|I|Poly)gamma | Igammac | Betainc | TruncateDiv | Inv | NextAfter
    | Cumprod | CumulativeLogsumexp | EuclideanNorm | (Left|Right)Shift
    | PopulationCount | Complex(Abs)? | Real | Imag | Conj | Angle | I?R?FFT([23]D)?
    | Cholesky | Qr | Svd | SelfAdjointEigV2 | (Log)?MatrixDeterminant
    | Matrix(Inverse|(Triangular)?Solve) | LRN(Grad)? | MaxPool(Grad)?(V2|WithArgmax)
    | Resize(Area|Bicubic|Bilinear|NearestNeighbor)(Grad)? | ExtractImagePatches
    | CropAndResize(GradImage)? | ImageProjectiveTransformV3 | RGBToHSV | HSVToRGB
    | Adjust(Contrastv2|Hue|Saturation) | CTCLoss(V2)?
    | Stateless(Multinomial|Shuffle|TruncatedNormal(V2)?)
    | StatelessRandom(
        Binomial | Gamma(V[23])? | GetKeyCounter(Alg)? | Normal(V2)? | Poisson
        | Uniform((Full)?Int)?(V2)?
    )
    | Ragged(Cross|Gather|Range|Tensor(ToSparse|ToTensor|(From|To)Variant))
    | Sparse(
        Add | Concat | Cross(Hashed|V2)? | FillEmptyRows(Grad)? | Reorder | Reshape
        | Segment(Mean|SqrtN|Sum)(Grad(V2)?|WithNumSegments)? | Slice
        | TensorDense(Add|MatMul) | ToDense
    )
    | AsString | Substr | ReduceJoin | UnsortedSegmentJoin | Fingerprint
    | (Static)?Regex(FullMatch|Replace) | Decode(CSV|Raw)
    | String(
        Format | Join | Length | Lower | NGrams | Split(V2)? | Strip | ToNumber | Upper
        | ToHashBucket(Fast|Strong)?
    )
    | Unicode(Decode(WithOffsets)?|Encode|Script|Transcode)
"""
_PURE = re.compile(
    "|".join([obstacles.ON_ANY_NUMBERS, obstacles.ON_FLOATS, _ALSO_PURE]), re.VERBOSE
)
_DEEDS = {
    Effect.FILES: "reads or writes files",
    Effect.PRINTS: "prints, as tf.print does",
    Effect.PYTHON: "calls Python",
    Effect.CLOCK: "uses the clock",
}
_UNLISTED = "is not on the list of those that a guarded worker runs"


def check(graph: GraphDef) -> None:
    """Takes a graph that `canonical.cleaned` gave."""
    _check_scope(graph.node)
    for function in graph.library.function:
        _check_scope(function.node_def)


def _check_scope(scope: Iterable[NodeDef]) -> None:
    by_name = {node.name: node for node in scope}
    for node in by_name.values():
        if objection := _objection(node, effects.of_op(node, by_name)):
            raise Forbidden(
                "op",
                f"This worker is guarded, and the op {node.op} {objection}. Take it "
                "out of the computation, the model or the preprocessing.",
            )


def _objection(node: NodeDef, effect: Effect) -> str:
    if effect & effects.OUTSIDE:
        return next((_DEEDS[each] for each in _DEEDS if each in effect), _UNLISTED)
    is_known = nodes.is_stateful(node.op) or nodes.makes_dataset(node)
    if not (is_known or _PURE.fullmatch(node.op)) or _finds_by_name(node.op):
        return _UNLISTED
    if node.op == "XlaCallModule":
        return "holds a program of XLA's, which this worker cannot look into"
    if "vocab_file" in node.attr and node.attr["vocab_file"].s:
        return _DEEDS[Effect.FILES]
    if node.op == "Empty" and not nodes.attribute(node, "init").b:
        return "gives memory as an earlier call left it"
    is_opaque = node.op == "Const" and node.attr["value"].tensor.dtype in (
        tf.resource,
        tf.variant,
    )
    return "holds a handle or a serialised object" if is_opaque else ""


@functools.cache
def _finds_by_name(op: str) -> bool:
    """TensorFlow 1's handles are text, with which a graph could name another's."""
    definition = nodes.op_def(op)
    return any(
        each.is_ref or (each.name.endswith("handle") and each.type == tf.string)
        for each in (*definition.input_arg, *definition.output_arg)
    )
