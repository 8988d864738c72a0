"""Searches a network's width and depth, and the clients' learning rate, on digits.

python examples/search.py                                # on a local worker
python examples/search.py --workers=gpu1:8000,gpu2:8000 --trials=20
"""

import argparse

import keras
import keras_tuner

import tffrun


class Perceptron(keras_tuner.HyperModel):
    def build(self, hp):
        width = hp.Int("width", 16, 256, sampling="log")
        hidden = [
            keras.layers.Dense(width, "relu") for _ in range(hp.Int("depth", 1, 3))
        ]
        return keras.Sequential(
            [keras.layers.Flatten(), *hidden, keras.layers.Dense(10)]
        )


parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawTextHelpFormatter
)
parser.add_argument("--workers")
parser.add_argument("--trials", type=int, default=6)
parser.add_argument("--rounds", type=int, default=20)
parser.add_argument("--out", default="runs/search")
arguments = parser.parse_args()

tuner = tffrun.Tuner(
    Perceptron(),
    search={"client_lr": "log:0.01:0.5"},
    objective="eval_accuracy",
    trials=arguments.trials,
    parallel_trials=2,
    data="digits",
    scaling="standard",
    rounds=arguments.rounds,
    out=arguments.out,
)
workers = arguments.workers
with tffrun.connect(workers) if workers else tffrun.local() as cluster:
    result = tuner.search(cluster)

for row in result.trials:
    print(row["trial"], row["status"], row.get("eval_accuracy", ""))
print(result)
