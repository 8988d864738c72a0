"""Holds clients inside a computation until a file appears, so tests need no sleep."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

_PATIENCE_SECONDS = 120


def pass_gate(arrival, gate):
    """Writes the file `arrival`, waits for the file `gate`, and says if it came.

    `gate` must be no constant, or TensorFlow looks for the file only once.
    """
    return wait_while(arrival, lambda: tf.equal(count_files(gate), 0))


def count_files(patterns):
    return tf.size(tf.io.matching_files(patterns))


def wait_while(arrival, is_shut):
    with tf.control_dependencies([tf.io.write_file(arrival, "")]):
        start = tf.timestamp()
        _, shut = tf.while_loop(
            lambda now, shut: shut & (now < start + _PATIENCE_SECONDS),
            lambda *_: (tf.timestamp(), is_shut()),
            (start, True),
        )
    return ~shut


@tff.tensorflow.computation(np.int32, np.str_, np.str_)
def _square_at_gate(number, arrival, gate):
    return tf.where(pass_gate(arrival, gate), number * number, -1)


@tff.federated_computation(tff.FederatedType((np.int32, np.str_, np.str_), tff.CLIENTS))
def sum_of_squares(clients):
    """Each client is a number, and the two paths for `pass_gate`."""
    return tff.federated_sum(tff.federated_map(_square_at_gate, clients))
