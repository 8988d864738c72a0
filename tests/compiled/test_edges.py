"""On edge values, a compiled op gives TensorFlow's answer or says that it cannot.

Here a *row* is one client's arguments. An unsound row goes to TensorFlow, so any result
will do for it. A row on which TensorFlow raises must be unsound.
"""

import functools
import itertools
import re

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from tests.compiled.alone import obstacle, on_each_row, traced
from tffrun.engines.compiled.hlo import Array, is_float
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import resources
from tffrun.graphs.staging import obstacles

ops, nn = tf.raw_ops, tf.nn
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Of overflows.

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["int8", "int32", "int64", "uint8", "uint64"]

UNARY = """
    Neg Abs Sign Square Reciprocal Sqrt Rsqrt Tanh Sigmoid Exp Expm1 Log Log1p Sin Cos
    Tan Erf Erfc Floor Ceil Round Rint IsFinite IsInf IsNan Relu Relu6 LeakyRelu Elu
    Selu Softplus Softsign Invert
""".split()  # noqa: SIM905
BINARY = """
    Add AddV2 Sub Mul Div RealDiv FloorDiv FloorMod TruncateMod SquaredDifference
    Maximum Minimum Equal NotEqual Less LessEqual Greater GreaterEqual BitwiseAnd
    BitwiseOr BitwiseXor DivNoNan MulNoNan Pow Xlogy Xdivy ReciprocalGrad SqrtGrad
    RsqrtGrad TanhGrad SigmoidGrad ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad
    SoftplusGrad SoftsignGrad
""".split()  # noqa: SIM905
# IEEE 754 leaves these no freedom, so they must agree to the bit.
EXACT = re.compile("Add(V2)?|Sub|Mul|(Real|Floor)?Div|.*Mod|Square.*|Floor|Ceil|R.*nt")


def edges(dtype):
    if is_float(dtype):
        limits = ml_dtypes.finfo(dtype)
        ends = [4 * float(limits.tiny), float(limits.max), np.inf]
        some = np.array([0, 1, 0.5, 0.1, 2.5, 3, 6, 41, 82, 1e-3, 100, 1e4, *ends])
        return np.concatenate([some, -some, [np.nan]]).astype(dtype)
    limits = np.iinfo(dtype)
    below = [-1, -7, -41, limits.min, limits.min + 1] if limits.min else []
    return np.array([0, 1, 2, 7, 41, limits.max, limits.max - 1, *below], dtype)


def grid(*axes):
    return [each.ravel() for each in np.meshgrid(*axes, indexing="ij")]


def op(name):
    """Returns it as a function of tensors. A comparison gives a mask of their dtype."""
    names = [each.name for each in nodes.op_def(name).input_arg]

    def function(*inputs):
        inputs = list(map(tf.convert_to_tensor, inputs))
        if name in ("SqrtGrad", "SigmoidGrad"):  # These take their op's finite output.
            y = inputs[0]
            inputs[0] = tf.where(
                tf.math.is_finite(y) & (tf.abs(y) > 100), 100 * tf.sign(y), y
            )
        result = getattr(ops, name)(**dict(zip(names, inputs, strict=True)))
        return tf.cast(result, inputs[0].dtype)

    return function


@functools.cache
def takes(name, dtype):
    """Whether TensorFlow has the op for this dtype, and it may be compiled."""
    count = len(nodes.op_def(name).input_arg)
    try:
        op(name)(*[np.ones(1, dtype)] * count)
    except (TypeError, tf.errors.OpError):
        return False
    return not obstacle(traced(op(name), [Array(dtype, ())] * count))


def differences(found, wanted, slack):
    """Returns where they differ by more than `slack` roundings."""
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if not is_float(wanted.dtype):
        return found != wanted
    limits = ml_dtypes.finfo(wanted.dtype)
    tolerance = slack * float(limits.eps)
    # Both flush subnormal numbers to zero, but not after just the same ops.
    least = max(tolerance, float(limits.tiny))
    both = found.astype("f8"), wanted.astype("f8")
    return ~np.isclose(*both, tolerance, least, equal_nan=True)


