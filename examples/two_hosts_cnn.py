r"""Trains a small CNN on two hosts, for those who know MultiWorkerMirroredStrategy.

Each host computes the gradient of its part of a batch, and their mean makes one step.
TFF calls that FedSGD. Only the chief runs this script, and it holds the data and the
model. Give every host the same secret in TFFRUN_TOKEN, and then:

CLUSTER='"cluster": {"chief": ["a:7000"], "worker": ["a:8000", "b:8000"]}'
a$ TF_CONFIG='{'$CLUSTER', "task": {"type": "worker", "index": 0}}' tffrun-worker &
b$ TF_CONFIG='{'$CLUSTER', "task": {"type": "worker", "index": 1}}' tffrun-worker &
a$ TF_CONFIG='{'$CLUSTER', "task": {"type": "chief", "index": 0}}' \
       python examples/two_hosts_cnn.py
"""

import numpy as np
import sklearn.datasets
import tensorflow as tf
import tensorflow_federated as tff

import tffrun

LEARNING_RATE = 0.2
GLOBAL_BATCH_SIZE = 64
STEPS = 150
HELD_OUT = 300


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    digits = sklearn.datasets.load_digits()
    return (digits.images[..., np.newaxis] / 16).astype(np.float32), digits.target


def build_cnn() -> tf.keras.Model:
    layers = [
        tf.keras.layers.Conv2D(16, 3, activation="relu", input_shape=[8, 8, 1]),
        tf.keras.layers.Flatten(),
        tf.keras.layers.Dense(10, "softmax"),
    ]
    return tf.keras.Sequential(layers)


def build_fed_sgd() -> tff.learning.templates.LearningProcess:
    """Takes the place of `strategy.scope()` and `model.compile`."""
    batch = tf.TensorSpec([None, 8, 8, 1]), tf.TensorSpec([None], tf.int64)
    return tff.learning.algorithms.build_fed_sgd(
        lambda: tff.learning.models.from_keras_model(
            build_cnn(), tf.keras.losses.SparseCategoricalCrossentropy(), batch
        ),
        server_optimizer_fn=tff.learning.optimizers.build_sgdm(LEARNING_RATE),
    )


def split(images: np.ndarray, labels: np.ndarray, hosts: int) -> list[tf.data.Dataset]:
    """Deals a global batch out, to one TFF client for each host."""
    return [
        tf.data.Dataset.from_tensors((images[host::hosts], labels[host::hosts]))
        for host in range(hosts)
    ]


def main() -> None:
    with tffrun.connect() as cluster:  # Reads TF_CONFIG.
        print(cluster)
        images, labels = load_digits()
        rng = np.random.default_rng(0)
        process = build_fed_sgd()
        state = process.initialize()
        for _ in range(STEPS):
            batch = rng.integers(HELD_OUT, len(images), GLOBAL_BATCH_SIZE)
            parts = split(images[batch], labels[batch], len(cluster.addresses))
            state = process.next(state, parts).state
        model = build_cnn()
        process.get_model_weights(state).assign_weights_to(model)

    guesses = np.argmax(model(images[:HELD_OUT]), axis=1)
    print(f"Held-out accuracy: {np.mean(guesses == labels[:HELD_OUT]):.3f}")


if __name__ == "__main__":
    main()
