"""`xla=True` compiles a training step, where it can."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.computations import INTEGERS, on_each_client
from tests.in_process import first_assignment, run_shard, work
from tffrun.engines.cache import Cache
from tffrun.engines.tensorflow import xla
from tffrun.engines.tensorflow.executable import Executable
from tffrun.plan.passes import Options


def test_xla_compiles_only_so_many_batch_shapes(monkeypatch):
    monkeypatch.setattr(xla, "MAX_SHAPES", 2)
    datasets = [tf.data.Dataset.range(n).batch(n) for n in (1, 2, 3, 2)]

    @tff.tensorflow.computation(tff.SequenceType(tff.TensorType(np.int64, [None])))
    def add_up(batches):
        return batches.reduce(np.int64(0), lambda s, batch: s + tf.reduce_sum(batch))

    assignment, cache = (
        first_assignment(on_each_client(add_up), datasets),
        Cache(2**24),
    )

    with mock.patch.object(
        Executable, "load", autospec=True, side_effect=Executable.load
    ) as load:
        sums = [
            work(assignment, cache, options=Options(xla=True), client=i)
            for i in range(4)
        ]

    forms = [
        call.args[1].name
        for call in load.call_args_list
        if call.args[0].draft.batchable
    ]
    assert sums == [[0], [1], [3], [1]]
    assert forms == ["COMPILED", "COMPILED", "BATCHES", "COMPILED"]


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "step",
    [
        lambda x: tf.strings.to_number(tf.strings.as_string(x), tf.int64),
        lambda x: x + tf.random.uniform([], 0, 1, tf.int64),
    ],
)
def test_step_that_xla_cannot_take_runs_plainly_with_one_warning(caplog, step):
    add_up = tff.tensorflow.computation(
        lambda d: d.reduce(np.int64(0), lambda s, x: s + step(x)), INTEGERS
    )
    assignment = first_assignment(
        on_each_client(add_up), [tf.data.Dataset.range(5)] * 3
    )

    assert run_shard(assignment, options=Options(xla=True))[0] == [10] * 3
    assert caplog.text.count("runs without XLA") == 1
