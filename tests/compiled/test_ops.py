"""Each op that may be compiled gives TensorFlow's answer, on padded batches."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tests.compiled.both import (
    VECTORISED,
    agree,
    assigned,
    clients,
    compiled_steps,
    digest,
    new_worker,
    summing,
)
from tffrun.engines.compiled import sizing
from tffrun.graphs.ir import nodes
from tffrun.graphs.staging import obstacles

ops, nn, math = tf.raw_ops, tf.nn, tf.math


def weights(*shape):
    return tf.constant(np.sin(np.arange(np.prod(shape), dtype="f4")).reshape(shape))


def with_slopes(functions, *inputs):
    """Returns what each function gives, and the slopes of it all."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        results = [function(*inputs) for function in functions]
        total = tf.add_n([digest(each) for each in results])
    return [*results, *map(tf.convert_to_tensor, tape.gradient(total, inputs))]


def elementwise(x, _):
    signed = [
        *(tf.abs, tf.sign, tf.negative, tf.square, tf.exp, math.expm1, tf.sin, tf.cos),
        *(tf.tanh, tf.sigmoid, math.erf, math.erfc, tf.floor, math.ceil, tf.round),
        *(math.rint, nn.relu, nn.relu6, nn.leaky_relu, nn.elu, nn.selu, nn.softplus),
        *(nn.softsign, nn.softmax, nn.log_softmax, nn.l2_loss),
    ]
    positive = [tf.sqrt, math.rsqrt, math.log, math.log1p, math.reciprocal]
    return [
        with_slopes(signed, 4 * x),
        with_slopes(positive, tf.abs(x) + 0.1),
        [each(1 / tf.round(x)) for each in (math.is_finite, math.is_inf, math.is_nan)],
        tf.round(tf.floor(4 * x) / 2),
        ops.SoftplusGrad(gradients=x, features=2 * x),
    ]


def pairwise(x, y):
    z, n = tf.round(x), tf.cast(9 * x, tf.int32)
    floats = [tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum]
    floats += [math.squared_difference, math.divide_no_nan, math.multiply_no_nan]
    floats += [lambda x, z: ops.Add(x=x, y=z), lambda x, z: tf.add_n([x, z, x])]
    floats += [lambda x, z: tf.pow(tf.abs(x) + 1, z), lambda x, z: z / x]
    floats += [lambda x, z: math.xlogy(z, x * x), lambda x, z: math.xdivy(z, x)]
    tests = [tf.equal, tf.not_equal, tf.less, tf.less_equal, tf.greater]
    integers = [tf.bitwise.bitwise_and, tf.bitwise.bitwise_or, tf.bitwise.bitwise_xor]
    integers += [math.floordiv, math.floormod, tf.truncatemod]
    return [
        with_slopes(floats, x, z),
        [each(z, 0.0) for each in (*tests, tf.greater_equal)],
        [each(n, by) for each in integers for by in (3, -4)],
        [ops.Div(x=n, y=3), tf.bitwise.invert(n), x // 0.37, x % -0.37],
        [(x > 0) & (z < 1) | ~(z > -1), tf.bitcast(z, tf.int32) // 2**23],
        [ops.Select(condition=y > 0, x=x, y=z), tf.where(x > 0, x, 2.0)],
        ops.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.2),
    ]


def reductions(x, y):
    across = [tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min]
    labels = tf.one_hot(y, 4)
    return [
        with_slopes(
            [lambda x, f=f, a=a: f(x - 3, a) for f in across for a in (0, 1)], x
        ),
        [tf.reduce_prod(x + 1, 0), tf.reduce_all(x > -2, 0), tf.reduce_any(x > 1, 0)],
        [tf.argmax(tf.round(x), 1), tf.argmin(tf.round(x), 1), tf.cumsum(x, 1, True)],
        [
            ops.InTopKV2(predictions=x, targets=y, k=np.int64(2)),
        ],
        ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=y),
        ops.SoftmaxCrossEntropyWithLogits(features=x, labels=labels),
        with_slopes(
            [
                lambda x, w: nn.bias_add(x @ w, w[0]),
                lambda x, w: tf.einsum("ni,nj,ik->jk", x, x, w),
                lambda x, w: x[:, :, None] @ x[:, None, :],
                lambda x, w: tf.matmul(x, x, transpose_b=True),
            ],
            x,
            weights(4, 3),
        ),
        math.top_k(tf.round(x), 3),
        tf.__internal__.ops.broadcast_weights(x[:, :1], x),
        ops.BatchMatMulV3(x=x[:, None], y=x[..., None], Tout=tf.float32),
    ]


