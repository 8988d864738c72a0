"""Times the trainer's rounds with a Keras 3 model and with its Keras 2 twin.

python -m benchmarks.keras_versions [--engine=auto] [--repeats=3] [MODEL...]

It exits with 1 if a Keras 3 model's round takes over 1.1 times its twin's.
"""

import argparse
import statistics
import sys
import tempfile

import keras
import numpy as np
import tabulate
import tf_keras

import tffrun

ROUNDS, WARM_UP, LIMIT = 12, 4, 1.1


def hidden_layers(name, layers):
    if name == "logreg":
        return [layers.Flatten()]
    if name == "2nn":
        return [layers.Flatten(), layers.Dense(200, "relu"), layers.Dense(200, "relu")]
    if name == "lstm":
        return [layers.Reshape((28, 28)), layers.LSTM(64)]
    normalised = [layers.BatchNormalization(), layers.Dropout(0.1)]
    return [
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPool2D(),
        *(normalised if name == "batch_norm" else []),
        layers.Flatten(),
        layers.Dense(64, "relu"),
    ]


def seconds_a_round(api, name, data):
    def build():
        hidden = hidden_layers(name, api.layers)
        return api.Sequential([api.Input((28, 28, 1)), *hidden, api.layers.Dense(10)])

    with tempfile.TemporaryDirectory() as folder:
        settings = {"clients": 10, "eval_fraction": 0, "scaling": "standard"}
        history = tffrun.train(
            data=data,
            model=build,
            rounds=ROUNDS,
            out=folder,
            progress=False,
            **settings,
        ).history
    return statistics.median(row["seconds"] for row in history[WARM_UP:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    data = rng.integers(256, size=(3000, 28, 28, 1), dtype="u1"), np.arange(3000) % 10

    rows = []
    with tffrun.local(engine=arguments.engine):
        for name in arguments.models or ["logreg", "2nn", "cnn", "batch_norm", "lstm"]:
            pairs = [
                [seconds_a_round(api, name, data) for api in (tf_keras, keras)]
                for _ in range(arguments.repeats)
            ]
            two, three = np.median(pairs, 0)
            rows.append([name, two, three, three / two])
    print(
        tabulate.tabulate(
            rows, ["model", "Keras 2", "Keras 3", "ratio"], floatfmt=".3f"
        )
    )
    return int(any(row[-1] > LIMIT for row in rows))


if __name__ == "__main__":
    sys.exit(main())