def faults(label, name, arguments, found, wanted):
    wrong = differences(found, wanted, 0 if EXACT.fullmatch(name) else 8)
    if (name, found.dtype) == ("Erf", "float64"):
        wrong &= np.abs(arguments[0]) < 1e150  # TensorFlow's overflows to NaN.
    return [
        f"{label} of {[x[at] for x in arguments]}: {found[at]}, not {wanted[at]}"
        for at in np.flatnonzero(wrong)[:2]
    ]


def can_divide(x, y):
    """TensorFlow raises for a divisor of 0, and can crash on the other quotient."""
    return (y != 0) & ~((x == np.iinfo(x.dtype).min) & (y.astype("f8") == -1))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_each_elementwise_op_agrees_alone(dtype):
    values, cases = edges(dtype), {}
    for name in filter(lambda name: takes(name, dtype), UNARY + BINARY):
        arguments = [values] if name in UNARY else grid(values, values)
        if dtype in INTEGERS and re.search("Div|Mod", name):
            arguments = [x[can_divide(*arguments)] for x in arguments]
        cases[name] = arguments

    results = on_each_row([(op(name), each) for name, each in cases.items()])

    found = []
    for (name, arguments), ((result,), sound) in zip(
        cases.items(), results, strict=True
    ):
        assert sound.all()
        found += faults(name, name, arguments, result, op(name)(*arguments).numpy())
    assert len(cases) > 15
    assert not found, "\n".join(found)


def with_constant(name, constant, side):
    def function(x):
        full = tf.fill(tf.shape(x), constant)
        return op(name)(*[x, full][:: 1 if side == "right" else -1])

    return function


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_each_binary_op_agrees_with_a_constant_on_either_side(dtype):
    values, cases = edges(dtype), []
    constants = [0, 1, -1, 2, 0.5, 41, np.inf] if is_float(dtype) else [1, 2, -4, 41]
    for name in filter(lambda name: takes(name, dtype), BINARY):
        is_division = dtype in INTEGERS and re.search("Div|Mod", name)
        for side in ["right"] if is_division else ["left", "right"]:
            each = [with_constant(name, c, side) for c in np.array(constants, dtype)]
            cases.append((name, side, lambda x, each=each: [f(x) for f in each]))

    results = on_each_row([(function, [values]) for *_, function in cases])

    found = []
    for (name, side, function), (compiled, sound) in zip(cases, results, strict=True):
        assert sound.all()
        for c, ours, theirs in zip(constants, compiled, function(values), strict=True):
            label = f"{name} with {c} on the {side}"
            found += faults(label, name, [values], ours, theirs.numpy())
    assert not found, "\n".join(found)


def forms(names):
    """Returns each op as a function of what an earlier op gave, and of two others."""
    found = {}
    for name in names:
        if name in UNARY:
            found[f"{name}(_)"] = name, lambda x, y, c, f=op(name): f(x)  # noqa: B008
        else:
            for form in "(_, y)", "(y, _)", "(_, c)":
                found[name + form] = name, functools.partial(_binary, op(name), form)
    return found


def _binary(function, form, x, y, c):
    return function(*({"_": x, "y": y, "c": c}[n] for n in form[1:-1].split(", ")))


ARITHMETIC = [
    *("AddV2", "Sub", "Mul", "RealDiv", "Pow", "Less", "Square", "Sqrt", "Rsqrt"),
    *("Exp", "Log", "Abs", "Neg", "Reciprocal", "Floor"),
]


def every_pair_of_arithmetic():
    """These are the ops that XLA has identities for."""
    return list(itertools.product(forms(ARITHMETIC).items(), repeat=2))


def each_op_beside_arithmetic():
    random, few = np.random.default_rng(0), list(forms(ARITHMETIC).items())
    others = (n for n in UNARY + BINARY if n not in ARITHMETIC and takes(n, "float32"))
    return [
        pair
        for each in forms(others).items()
        for at in random.choice(len(few), 2)
        for pair in [(each, few[at]), (few[at], each)]
    ]


