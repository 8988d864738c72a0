"""Runs a function of a dataset on both engines, in the test's own process."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tests.computations import Dataset, on_each_client, type_of
from tests.in_process import finished_shard, first_assignment
from tffrun.engines.compiled.program import Program
from tffrun.execution.devices import Device
from tffrun.plan.passes import PLAIN, Choice, Options
from tffrun_worker.worker import Worker

CPU = Device(slots=2)
VECTORISED = Device("XLA_CPU", slots=2)
COMPILED = Options(engine=Choice.COMPILED)


def new_worker(*devices, store=None):
    return Worker(devices or [CPU], 2**28, 2**30, None, store)


def clients(sizes=(8, 5, 0), batch=5, shape=(4,)):
    """Their elements are a batch of numbers, and one of labels from 0 to 2."""
    random = np.random.default_rng(0)
    return [
        Dataset.from_tensor_slices(
            (random.normal(size=(n, *shape)).astype("f4"), random.integers(0, 3, n))
        ).batch(batch)
        for n in sizes
    ]


def assigned(function, datasets):
    computation = tff.tensorflow.computation(function, type_of(datasets[0]))
    return first_assignment(on_each_client(computation), datasets)


def summing(step):
    """Returns a function of a dataset, which adds up digests of each step's tensors."""

    @tf.autograph.experimental.do_not_convert
    def add(so_far, batch):
        return so_far + tf.stack(list(map(digest, tf.nest.flatten(step(*batch)))))

    def function(dataset):
        count = len(
            tf.function(step, autograph=False)
            .get_concrete_function(*dataset.element_spec)
            .outputs
        )
        return dataset.reduce(tf.zeros(count), add)

    return function


def digest(tensor):
    """Returns a sum in which each element counts by its place along every axis."""
    tensor = tf.cast(tensor, tf.float32)
    for size in reversed(tf.unstack(tf.shape(tensor))):
        places = tf.cast(tf.range(size), tf.float32)
        tensor = tf.reduce_sum(tensor * (1 + tf.sin(places) / 2), -1)
    return tensor


def agree(assignment, worker=None, options=COMPILED, tolerance=1e-4):
    """Asserts that the plain path gives the same, and returns the shard's loop."""
    expected, plain = finished_shard(assignment, new_worker(), PLAIN)
    found, loop = finished_shard(assignment, worker or new_worker(), options)
    assert found or loop.totals
    for got, wanted in zip(found + loop.totals, expected + plain.totals, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)
    return loop


def compiler_of(worker, assignment):
    return worker.cache.get((Program, assignment.pass_.identity)).compiler


def compiled_steps(worker, assignment):
    """Returns how many versions of its first loop's step a worker has for a pass."""
    program = worker.cache.get((Program, assignment.pass_.identity))
    step = program.script.loops()[0].step.digest
    return len(program.compiler.variants[step])