def moves(x, y):
    square = tf.reshape(x, [-1, 2, 2])
    image, paddings = square[..., None], [[0, 0], [1, 2]]
    blocks = ops.SpaceToDepth(input=image, block_size=2)
    size = tf.shape(x)
    return [
        with_slopes(
            [
                lambda x: tf.concat([x, 2 * x[:, 1::2]], 1),
                lambda x: tf.stack(tf.unstack(x, axis=1)[::-1], 1),
                lambda x: tf.split(x, 2, 1)[1] * tf.split(x, [1, 2, 1], 1)[1],
                lambda x: tf.transpose(tf.tile(tf.reverse(x, [1]), [1, 2])),
                lambda x: tf.pad(x, paddings) + tf.pad(x, paddings, constant_values=2),
                lambda x: tf.squeeze(
                    tf.expand_dims(tf.slice(x, [0, 1], [-1, 2]), 1), 1
                ),
                lambda x: tf.broadcast_to(x[:, None], [size[0], 2, 4]),
                lambda x: tf.gather(weights(3, 4) * x[0], y),
            ],
            x,
        ),
        [
            blocks,
            ops.DepthToSpace(input=blocks, block_size=2),
        ],
        [
            tf.linalg.band_part(square, 0, -1),
            tf.linalg.diag(tf.linalg.diag_part(square)),
        ],
        [tf.gather_nd(weights(3, 2), y[:, None]), tf.scatter_nd(y[:, None], x, [3, 4])],
        tf.tensor_scatter_nd_add(weights(3, 4), y[:, None], x),
        tf.tensor_scatter_nd_sub(weights(3, 4), y[:, None], x),
        [tf.fill(size, 2.0), ops.ZerosLike(x=x), ops.OnesLike(x=x), ops.Rank(input=x)],
        [
            tf.size(x),
            *ops.ShapeN(input=[x, square[0]]),
            ops.BroadcastArgs(s0=size, s1=[1]),
        ],
        [tf.stop_gradient(x), ops.PreventGradient(input=x), ops.Snapshot(input=x)],
        [tf.ensure_shape(x, [None, 4]), *tf.identity_n([x, y])],
        [
            ops.CheckNumerics(tensor=x, message=""),
            ops.CheckNumericsV2(tensor=x, message=""),
        ],
        ops.EluGrad(gradients=x, outputs=x) + ops.SeluGrad(gradients=x, outputs=x),
        tf.dynamic_stitch([[1], [0]], [x[:1], x[:1] * 2]),
    ]


def windows(x, _):
    image = tf.reshape(x[:, :, None] * weights(4, 25), [-1, 5, 5, 4])
    volume = tf.reshape(image, [-1, 5, 5, 2, 2])
    scale = weights(4) + 2

    def normalized(x, training):
        moments = (None, None) if training else (scale, scale)
        return tf.compat.v1.nn.fused_batch_norm(
            x, scale, scale, *moments, is_training=training
        )

    return [
        with_slopes(
            [
                lambda x, w: nn.conv2d(x, w, 1, "SAME"),
                lambda x, w: nn.conv2d(x, w, 2, "VALID"),
                lambda x, w: nn.depthwise_conv2d(x, w, [1, 1, 1, 1], "SAME"),
                lambda x, w: nn.max_pool2d(tf.round(x) + x * 0, 2, 2, "VALID"),
                lambda x, w: nn.max_pool2d(x, 3, 2, "SAME"),
                lambda x, w: nn.avg_pool2d(x, 2, 2, "SAME"),
                lambda x, w: normalized(x, True)[0],
                lambda x, w: normalized(x, False)[0],
            ],
            image,
            weights(2, 2, 4, 2),
        ),
        normalized(image, True)[1:],
        with_slopes(
            [
                lambda x, w: nn.conv3d(x, w, [1] * 5, "SAME"),
                lambda x, w: (
                    nn.max_pool3d(x, 2, 2, "VALID") + nn.avg_pool3d(x, 2, 2, "VALID")
                ),
            ],
            volume,
            weights(2, 2, 1, 2, 2),
        ),
    ]