@pytest.mark.parametrize("pairs", [every_pair_of_arithmetic, each_op_beside_arithmetic])
def test_two_ops_in_a_row_give_what_they_give_one_after_the_other(pairs):
    """The outer op's oracle takes our inner result, which may round otherwise."""
    arguments, pairs = grid(edges("float32"), edges("float32")), pairs()
    first, second = np.float32(1e8), np.float32(41)

    def both(some, *inputs):  # Each pair has its own inputs, so that none are shared.
        return [
            outer(inner(x, y, first), y, second)
            for ((_, (_, inner)), (_, (_, outer))), x, y in zip(
                some, inputs[::2], inputs[1::2], strict=True
            )
        ]

    inners = {label: function for (label, (_, function)), _ in pairs}
    alone, _ = on_each_row(
        [(lambda x, y: [f(x, y, first) for f in inners.values()], arguments)]
    )[0]
    alone = dict(zip(inners, alone, strict=True))
    parts = [pairs[at : at + 50] for at in range(0, len(pairs), 50)]
    results = on_each_row(
        [(functools.partial(both, part), arguments * len(part)) for part in parts]
    )

    found, y = [], arguments[1]
    compiled = itertools.chain.from_iterable(each for each, _ in results)
    for ((inner, _), (outer, (name, function))), ours in zip(
        pairs, compiled, strict=True
    ):
        theirs = function(alone[inner], y, np.full_like(y, second)).numpy()
        found += faults(outer.replace("_", inner), name, arguments, ours, theirs)
    assert all(sound.all() for _, sound in results)
    assert not found, "\n".join(found)


def agree_row_by_row(functions, arguments, slack=64, on_cpu=True):
    """Compares functions that are not elementwise."""
    found = []
    results = on_each_row([(f, arguments) for f in functions.values()], on_cpu=on_cpu)
    for (name, function), (compiled, sound) in zip(
        functions.items(), results, strict=True
    ):
        assert sound.any(), f"No row of {name} is compiled."
        wrong = []
        for at in np.flatnonzero(sound):
            row = [x[at] for x in arguments]
            try:
                wanted = tf.nest.flatten(function(*map(tf.constant, row)))
            except tf.errors.InvalidArgumentError:
                wrong.append(f"{name} of {row} does not raise")
                continue
            wrong += [
                f"{name} of {row}: {ours[at]}, not {theirs}"
                for ours, theirs in zip(compiled, wanted, strict=True)
                if differences(
                    ours[at], np.asarray(tf.constant(theirs).numpy()), slack
                ).any()
            ]
        found += wrong[:2]
    assert not found, "\n".join(found)


def image(x):
    return tf.reshape(x, [1, 2, 2, 1])


def volume(x):
    return tf.reshape(x, [1, 1, 2, 2, 1])


def matrix(x):
    return tf.reshape(x, [2, 2])


def with_slope(function):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x)
        return result, tape.gradient(result, x)

    return both


def like(x, *values):
    return tf.constant(values, x.dtype)


def normalized(x, training):
    one = tf.ones([1])
    moments = (None, None) if training else (one, one)
    return tf.compat.v1.nn.fused_batch_norm(
        image(x), one, one, *moments, is_training=training
    )[0]


