"""SCAFFOLD (Karimireddy et al., 2020), with option II for the control variates.

A client's steps drift towards its own optimum. So each client keeps an estimate of its
own gradient, its control variate, and the server keeps the mean of all of them. Every
step is corrected by the difference.

This file uses only what an algorithm of your own can. Copy it, and run the copy with
--algorithm=scaffold.py:build.
"""

import collections
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

import tffrun

each = tf.nest.map_structure


class Server(NamedTuple):
    weights: Any
    optimizer: Any
    control: Any


def build(
    model_fn: Any,
    client_optimizer: Any,
    server_optimizer: Any,
    client_lr: float,
    clients: int,
) -> Any:
    """The trainer fills in the arguments after `model_fn` by their names."""

    @tff.tensorflow.computation
    def first_state() -> Server:
        weights = tff.learning.models.ModelWeights.from_model(model_fn())
        optimizer = server_optimizer.initialize(_specs(weights.trainable))
        return Server(weights, optimizer, each(tf.zeros_like, weights.trainable))

    server_type = first_state.type_signature.result
    control_type = server_type.control
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(model_fn().input_spec))

    @tf.function
    def train(model: Any, weights: Any, control: Any, own: Any, data: Any) -> Any:
        weights.assign_weights_to(model)
        variables = model.trainable_variables
        optimizer, steps = client_optimizer.initialize(_specs(variables)), 0.0
        for batch in data:
            with tf.GradientTape() as tape:
                loss = model.forward_pass(batch).loss
            gradients = tape.gradient(loss, variables)
            corrected = each(lambda g, c, c_i: g + c - c_i, gradients, control, own)
            optimizer, values = client_optimizer.next(optimizer, variables, corrected)
            each(lambda variable, value: variable.assign(value), variables, values)
            steps += 1.0

        drift = each(tf.subtract, weights.trainable, variables)
        change = each(lambda d, c: d / (steps * client_lr) - c, drift, control)
        sums = collections.OrderedDict(
            drift=drift,
            change=change,
            clients=1.0,
            train=model.report_local_unfinalized_metrics(),
        )
        return sums, each(tf.add, own, change)

    @tff.tensorflow.computation(
        server_type.weights, control_type, control_type, data_type
    )
    def client_update(weights: Any, control: Any, own: Any, data: Any) -> Any:
        return train(model_fn(), weights, control, own, data)

    @tff.tensorflow.computation
    def server_update(server: Server, sums: Any) -> Server:
        drift = each(lambda total: total / sums["clients"], sums["drift"])
        optimizer, trainable = server_optimizer.next(
            server.optimizer, server.weights.trainable, drift
        )
        control = each(
            lambda c, total: c + total / clients, server.control, sums["change"]
        )
        return Server(server.weights._replace(trainable=trainable), optimizer, control)

    @tff.federated_computation(
        tff.FederatedType(server_type, tff.SERVER),
        tff.FederatedType(control_type, tff.CLIENTS),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def next_round(server: Any, controls: Any, datasets: Any) -> Any:
        weights, control = map(
            tff.federated_broadcast, [server.weights, server.control]
        )
        results = tff.federated_map(
            client_update, (weights, control, controls, datasets)
        )
        sums = tff.federated_sum(results[0])
        return tff.federated_map(server_update, (server, sums)), sums.train, results[1]

    return tffrun.StatefulProcess(
        initialize=tff.federated_computation(
            lambda: tff.federated_eval(first_state, tff.SERVER)
        ),
        next=next_round,
        get_model_weights=lambda server: server.weights,
        set_model_weights=lambda server, weights: server._replace(weights=weights),
    )


def _specs(tensors: Any) -> Any:
    return each(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), tensors)
