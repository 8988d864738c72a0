"""Trains for many rounds, with and without workers being killed, and compares.

Usage: python -m benchmarks.soak [--rounds=500]

It exits with 1 if the weights differ, or if memory or threads keep growing.
"""

import random
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
import psutil
from absl import flags
from tqdm import tqdm

from benchmarks.fleet import fleet, megabytes
from tffrun.commands import entry
from tffrun.launch import startup
from tffrun.launch.process import WorkerProcess

startup.load_driver()

import tensorflow as tf  # noqa: E402
import tensorflow_federated as tff  # noqa: E402

from benchmarks.speed import tff_program, workloads  # noqa: E402

_CACHE = "--cache_megabytes=32"  # Full well before the first measurement.
_MAX_GROWTH = 1.1

Usage = dict[str, float]


def main() -> None:
    values = flags.FlagValues()
    flags.DEFINE_integer("rounds", 500, "For each run.", 5, flag_values=values)
    entry.run(lambda _: _soak(values.rounds), values, __doc__)


def _soak(rounds: int) -> int:
    process = tff_program.fed_avg(workloads.WORKLOADS["2nn"])
    usage: dict[int, Usage] = {}
    with fleet(2, _CACHE) as (_, workers):
        start = process.initialize()

        def watch(number: int) -> None:
            if number in (rounds // 5, rounds):
                usage[number] = _usage(workers)

        clean = _train(process, start, rounds, watch)
    steady = _report("round", usage)

    with fleet(2, _CACHE) as (_, workers):
        killer = _Killer(workers)
        shaken = _train(process, start, rounds, killer.maybe_strike)
    same = all(map(np.array_equal, clean, shaken))
    print(
        f"After {killer.kills} kills, the weights are {'equal' if same else 'WRONG'}."
    )

    with fleet(1, _CACHE) as (_, workers):
        bounded = _report("computation", _load_many(workers))
    return 0 if steady and same and bounded else 1


def _train(
    process: tff.learning.templates.LearningProcess,
    state: tff.learning.templates.LearningAlgorithmState,
    rounds: int,
    after_round: Callable[[int], None],
) -> list[np.ndarray]:
    numbers = np.random.default_rng(0)

    def client() -> tf.data.Dataset:
        size = int(numbers.integers(5, 60))
        examples = numbers.random((size, 28, 28), "f4"), numbers.integers(0, 10, size)
        return (
            tf.data.Dataset.from_tensor_slices(examples).shuffle(60, seed=1).batch(10)
        )

    for number in tqdm(range(1, rounds + 1), leave=False, disable=None):
        cohort = [client() for _ in range(numbers.integers(2, 16))]
        state = process.next(state, cohort).state
        after_round(number)
    return list(process.get_model_weights(state).trainable)


class _Killer:
    """Now and then kills a worker at a random moment of the next round."""

    def __init__(self, workers: Sequence[WorkerProcess]) -> None:
        self.kills = 0
        self._workers = workers
        self._random = random.Random(0)

    def maybe_strike(self, _: int) -> None:
        if self._random.random() < 0.03:
            victim = self._random.choice(self._workers).process
            threading.Timer(self._random.uniform(0, 0.1), victim.kill).start()
            self.kills += 1


def _load_many(workers: Sequence[WorkerProcess]) -> dict[int, Usage]:
    """Runs 200 computations that differ in a constant of 1 MB."""
    usage = {}
    for number in tqdm(range(1, 201), leave=False, disable=None):
        _run_new_computation(np.random.default_rng(number).random(2**18, "f4"))
        if number in (100, 200):
            usage[number] = {"worker MB": megabytes(workers[0].process.pid)}
    return usage


def _run_new_computation(table: np.ndarray) -> None:
    kind = tff.SequenceType(np.int64)
    look_up = tff.tensorflow.computation(
        lambda keys: keys.reduce(0.0, lambda s, key: s + tf.gather(table, key)), kind
    )
    one_round = tff.federated_computation(
        lambda clients: tff.federated_map(look_up, clients),
        tff.FederatedType(kind, tff.CLIENTS),
    )
    assert one_round([tf.data.Dataset.range(1)]) == [table[0]]


def _usage(workers: Sequence[WorkerProcess]) -> Usage:
    time.sleep(0.5)  # The threads of the last round's calls end.
    usage = {}
    pids = {f"worker {i}": worker.process.pid for i, worker in enumerate(workers)}
    for name, pid in {"driver": None, **pids}.items():
        usage[f"{name} MB"] = megabytes(pid)
        usage[f"{name} threads"] = psutil.Process(pid).num_threads()
    return usage


def _report(unit: str, usage: dict[int, Usage]) -> bool:
    (first, early), (last, late) = usage.items()
    for name in early:
        print(
            f"{name}: {early[name]:.0f} at {unit} {first}, {late[name]:.0f} at {last} "
            f"({late[name] / early[name] - 1:+.1%})"
        )
    return all(late[name] <= _MAX_GROWTH * early[name] for name in early)


if __name__ == "__main__":
    main()