ACROSS_ANY_NUMBERS = {
    "Sum": tf.reduce_sum,
    "Prod": tf.reduce_prod,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Max of nothing": lambda x: tf.reduce_max(x[:0]),
    "Cumsum": lambda x: [tf.cumsum(x), tf.cumsum(x, exclusive=True, reverse=True)],
    "ArgMax": tf.argmax,
    "ArgMin": tf.argmin,
    "AddN": lambda x: tf.add_n(tf.unstack(x)),
    "ClipByValue": lambda x: ops.ClipByValue(
        t=x[1], clip_value_min=x[0], clip_value_max=x[3]
    ),
    "SelectV2": lambda x: tf.where([True, False, False, True], x, x[::-1]),
    "OneHot": lambda x: tf.one_hot([0, 2], 3, x[0], x[1]),
    "MatrixBandPart": lambda x: tf.linalg.band_part(matrix(x), 0, -1),
    "MatrixDiagV3": lambda x: tf.linalg.diag(x),
    "MatrixDiagPartV3": lambda x: tf.linalg.diag_part(matrix(x)),
    "GatherV2": lambda x: tf.gather(matrix(x), [1, 0], batch_dims=1),
    "UnsortedSegmentSum": lambda x: tf.math.unsorted_segment_sum(x, [0, 1, 1, 2], 4),
    "Pad": lambda x: [tf.pad(x, [[1, 1]]), tf.pad(x, [[1, 1]], "REFLECT")],
}
ACROSS_FLOATS = {
    "Mean": with_slope(tf.reduce_mean),
    "Mean of nothing": lambda x: tf.reduce_mean(x[:0]),
    "L2Loss": nn.l2_loss,
    "norm": with_slope(lambda x: 0 * tf.norm(x)),
    "variance": lambda x: tf.sqrt(tf.reduce_mean(x[:1] * x[:1]) - x[0] * x[0]),
    "Softmax": nn.softmax,
    "LogSoftmax": nn.log_softmax,
    "SparseSoftmaxCrossEntropyWithLogits": lambda x: (
        ops.SparseSoftmaxCrossEntropyWithLogits(features=x[None], labels=[2])
    ),
    "SoftmaxCrossEntropyWithLogits": lambda x: ops.SoftmaxCrossEntropyWithLogits(
        features=x[None], labels=like(x, 0, 0.5, 0.5, 0)[None]
    ),
    "TopKV2": lambda x: tf.math.top_k(x, 3),
    "MatMul": lambda x: matrix(x) @ matrix(like(x, 0, 1, 0, 0)),
    "MatMul by zeros": lambda x: matrix(x) @ tf.zeros_like(matrix(x)),
    "Einsum": lambda x: tf.einsum("i,j->ij", x, like(x, 0, 1)),
    "BiasAdd": with_slope(lambda x: nn.bias_add(matrix(x), x[:2])),
    "Conv2D": with_slope(
        lambda x: nn.conv2d(image(x), like(x, 0, 1)[None, :, None, None], 1, "SAME")
    ),
    "MaxPool": with_slope(lambda x: nn.max_pool2d(image(x), 2, 2, "VALID")),
    "MaxPool, overlapping": with_slope(lambda x: nn.max_pool2d(image(x), 2, 1, "SAME")),
    "AvgPool": with_slope(lambda x: nn.avg_pool2d(image(x), 2, 1, "SAME")),
}


def optimized(name, x):
    """Applies an optimizer's op to fresh slots, with `x` as the gradient."""
    wanted = nodes.op_def(f"ResourceApply{name}").input_arg
    slots = {
        a.name: fresh_variable(tf.zeros(4)) for a in wanted if a.type == tf.resource
    }
    given = {a.name: 0.5 for a in wanted} | slots | {"grad": x, "delta": x}
    getattr(ops, f"ResourceApply{name}")(**{a.name: given[a.name] for a in wanted})
    return [ops.ReadVariableOp(resource=s, dtype=tf.float32) for s in slots.values()]


def fresh_variable(value):
    handle = ops.VarHandleOp(
        dtype=value.dtype, shape=value.shape, shared_name=resources.ANONYMOUS
    )
    ops.AssignVariableOp(resource=handle, value=value)
    return handle


def filtered(convolve, shape):
    """Returns a function whose argument is both the image and the filter."""
    return with_slope(
        lambda x: convolve(
            tf.reshape(x, shape),
            tf.reshape(x, [*shape[1:], 1]),
            [1] * len(shape),
            "VALID",
        )
    )


