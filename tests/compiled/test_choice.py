"""Choosing an engine, and seeing which one ran, with real workers."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.computations import INTEGERS, Dataset, at_clients, on_each_client, total
from tffrun.driver import status


@pytest.fixture(scope="module")
def sums():
    add_up = tff.tensorflow.computation(total, INTEGERS)
    return tff.federated_computation(
        lambda d: tff.federated_sum(tff.federated_map(add_up, d)), at_clients(INTEGERS)
    )


@pytest.fixture(scope="module")
def texts():
    def step(so_far, value):
        return so_far + tf.strings.length(tf.as_string(value))

    return on_each_client(
        tff.tensorflow.computation(lambda d: d.reduce(0, step), INTEGERS)
    )


def test_auto_goes_by_the_size_of_the_call_and_not_by_what_is_compiled(cluster, sums):
    assert sums([Dataset.range(3)] * 400) == 1200
    assert sums([Dataset.range(3)] * 2) == 6

    large, small = cluster.timings()
    assert (large.engine, large.why) == ("compiled", None)
    assert small.engine == "tensorflow" and "too little work" in small.why


def test_auto_compiles_a_step_that_draws_as_dropout_does(cluster):
    def step(so_far, _):
        return so_far + tf.random.uniform([])

    draw = tff.tensorflow.computation(lambda d: d.reduce(0.0, step), INTEGERS)

    assert 1.3 < np.mean(on_each_client(draw)([Dataset.range(3)] * 400)) < 1.7
    assert (cluster.timings()[-1].engine, cluster.timings()[-1].why) == (
        "compiled",
        None,
    )


@pytest.mark.parametrize("options", [{"engine": "tensorflow"}, {"rewrites": False}])
def test_compiled_engine_can_be_ruled_out(addresses, sums, options):
    with tffrun.connect(addresses, **options) as cluster:
        assert sums([Dataset.range(3)] * 400) == 1200
        assert cluster.timings()[0].engine == "tensorflow"


def test_timings_and_status_name_the_op_that_is_in_the_way(addresses, texts):
    with tffrun.connect(addresses[:1]) as cluster:
        assert texts([Dataset.range(12)]) == [14]

        assert "the op AsString" in cluster.timings()[0].why
        assert "tensorflow (Its step has the op AsString" in status.as_text(
            cluster.status()
        )


def test_insisting_raises_only_for_a_pass_over_datasets(addresses, texts):
    shout = on_each_client(
        tff.tensorflow.computation(lambda x: tf.strings.upper(x), np.str_)
    )

    with tffrun.connect(addresses, engine="compiled"):
        assert shout(["a"]) == [b"A"]
        with pytest.raises(tffrun.Error, match=r"cannot be compiled.*AsString"):
            texts([Dataset.range(12)])


@pytest.mark.falls_back
def test_xla_warns_once_of_what_it_cannot_compile(start_worker, texts, caplog):
    with tffrun.connect(start_worker().address, xla=True):
        assert [texts([Dataset.range(12)]) for _ in range(2)] == [[14]] * 2

    assert caplog.text.count("runs without the compiled engine") == 1


@pytest.mark.parametrize(
    "options", [{"engine": "jax"}, {"engine": "tensorflow", "xla": True}]
)
def test_bad_choice_is_refused_before_any_worker_starts(options):
    with pytest.raises(tffrun.Error, match="engine"):
        tffrun.local(**options)