def control_flow(x, y):
    def recur(x):
        rows = tf.TensorArray(tf.float32, 4).unstack(tf.transpose(x))

        def turn(n, state, seen):
            state = tf.tanh(state + rows.read(n))
            return n + 1, state, seen.write(n, state)

        start = 0, x[:, 0], tf.TensorArray(tf.float32, 4, element_shape=[None])
        return tf.while_loop(lambda n, *_: n < 4, turn, start)[2].stack()

    first = tf.cast(y[0], tf.int32)
    return [
        with_slopes([recur], x),
        tf.cond(first > 0, lambda: x * 2, lambda: x - 1),
        tf.switch_case(first - 1, [lambda: x, lambda: -x]),
        tf.map_fn(lambda row: row * row[0], x),
        tf.function(lambda x: x + 1, autograph=False)(x),
    ]


def draws(x, _):
    shape, found = tf.shape(x), []
    for seed in (None, 3):
        for dtype in (tf.float32, tf.float64):
            found.append(tf.random.uniform(shape, dtype=dtype, seed=seed))
            found.append(tf.random.normal([shape[0], 3], dtype=dtype, seed=seed))
        for dtype in (tf.float16, tf.bfloat16):
            found.append(tf.random.uniform(shape, dtype=dtype, seed=seed))
            found.append(tf.random.normal(shape, dtype=dtype, seed=seed))
        for dtype in (tf.int32, tf.int64):
            found.append(tf.random.uniform(shape, -5, 99, dtype, seed=seed))
    seed = [-7, tf.cast(x[0, 0] * 9, tf.int32)]
    bits = tf.random.stateless_uniform(shape, seed, None, None, tf.int64)
    return [*found, tf.random.stateless_normal(shape, seed), bits % 1000]


def from_jax(x, y):
    def picked(x, y):
        return jnp.take_along_axis(jax.nn.log_softmax(x), y[:, None], 1).mean()

    def function(x, y):
        dropped = jax.random.bernoulli(jax.random.key(y[0]), 0.5, x.shape)
        return [
            *jax.value_and_grad(jax.checkpoint(picked))(x, y),
            jnp.ones((x.shape[0], 3)).at[:, y[0]].add(x[:, 0]),
            *(dropped, jax.nn.gelu(x), jnp.arctan2(x, 2), jnp.cbrt(x), jnp.tan(x / 9)),
            *(jax.lax.round(4 * x), jax.lax.reduce_precision(x, 5, 3)),
            jnp.dot(x, x.T, precision="highest"),
            jnp.where(x < 1, x, np.nan) * (x < 1),  # XLA drops these NaNs.
        ]

    converted = jax2tf.convert(
        function, polymorphic_shapes=["n, 4", "n"], with_gradient=False
    )
    return tf.autograph.experimental.do_not_convert(converted)(x, tf.cast(y, tf.int32))


def dilated(x, _):
    """XLA moves rows for these, so they are compiled for each size."""
    image = tf.reshape(tf.pad(x, [[0, 0], [2, 3]], "REFLECT"), [-1, 3, 3, 1])
    return ops.BatchToSpaceND(
        input=2
        * ops.SpaceToBatchND(input=image, block_shape=[2, 2], paddings=[[1, 0]] * 2),
        block_shape=[2, 2],
        crops=[[0, 1]] * 2,
    )


def warps(x, _):
    images = tf.reshape(x @ weights(4, 30), [-1, 3, 5, 2])
    # Some are read from far outside, and one column from a divisor of 0.
    own = tf.concat(
        [3 * tf.tan(x / 4) @ weights(4, 6) * [1, 1, 5, 1, 1, 5], 0 * x[:, :2]], 1
    )
    shared = tf.constant([[1.1, 0.2, -0.3, 0.1, 0.9, 0.4, -0.5, 0]])
    return [
        ops.ImageProjectiveTransformV3(
            images=images,
            transforms=transforms,
            output_shape=[4, 4],
            fill_value=0.5,
            interpolation=interpolation,
            fill_mode=fill_mode,
        )
        for transforms in (own, shared)
        for interpolation in ("NEAREST", "BILINEAR")
        for fill_mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
    ]


STEPS = [
    warps,
    dilated,
    elementwise,
    pairwise,
    reductions,
    moves,
    windows,
    control_flow,
    draws,
    from_jax,
]