OPTIMIZERS = ["GradientDescent", "Momentum", "KerasMomentum", "Adam", "AdaMax"]
OPTIMIZERS += ["Adagrad", "AdagradV2", "Adadelta", "RMSProp", "CenteredRMSProp"]
ACROSS_FLOAT32 = {
    **{name: functools.partial(optimized, name) for name in OPTIMIZERS},
    "Conv2DBackpropFilter": filtered(nn.conv2d, [1, 2, 2, 1]),
    "Conv3D": filtered(nn.conv3d, [1, 1, 2, 2, 1]),
    "DepthwiseConv2dNative": filtered(nn.depthwise_conv2d, [1, 2, 2, 1]),
    "AvgPool3D": with_slope(lambda x: nn.avg_pool3d(volume(x), 2, 1, "SAME")),
    "BatchMatMulV2": lambda x: matrix(x)[None] @ matrix(like(x, 0, 1, 0, 0))[None],
    "BatchMatMulV3": lambda x: ops.BatchMatMulV3(
        x=matrix(x), y=matrix(x), Tout=tf.float32
    ),
    "All and Any": lambda x: [
        tf.reduce_all(x > 0),
        tf.reduce_any(~(x < 0) & (x < 1) | (x > 5)),
    ],
    "CheckNumerics": lambda x: ops.CheckNumerics(tensor=x, message=""),
    "CheckNumericsV2": lambda x: ops.CheckNumericsV2(tensor=x, message=""),
    "Bitcast": lambda x: tf.bitcast(x, tf.int32),
    "InTopKV2": lambda x: tf.math.in_top_k([1], x[None], 2),
    # Without ties, on which TensorFlow's own kernels for its gradient disagree.
    "MaxPool3D": with_slope(
        lambda x: nn.max_pool3d(volume(x + [0.01, 0.02, 0.03, 0.04]), 2, 2, "SAME")  # noqa: RUF005
    ),
    "FusedBatchNormV3": with_slope(lambda x: normalized(x, training=True)),
    "FusedBatchNormV3, inference": lambda x: normalized(x, training=False),
}


@pytest.mark.parametrize(
    "dtype, on_cpu",
    [*((dtype, True) for dtype in [*FLOATS, "int32", "int64"]), ("float32", False)],
)
def test_ops_across_elements_agree_with_an_edge_value_in_any_place(dtype, on_cpu):
    functions = ACROSS_ANY_NUMBERS | (ACROSS_FLOATS if dtype in FLOATS else {})
    functions |= ACROSS_FLOAT32 if dtype == "float32" else {}
    values = edges(dtype)
    if dtype in FLOATS:  # Where a finite sum overflows depends on its order.
        values = values[~np.isfinite(values) | (np.abs(values) < 10)]
    usual = np.array([1, 2, 2, 3], dtype)
    places = [*np.eye(4, dtype=bool), [1, 0, 0, 1], [1, 1, 1, 1]]
    rows = np.array([np.where(at, x, usual) for x in values for at in places], dtype)

    agree_row_by_row(functions, [rows], slack=8, on_cpu=on_cpu)


TABLE = np.float32([[1, 2, 3], [4, 5, 6]])


def in_a_list(at):
    items = ops.TensorListFromTensor(tensor=TABLE, element_shape=[3])
    return items, tf.cast(at, tf.int32)


def scattered(name, at):
    handle = fresh_variable(tf.constant(TABLE))
    getattr(ops, name)(resource=handle, indices=[at], updates=TABLE[:1])
    return ops.ReadVariableOp(resource=handle, dtype=tf.float32)


def set_in_a_list(at):
    items, index = in_a_list(at)
    items = ops.TensorListSetItem(input_handle=items, index=index, item=TABLE[0])
    return ops.TensorListStack(
        input_handle=items, element_shape=[3], element_dtype=tf.float32
    )


