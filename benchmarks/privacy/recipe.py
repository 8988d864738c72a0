"""Trains Fashion-MNIST by the recipe of Tramèr and Boneh's Handcrafted-DP.

Usage: python -m benchmarks.privacy.recipe [--seed=0]

"Differentially Private Learning Needs Better Features (or Much More Data)" (2021) has
86.0% for this tanh CNN of 26,010 weights: 40 epochs in batches of 2,048, at a rate of 4
with momentum 0.9, noise 2.15 and a clip of 0.1. It exits with 1 below 85.0%.
"""

import argparse
import sys
import tempfile

import keras

import tffrun
from benchmarks.speed.fashion_mnist import DEBIAN_FOLDER

ROUNDS, STEPS_A_ROUND = 4, 293  # Together, 40 times 60,000 records over 2,048.


def tanh_cnn():
    layers = keras.layers

    def as_in_pytorch(inputs):
        uniform = keras.initializers.RandomUniform
        bound = inputs**-0.5
        return {f"{n}_initializer": uniform(-bound, bound) for n in ("kernel", "bias")}

    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.ZeroPadding2D(2),
            layers.Conv2D(16, 8, 2, activation="tanh", **as_in_pytorch(64)),
            layers.MaxPool2D(2, 1),
            layers.Conv2D(32, 4, 2, activation="tanh", **as_in_pytorch(256)),
            layers.MaxPool2D(2, 1),
            layers.Flatten(),
            layers.Dense(32, "tanh", **as_in_pytorch(512)),
            layers.Dense(10, **as_in_pytorch(32)),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=DEBIAN_FOLDER)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as out, tffrun.local(engine="tensorflow"):
        result = tffrun.train(
            data=flags.data,
            model=tanh_cnn,
            scaling="standard",
            clients=1,
            rounds=ROUNDS,
            epochs=10,
            max_steps=STEPS_A_ROUND,
            batch_size=2048,
            client_lr=4,
            client_momentum=0.9,
            dp_unit="record",
            dp_noise_multiplier=2.15,
            dp_clip=0.1,
            eval_every=1,
            seed=flags.seed,
            out=out,
        )
    for row in result.history:
        print({name: round(value, 4) for name, value in row.items()})
    return int(result.history[-1]["eval_accuracy"] < 0.85)


if __name__ == "__main__":
    sys.exit(main())
