"""Federated averaging on remote workers. But for `tffrun.connect`, it is plain TFF.

To try it on one machine:

    tffrun-worker --port=8001 &
    tffrun-worker --port=8002 &
    python examples/fed_avg.py --workers=localhost:8001,localhost:8002
"""

import argparse

import numpy as np
import sklearn.datasets
import tensorflow as tf
import tensorflow_federated as tff

import tffrun

CLIENTS = 10
HELD_OUT = 300


def load_digits() -> tuple[list[tf.data.Dataset], tf.data.Dataset]:
    """Returns a dataset for each client, and one that none of them trains on."""
    pixels, labels = sklearn.datasets.load_digits(return_X_y=True)
    digits = tf.data.Dataset.from_tensor_slices((np.float32(pixels / 16), labels))
    training = digits.skip(HELD_OUT)
    clients = [
        training.shard(CLIENTS, i).shuffle(200).batch(10) for i in range(CLIENTS)
    ]
    return clients, digits.take(HELD_OUT).batch(100)


def model_fn() -> tff.learning.models.VariableModel:
    layers = [
        tf.keras.layers.Dense(64, "relu", input_shape=[64]),
        tf.keras.layers.Dense(10, "softmax"),
    ]
    return tff.learning.models.from_keras_model(
        tf.keras.Sequential(layers),
        input_spec=(tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int64)),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(),
        metrics=[tf.keras.metrics.SparseCategoricalAccuracy("accuracy")],
    )


def main(workers: str | None) -> None:
    with tffrun.connect(workers):
        clients, held_out = load_digits()
        training = tff.learning.algorithms.build_weighted_fed_avg(
            model_fn, client_optimizer_fn=tff.learning.optimizers.build_sgdm(0.3)
        )
        state = training.initialize()
        for number in range(1, 11):
            output = training.next(state, clients)
            state, metrics = output.state, output.metrics
            print(f"Round {number}: loss {metrics['client_work']['train']['loss']:.3f}")

        evaluation = tff.learning.algorithms.build_fed_eval(model_fn)
        weights = training.get_model_weights(state)
        state = evaluation.set_model_weights(evaluation.initialize(), weights)
        metrics = evaluation.next(state, [held_out]).metrics["client_work"]["eval"]
        print(f"Held-out accuracy: {metrics['current_round_metrics']['accuracy']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workers", help="by default, those in TFFRUN_WORKERS")
    main(parser.parse_args().workers)
