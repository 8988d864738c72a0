"""Work on a graph leaves no copy of it in a cycle of references.

Python's collector counts objects and not bytes, so it comes too seldom for graphs with
large constants. The usual cause is a nested function that calls itself.
"""

import gc

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from google.protobuf.message import Message

from tests.computations import INTEGERS, integers, on_each_client
from tests.in_process import first_assignment, graph_of, work
from tffrun.graphs.ir import outline
from tffrun.plan.passes import Options
from tffrun_worker.guard import canonical, digests


@tff.tensorflow.computation(INTEGERS)
def train(dataset):
    table = np.arange(100, dtype=np.float32)
    weight = tf.Variable(0.0)
    weight.assign(1.0)

    def step(total, key):
        noise = tf.random.uniform([], seed=1)
        return total + tf.cond(key > 1, lambda: tf.gather(table, key), lambda: noise)

    return weight + dataset.map(lambda key: key + 1).reduce(0.0, step)


def messages_left_in_cycles(function):
    function()  # What is made once for a process may have cycles.
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        function()
        gc.collect()
        return {type(each).__name__ for each in gc.garbage if isinstance(each, Message)}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("rewrites", [True, False])
def test_running_a_client_leaves_no_graph_behind(rewrites):
    assignment = first_assignment(on_each_client(train), [integers(0, 1, 2)])

    def run():
        work(assignment, options=Options(rewrites=rewrites))

    assert not messages_left_in_cycles(run)


@pytest.mark.parametrize(
    "digest",
    [outline.digest, lambda graph: digests.of_graph(canonical.numbered(graph))],
)
def test_a_digest_leaves_no_graph_behind(digest):
    graph = graph_of(train)

    assert not messages_left_in_cycles(lambda: digest(graph))
