"""Times a step of DP-SGD beside a plain one, and beside Opacus's.

Usage: python -m benchmarks.privacy.steps [--peers_python=.venv-peers/bin/python]

One client of Fashion-MNIST trains on one core. A step's time is that of a warm round
over its steps, so it includes drawing the batches. It exits with 1 if, at the largest
batch size, DP-SGD takes over 3 times a plain step, or longer than Opacus.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import tabulate

import tffrun
from benchmarks.speed import fashion_mnist

LIMIT, STEPS, ROUNDS = 3, 50, 7


def ours(cluster, data, model, batch_size, **privacy):
    with tempfile.TemporaryDirectory() as out:
        history = tffrun.train(
            cluster,
            data=data,
            model=model,
            batch_size=batch_size,
            clients=1,
            rounds=ROUNDS,
            eval_fraction=0,
            task="classification",
            out=out,
            progress=False,
            **privacy,
        ).history
    return statistics.median(r["seconds"] for r in history[2:]) / STEPS


def of_opacus(python, model, batch_size):
    script = Path(__file__).with_name("on_opacus.py")
    command = [python, script, model, str(batch_size)]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers_python", help="One that has torch and opacus.")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[20, 64, 256])
    parser.add_argument("--engine", default="auto")
    flags = parser.parse_args()
    examples = fashion_mnist.read()
    private = {"dp_unit": "record", "dp_noise_multiplier": 1}

    rows, is_slow = [], False
    with tffrun.local(device="cpu", engine=flags.engine) as cluster:
        for model in "2nn", "cnn":
            for size in flags.batch_sizes:
                data = examples.images[: STEPS * size], examples.labels[: STEPS * size]
                plain = ours(cluster, data, model, size)
                noisy = ours(cluster, data, model, size, **private)
                theirs = {}
                if flags.peers_python:
                    theirs = of_opacus(flags.peers_python, model, size)
                times = [1000 * each for each in (plain, noisy, *theirs.values())]
                rows.append([model, size, noisy / plain, *times])
            is_slow |= noisy > min([LIMIT * plain, *theirs.values()])
    header = ["model", "batch", "ratio", "plain ms", "DP-SGD ms"]
    print(tabulate.tabulate(rows, [*header, *theirs], floatfmt=".2f"))
    return int(is_slow)


if __name__ == "__main__":
    sys.exit(main())
