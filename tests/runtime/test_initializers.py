"""An initial value may read a variable or a table that was made before it."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.computations import INTEGERS, integers, on_each_client


def computation(function):
    return tff.tensorflow.computation(function, np.float32)


def copied(x):
    return tf.reduce_sum(tf.Variable(tf.Variable([3.0, 4.0]))) + x


def chained(x):
    variable = tf.Variable(x)
    for _ in range(5):
        variable = tf.Variable(variable * 2)
    return variable + 0


def through_a_computation(x):
    return tf.Variable(computation(copied)(x)) + x


def looked_up(x):
    pairs = tf.lookup.KeyValueTensorInitializer(["a"], [3.0])
    table = tf.lookup.StaticHashTable(pairs, -1.0)
    return tf.Variable(table.lookup(tf.constant("a"))) + x


def of_tensorflow_1(x):
    first = tf.compat.v1.Variable(3.0, use_resource=False)
    return tf.compat.v1.Variable(first * 2, use_resource=False) + x


def then_changed(x):
    first = tf.Variable(3.0)
    with tf.control_dependencies([first.assign_add(x)]):
        doubled = first.read_value() * 2
    return tf.Variable(first * 10) + doubled


@pytest.mark.parametrize(
    "function, expected",
    [
        (copied, 8),
        (chained, 32),
        (through_a_computation, 9),
        (looked_up, 4),
        (of_tensorflow_1, 7),
        (then_changed, 38),
    ],
)
def test_initial_value_sees_the_earlier_one(any_cluster, function, expected):
    assert on_each_client(computation(function))([1.0] * 20) == [expected] * 20
    assert computation(function)(1.0) == expected


def test_keras_optimizer_follows_its_schedule(any_cluster):
    @tff.tensorflow.computation(INTEGERS)
    def descend(gradients):
        rate = tf.keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
        optimizer, weight = tf.keras.optimizers.SGD(rate), tf.Variable(0.0)

        @tf.function
        def run():
            for gradient in gradients:
                optimizer.apply_gradients([(tf.cast(gradient, tf.float32), weight)])
            return weight.read_value()

        return run()

    assert on_each_client(descend)([integers(4, 4, 4), integers()]) == [-7, 0]


def test_variable_that_is_never_given_a_value_is_an_error(cluster):
    def read(x):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2], name="bare")
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
        return tf.reduce_sum(value) + x

    with pytest.raises(tffrun.Error, match="'bare' is read, and nothing gives it"):
        on_each_client(computation(read))([1.0])
