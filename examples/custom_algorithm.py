"""An algorithm in TFF's federated core: how unusual are each station's readings?

The server learns the mean and the spread of all readings, in two aggregations of which
the second needs the first. Each station then counts its own outliers.

python examples/custom_algorithm.py            # starts a worker on this machine
python examples/custom_algorithm.py --workers=gpu1:8000,gpu2:8000
"""

import argparse

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tffrun

Readings = tff.TensorType(np.float64, [None])


@tff.tensorflow.computation(Readings)
def summarise(readings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.reduce_mean(readings), tf.cast(tf.size(readings), tf.float64)


@tff.tensorflow.computation(Readings, np.float64)
def mean_square_from(readings: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.square(readings - mean))


@tff.tensorflow.computation(Readings, np.float64, np.float64)
def count_beyond_three_sigma(
    readings: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
) -> tf.Tensor:
    return tf.math.count_nonzero(tf.square(readings - mean) > 9 * variance)


@tff.federated_computation(tff.FederatedType(Readings, tff.CLIENTS))
def find_outliers(readings: tff.Value) -> tuple[tff.Value, tff.Value, tff.Value]:
    """Returns the mean and variance at the server, and a count at each client."""
    own_mean, size = tff.federated_map(summarise, readings)
    mean = tff.federated_mean(own_mean, weight=size)

    known_mean = tff.federated_broadcast(mean)
    own_variance = tff.federated_map(mean_square_from, (readings, known_mean))
    variance = tff.federated_mean(own_variance, weight=size)

    known = readings, known_mean, tff.federated_broadcast(variance)
    return mean, variance, tff.federated_map(count_beyond_three_sigma, known)


def make_readings() -> list[np.ndarray]:
    """Made-up temperatures. The third station's sensor is noisy."""
    rng = np.random.default_rng(0)
    stations = [(1, 900), (1, 700), (5, 100), (1, 800)]
    return [rng.normal(20, noise, count) for noise, count in stations]


def main(workers: str | None) -> None:
    with tffrun.connect(workers) if workers else tffrun.local():
        mean, variance, outliers = find_outliers(make_readings())
    print(f"Mean {mean:.3f}, standard deviation {np.sqrt(variance):.3f}")
    for station, count in enumerate(outliers):  # In the order of the arguments.
        print(f"Station {station}: {count} outliers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workers")
    main(parser.parse_args().workers)
