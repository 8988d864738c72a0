"""Federated averaging of a Flax model, with an optax optimiser at each client.

`jax2tf` turns the training step into one TensorFlow op, so the rest is an ordinary TFF
program. Either engine runs it. It needs `pip install flax optax`.

python examples/flax_fed_avg.py            # starts a worker on this machine
python examples/flax_fed_avg.py --workers=gpu1:8000,gpu2:8000
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax
import tensorflow as tf
import tensorflow_federated as tff
from flax import linen as nn
from jax.experimental import jax2tf
from sklearn import datasets

import tffrun

jax.config.update("jax_platforms", "cpu")  # The driver leaves the GPUs to the workers.

CLIENTS, BATCH_SIZE = 20, 16
model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
optimizer = optax.sgd(0.1, momentum=0.9)
first_weights = model.init(jax.random.key(0), np.zeros((1, 64), np.float32))
first_weights = jax.tree.map(np.asarray, first_weights)


def step(weights: Any, slots: list[Any], pixels: Any, labels: Any) -> tuple[Any, ...]:
    """Takes one step in plain JAX. `slots` are the leaves of the optimiser's state."""

    def loss_of(weights: Any) -> jax.Array:
        logits = model.apply(weights, pixels)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    state = jax.tree.unflatten(jax.tree.structure(optimizer.init(weights)), slots)
    updates, state = optimizer.update(jax.grad(loss_of)(weights), state)
    return optax.apply_updates(weights, updates), jax.tree.leaves(state)


converted_step = jax2tf.convert(
    step,
    polymorphic_shapes=[None, None, "rows, 64", "rows"],  # A last batch may be short.
    native_serialization_platforms=["cpu", "cuda"],  # Whichever the workers have.
    with_gradient=False,
)
converted_step = tf.autograph.experimental.do_not_convert(converted_step)

Weights = tff.to_type(
    jax.tree.map(lambda x: tff.TensorType(x.dtype, x.shape), first_weights)
)
Batches = tff.SequenceType(
    (tff.TensorType(np.float32, [None, 64]), tff.TensorType(np.int32, [None]))
)


@tff.tensorflow.computation(Weights, Batches)
def train(weights: Any, batches: tf.data.Dataset) -> tuple[Any, tf.Tensor]:
    """Returns a client's weights after an epoch, and its number of examples."""

    def one_batch(state: Any, batch: Any) -> Any:
        weights, slots, count = state
        weights, slots = converted_step(weights, list(slots), *batch)
        return weights, tuple(slots), count + tf.cast(tf.size(batch[1]), tf.float32)

    slots = tuple(map(np.asarray, jax.tree.leaves(optimizer.init(first_weights))))
    weights, _, count = batches.reduce((weights, slots, 0.0), one_batch)
    return weights, count


@tff.federated_computation(
    tff.FederatedType(Weights, tff.SERVER), tff.FederatedType(Batches, tff.CLIENTS)
)
def one_round(weights: tff.Value, clients: tff.Value) -> tff.Value:
    own, count = tff.federated_map(train, (tff.federated_broadcast(weights), clients))
    return tff.federated_mean(own, weight=count)


def main(workers: str | None, engine: str, rounds: int) -> None:
    pixels, labels = datasets.load_digits(return_X_y=True)
    pixels, labels = np.float32(pixels / 16), np.int32(labels)
    held_out, *shares = np.array_split(np.arange(len(labels)), [300])
    clients = [
        tf.data.Dataset.from_tensor_slices((pixels[at], labels[at])).batch(BATCH_SIZE)
        for at in np.array_split(shares[0], CLIENTS)
    ]

    options = {"engine": engine}
    with (
        tffrun.connect(workers, **options) if workers else tffrun.local(**options) as c
    ):
        weights = first_weights
        for _ in range(rounds):
            weights = one_round(weights, clients)
        ran_on = c.timings()[-1].engine
    guesses = model.apply(weights, pixels[held_out]).argmax(1)
    accuracy = np.mean(guesses == labels[held_out])
    print(f"Held-out accuracy {accuracy:.3f} after {rounds} rounds. Engine: {ran_on}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workers")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--rounds", type=int, default=20)
    main(**vars(parser.parse_args()))