INDEXED = {
    "ResourceGather": lambda at: ops.ResourceGather(
        resource=fresh_variable(tf.constant(TABLE)), indices=[at], dtype=tf.float32
    ),
    "ResourceScatterAdd": functools.partial(scattered, "ResourceScatterAdd"),
    "ResourceScatterSub": functools.partial(scattered, "ResourceScatterSub"),
    "TensorListSetItem": set_in_a_list,
    "Range": lambda at: tf.range(3, dtype=at.dtype) + at,
    "GatherV2": lambda at: tf.gather(TABLE, at),
    "GatherV2 along an axis": lambda at: tf.gather(TABLE, [at], axis=1),
    "GatherV2 in a batch": lambda at: tf.gather(TABLE, [at, 0], batch_dims=1),
    "GatherV2 of rows in a batch": lambda at: tf.gather(
        TABLE[..., None], [[at], [0]], batch_dims=1
    ),
    "GatherV2 of one": lambda at: tf.gather(TABLE[:1], at),
    "GatherNd": lambda at: tf.gather_nd(TABLE, [[0, at]]),
    "ScatterNd": lambda at: tf.scatter_nd([[at]], TABLE[:1], tf.cast([2, 3], at.dtype)),
    "TensorScatterAdd": lambda at: tf.tensor_scatter_nd_add(TABLE, [[1, at]], [1]),
    "TensorScatterSub": lambda at: tf.tensor_scatter_nd_sub(TABLE, [[at, 1]], [1]),
    "UnsortedSegmentSum": lambda at: tf.math.unsorted_segment_sum(TABLE, [at, 0], 2),
    "OneHot": lambda at: tf.one_hot([at], 3),
    "InTopKV2": lambda at: tf.math.in_top_k([at, 0], TABLE, tf.cast(2, at.dtype)),
    "SparseSoftmaxCrossEntropyWithLogits": lambda at: (
        ops.SparseSoftmaxCrossEntropyWithLogits(features=TABLE, labels=[at, 0])
    ),
    "Slice": lambda at: tf.slice(TABLE[0], [at], tf.cast([2], at.dtype)),
    "StridedSlice": lambda at: tf.constant(TABLE)[at],
    "StridedSlice of two axes": lambda at: tf.constant(TABLE)[at, at],
    "StridedSliceGrad": lambda at: with_slope(lambda x: x[at])(tf.constant(TABLE))[1],
    "MatrixBandPart": lambda n: tf.linalg.band_part(TABLE, n, n),
    "TensorListGetItem": lambda at: ops.TensorListGetItem(
        **dict(zip(["input_handle", "index"], in_a_list(at), strict=True)),
        element_shape=[3],
        element_dtype=tf.float32,
    ),
    "Case": lambda at: tf.switch_case(
        tf.cast(at, tf.int32), [lambda: TABLE + 0, lambda: -TABLE]
    ),
    "FloorDiv": lambda n: [7 // n, 7 % n],
}


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_index_out_of_range_is_never_wrapped_or_clamped(dtype):
    wide = [2**31, 2**32, 2**32 + 1, -(2**32) + 1] if dtype == "int64" else []
    rows = np.concatenate([np.arange(-4, 5), edges(dtype), wide]).astype(dtype)

    agree_row_by_row(INDEXED, [rows])


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS])
def test_casts_agree(source):
    casts = {
        target: functools.partial(tf.cast, dtype=target)
        for target in [*FLOATS, *INTEGERS, "bool"]
    }

    agree_row_by_row(casts, [edges(source)], slack=0)


def test_every_listed_op_that_computes_is_tried_on_edge_values():
    pattern = f"{obstacles.ON_ANY_NUMBERS}|{obstacles.ON_FLOATS}"
    listed = set(filter(re.compile(pattern, re.VERBOSE).fullmatch, dir(ops)))
    across = ACROSS_ANY_NUMBERS | ACROSS_FLOATS | ACROSS_FLOAT32
    graphs = [traced(f, [Array("float32", (4,))]) for f in across.values()]
    graphs += [traced(f, [Array("int32", ())]) for f in INDEXED.values()]
    tried = {*UNARY, *BINARY, *(n.op for g in graphs for n in nodes.everywhere(g))}
    # These only move or count elements, or hold other ops. test_ops.py tries them.
    others = re.compile(
        ".*(If|While|Case|Call|CallModule|VariableOp|Space.*|Shape.*|Like|Gradient)"
        "|(Broadcast|Concat|Split|Space|.*TensorList).*|Assert|DisableCopyOnRead|Fill"
        "|DenseToDenseSetOperation|DynamicStitch|ExpandDims|IdentityN|PadV2|Rank|Size"
        "|ReverseV2|Snapshot|Squeeze|Tile|Transpose|Cast|InvertPermutation"
        "|ImageProjectiveTransformV3"
    )

    assert {name for name in listed - tried if not others.fullmatch(name)} == set()
