"""Attacks private runs with planted records, for a lower bound on their epsilon.

Usage: python -m benchmarks.privacy.audit [--planted=4000]

It follows Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run"
(2023). Each planted record is in the data or not by the toss of a coin, and moves a
weight of its own. The attacker guesses "in" for the highest weights and "out" for the
lowest. Under epsilon, a guess is right with a chance of at most e^eps / (1 + e^eps),
but for a term in delta that is left out here, which only favours the attacker.

Each run is then repeated with a tenth of the noise. It exits with 1 if the bound is
above the printed epsilon in the first run, or is not in the second.
"""

import argparse
import json
import sys
import tempfile

import keras
import numpy as np
import tabulate
from scipy import special, stats

import tffrun

CONFIDENCE, GUESSED_SHARES = 0.99, (0.01, 0.03, 0.1, 0.25)


def lower_bound(weights, is_in):
    order, bounds = np.argsort(weights), [0.0]
    for share in GUESSED_SHARES:
        each = int(share * len(weights))
        right = np.sum(~is_in[order[:each]]) + np.sum(is_in[order[-each:]])
        doubt = (1 - CONFIDENCE) / len(GUESSED_SHARES)
        bounds.append(special.logit(stats.beta.ppf(doubt, right, 2 * each - right + 1)))
    return max(bounds)


def attacked(cluster, planted, unit, **privacy):
    """Returns the printed epsilon, the noise multiplier and the bound."""
    is_in = np.random.default_rng().random(planted) < 0.5
    x = 10 * np.eye(planted, dtype=np.float32)[is_in]
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    if unit == "record":
        privacy |= {"clients": 4, "batch_size": 100, "client_lr": 1}
    else:
        privacy |= {"clients": len(x), "clients_per_round": len(x) // 2, "client_lr": 1}
    with tempfile.TemporaryDirectory() as out:
        result = tffrun.train(
            cluster,
            data=(x, np.zeros(len(x))),
            public_data=(np.ones((9, planted), np.float32), np.arange(9) + 0.5),
            model=keras.Sequential([keras.Input((planted,)), dense]),
            loss=lambda y, output: -output,
            task="regression",
            eval_fraction=0,
            rounds=6,
            dp_unit=unit,
            out=out,
            progress=False,
            **privacy,
        )
        settings = json.loads((result.out / "settings.json").read_text())["settings"]
    bound = lower_bound(result.model.get_weights()[-1].ravel(), is_in)
    return result.history[-1]["epsilon"], settings["dp_noise_multiplier"], bound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planted", type=int, default=4000)
    planted, rows = parser.parse_args().planted, []
    for engine in "tensorflow", "compiled":
        with tffrun.local(engine=engine) as cluster:
            for unit in "record", "client":
                printed, noise, bound = attacked(cluster, planted, unit, dp_epsilon=3)
                weak = attacked(cluster, planted, unit, dp_noise_multiplier=noise / 10)
                rows.append([unit, engine, printed, bound, weak[2]])
    header = ["unit", "engine", "printed", "bound", "bound with a tenth of the noise"]
    print(tabulate.tabulate(rows, header, floatfmt=".2f"))
    return int(not all(bound <= printed < weak for *_, printed, bound, weak in rows))


if __name__ == "__main__":
    sys.exit(main())
