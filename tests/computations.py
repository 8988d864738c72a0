"""Small pieces of TFF that many tests use."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

Dataset = tf.data.Dataset
INTEGERS = tff.SequenceType(np.int64)


def at_clients(member_type):
    return tff.FederatedType(member_type, tff.CLIENTS)


def at_server(member_type):
    return tff.FederatedType(member_type, tff.SERVER)


def type_of(dataset):
    return tff.SequenceType(tff.types.tensorflow_to_type(dataset.element_spec))


def on_each_client(computation):
    """Lifts a computation on one value to one on a list of clients' values."""

    @tff.federated_computation(at_clients(computation.type_signature.parameter))
    def lifted(values):
        return tff.federated_map(computation, values)

    return lifted


def integers(*values):
    return Dataset.from_tensor_slices(np.array(values, np.int64))


def total(dataset):
    return dataset.reduce(np.int64(0), lambda so_far, value: so_far + value)