def on_variables(dataset):
    names = "var", "accum", "accum_update", "m", "v", "ms", "mom", "mg"
    held = {name: tf.Variable(tf.ones([3, 4])) for name in names}
    numbers = dict.fromkeys(["lr", "alpha", "rho", "momentum", "epsilon"], 0.1)
    numbers |= dict.fromkeys(["beta1", "beta2", "beta1_power", "beta2_power"], 0.9)
    optimizers = "GradientDescent Momentum KerasMomentum Adam AdaMax Adagrad AdagradV2"
    optimizers += " Adadelta RMSProp CenteredRMSProp"

    def step(count, batch):
        x, y = batch
        slope = tf.tanh(math.unsorted_segment_sum(x, y, 3)) + 2
        given = {name: each.handle for name, each in held.items()}
        given |= numbers | {"grad": slope, "delta": slope}
        for name in optimizers.split():
            wanted = nodes.op_def(f"ResourceApply{name}").input_arg
            getattr(ops, f"ResourceApply{name}")(
                **{a.name: given[a.name] for a in wanted}
            )
            held["accum"].assign(tf.abs(held["accum"]))
        held["var"].scatter_add(tf.IndexedSlices(x, y))
        held["m"].scatter_sub(tf.IndexedSlices(tf.gather(held["var"], y), y))
        held["var"].assign_sub(slope)
        held["ms"].assign_add(slope)
        return count + ops.VariableShape(input=held["v"].handle)[0]

    @tf.function(autograph=False)
    def function(dataset):
        return dataset.reduce(0, step), [each.read_value() for each in held.values()]

    return function(dataset)


@pytest.fixture(scope="module")
def assignments():
    datasets = clients(sizes=(8, 4))
    found = {step: assigned(summing(step), datasets) for step in STEPS}
    return found | {on_variables: assigned(on_variables, datasets)}


@pytest.mark.parametrize("step", [*STEPS, on_variables])
def test_ops_agree_with_one_compiled_step_for_all_sizes(assignments, step):
    worker = new_worker()
    loop = agree(assignments[step], worker, tolerance=2e-4)

    assert (loop.compiled, loop.why) == (2, "")
    # XLA merges a JAX step's equal constants, and here the batch's size is among them.
    count = 3 if step in (dilated, from_jax) else 1
    assert compiled_steps(worker, assignments[step]) == count


def test_jax_step_that_scatters_along_the_batch_is_padded():
    def slope(x, y):
        return jax.grad(lambda x: jnp.tanh(x[:, y[0]]).sum())(x)

    converted = jax2tf.convert(slope, polymorphic_shapes=["n, 4", "n"])
    step = tf.autograph.experimental.do_not_convert(
        lambda x, y: converted(x, tf.cast(y, tf.int32))
    )
    given, worker = assigned(summing(step), clients((17, 7), batch=10)), new_worker()

    assert agree(given, worker).compiled == 2
    assert compiled_steps(worker, given) == 1


@pytest.mark.parametrize("step", [windows, warps, control_flow, draws, from_jax])
def test_translations_for_a_gpu_agree_too(assignments, step, monkeypatch):
    """They run on the CPU here, which takes the same JAX."""
    for_a_gpu = functools.partial(sizing.vectorised_lanes, on_cpu=False)
    monkeypatch.setattr(sizing, "vectorised_lanes", lambda n, on_cpu: for_a_gpu(n))

    loop = agree(assignments[step], new_worker(VECTORISED), tolerance=2e-4)

    assert (loop.compiled, loop.why) == (2, "")


def test_every_listed_op_is_tried(assignments):
    graphs = (bytes(each.pass_.work.graph.data) for each in assignments.values())
    tried = {n.op for g in graphs for n in nodes.everywhere(GraphDef.FromString(g))}
    pattern = re.compile(
        f"{obstacles.ON_ANY_NUMBERS}|{obstacles.ON_FLOATS}", re.VERBOSE
    )
    listed = set(filter(pattern.fullmatch, dir(ops)))
    # Which of these a graph gets is up to TensorFlow's version, or to other tests.
    variants = {
        "If",
        "Case",
        "While",
        "Assert",
        "DisableCopyOnRead",
        "StatefulPartitionedCall",
    }

    assert len(listed) > 150
    assert listed - tried <= variants
