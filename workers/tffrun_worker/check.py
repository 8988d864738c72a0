"""`tffrun-worker --check`: trains a small model on each device, with each engine."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.engines.compiled.engine import CompiledEngine
from tffrun.engines.compiled.store import Store
from tffrun.engines.contract import Declined
from tffrun.engines.tensorflow import trace
from tffrun.execution import datasets, eager
from tffrun.execution.cache import Cache
from tffrun.execution.caller import Caller
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST, Device
from tffrun.execution.residents import Residents
from tffrun.graphs import importing
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import placement
from tffrun.plan import keys
from tffrun.plan.blob import Blob
from tffrun.plan.clients import Client, Shared
from tffrun.plan.passes import Choice, Options, Outlook, Pass, Routine
from tffrun.plan.values import Dataset

# Recent GPUs multiply in TensorFloat-32, which keeps about three digits.
_TOLERANCE = 1e-2
_CACHE_BYTES = 2**26
_MATHS = ("Conv2D", "MatMul")
_BATCH = tf.TensorSpec([None, 8, 8, 1]), tf.TensorSpec([None], tf.int64)


def report(devices: Sequence[Device]) -> int:
    """Prints what happened on each device, and returns the exit code."""
    graph, caller = (
        _training_graph(),
        Caller(Cache(_CACHE_BYTES), Cancellation(), Options()),
    )
    random = np.random.default_rng(0)
    examples = random.random((32, 8, 8, 1), np.float32), random.integers(0, 10, 32)
    with tf.device(nodes.HOST):
        batches = tf.data.Dataset.from_tensor_slices(examples).batch(8)
    dataset, _ = datasets.capture(tf.data.experimental.to_variant(batches))

    def train(device: Device) -> np.ndarray:
        executable = caller.executable(graph, device, keyed=False)
        (change,) = caller.call(executable, [dataset])
        return eager.to_array(change)

    expected, passed = train(HOST), True
    for device in devices:
        try:
            with trace.placed_nodes() as placed:
                actual = train(device)
        except tf.errors.OpError as error:
            print(f"{device}: FAILED: {error.message}")
            passed = False
            continue
        ops = collections.defaultdict(set)
        for node in placed:
            ops[node.device.rpartition("device:")[2]].add(node.op)
        difference = _difference(actual, expected)
        ok = difference < _TOLERANCE and (device.is_host or _is_placed(ops, device))
        passed &= bool(ok)
        verdict = "ok" if ok else "FAILED"
        print(f"{device}: {verdict}, and differs from the CPU by {difference:.1e}")
        for name, kinds in sorted(ops.items()):
            print(f"  on {name}: {' '.join(sorted(kinds))}")
        passed &= _report_compiled(graph, dataset, devices, device, expected)
    return 0 if passed else 1


def _report_compiled(
    graph: Blob,
    dataset: Dataset,
    devices: Sequence[Device],
    device: Device,
    expected: np.ndarray,
) -> bool:
    """A worker does without an engine that it lacks, so that is no failure."""
    cache, title = Cache(_CACHE_BYTES), f"{device}, compiled engine"
    clients = [Client(index, [dataset], keys.random()) for index in range(2)]
    engine = CompiledEngine(
        cache,
        Residents(cache),
        Store(),
        devices,
        Choice.IF_POSSIBLE,
        Outlook(),
        len(clients),
    )
    prepared = engine.prepare(
        Pass(Routine(graph, (0,)), 1), Shared([]), devices[0], Cancellation(), clients
    )
    if isinstance(prepared, Declined):
        print(f"{title}: not available. {prepared.reason}")
        return True
    try:
        _, results = prepared.fold([], clients, prepared.work(clients, device))
    except (errors.Error, RuntimeError) as error:
        print(f"{title}: FAILED: {error}")
        return False
    difference = np.max([_difference(change, expected) for (change,) in results])
    verdict = "ok" if difference < _TOLERANCE else "FAILED"
    print(f"{title}: {verdict}, and differs from the CPU by {difference:.1e}")
    return verdict == "ok"


def _difference(actual: Any, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _is_placed(ops: Mapping[str, set[str]], device: Device) -> bool:
    # An XLA device shows its maths only as `_XlaRun`, so look for it on the host.
    maths_on_host = any(kind in op for op in ops[str(HOST)] for kind in _MATHS)
    return not maths_on_host and not any(map(placement.is_dataset_op, ops[str(device)]))


def _training_graph() -> Blob:
    """Takes a dataset, and gives how far an epoch of SGD moves the weights."""
    random = np.random.default_rng(0)
    starts = [random.normal(0, 0.2, s).astype("f4") for s in [(3, 3, 1, 4), (256, 10)]]
    with tf.Graph().as_default() as graph:
        variant = tf.compat.v1.placeholder(tf.variant, [])
        weights = [tf.Variable(start) for start in starts]

        def step(count: tf.Tensor, batch: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            with tf.GradientTape() as tape:
                hidden = tf.nn.relu(tf.nn.conv2d(batch[0], weights[0], 1, "SAME"))
                logits = tf.reshape(hidden, [-1, 256]) @ weights[1]
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits)
            for weight, slope in zip(
                weights, tape.gradient(loss, weights), strict=True
            ):
                weight.assign_sub(0.01 * slope)
            return count + 1

        @tf.function(autograph=False)
        def train(variant: tf.Tensor) -> tf.Tensor:
            tf.data.experimental.from_variant(variant, _BATCH).reduce(0, step)
            moves = zip(weights, starts, strict=True)
            return tf.concat([tf.reshape(w - start, [-1]) for w, start in moves], 0)

        change = train(variant)
        initializer = tf.compat.v1.variables_initializer(weights)
    closed = importing.close_session_graph(
        graph.as_graph_def(),
        [(variant.name, tf.variant, ())],
        [change.name],
        initializer=initializer.name,
    )
    return Blob(closed.SerializeToString())
