"""Runs the largest values that tffrun is meant for, with default settings.

Usage: python -m benchmarks.sizes dataset|model|tensor

`model` and `tensor` need about 20 GB of memory. Linux only.
"""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from absl import flags

import tffrun
from tffrun import errors
from tffrun.commands import entry


def main() -> None:
    entry.run(_run, flags.FlagValues(), __doc__, takes_arguments=True)


def _run(arguments: list[str]) -> None:
    cases: dict[str, Callable[[], Callable[[], None]]] = {
        "dataset": _dataset_of_150_megabytes,
        "model": lambda: _broadcast_and_average([62_500_000] * 10),  # 2.5 GB
        "tensor": lambda: _broadcast_and_average([550_000_000]),  # 2.2 GB
    }
    if len(arguments) != 1 or arguments[0] not in cases:
        raise errors.Error(f"Name one of {', '.join(cases)}.")
    with tffrun.local():
        one_round = cases[arguments[0]]()
        start = time.perf_counter()
        one_round()
        seconds = time.perf_counter() - start
        (worker,) = psutil.Process().children()
        print(
            f"{arguments[0]}: {seconds:.1f} s; peak memory {_peak('self'):.2f} GB on "
            f"the driver, {_peak(worker.pid):.2f} GB on the worker"
        )


def _dataset_of_150_megabytes() -> Callable[[], None]:
    import tensorflow as tf
    import tensorflow_federated as tff

    rows = np.random.default_rng(0).integers(0, 255, (150, 1_000_000), np.uint8)
    kind = tff.SequenceType(tff.TensorType(np.uint8, [1_000_000]))
    add_up = tff.tensorflow.computation(
        lambda data: data.reduce(0, lambda s, row: s + tf.cast(row[-1], tf.int32)), kind
    )
    computation = tff.federated_computation(
        lambda clients: tff.federated_sum(tff.federated_map(add_up, clients)),
        tff.FederatedType(kind, tff.CLIENTS),
    )

    def one_round() -> None:
        dataset = tf.data.Dataset.from_tensor_slices(rows)
        assert computation([dataset]) == rows[:, -1].sum()

    return one_round


def averaging(sizes: list[int]) -> Callable[..., Any]:
    """Returns a round in which each client adds its own number to the weights."""
    import tensorflow_federated as tff

    kind = tff.to_type([tff.TensorType(np.float32, [size]) for size in sizes])
    shift = tff.tensorflow.computation(
        lambda weights, step: [weight + step for weight in weights], kind, np.float32
    )
    return tff.federated_computation(
        lambda weights, steps: tff.federated_mean(
            tff.federated_map(shift, (tff.federated_broadcast(weights), steps))
        ),
        tff.FederatedType(kind, tff.SERVER),
        tff.FederatedType(np.float32, tff.CLIENTS),
    )


def _broadcast_and_average(sizes: list[int]) -> Callable[[], None]:
    computation = averaging(sizes)
    weights = [np.full(size, layer, np.float32) for layer, size in enumerate(sizes)]

    def one_round() -> None:
        for layer, mean in enumerate(computation(weights, [1.0, 3.0])):
            assert mean.min() == mean.max() == layer + 2

    return one_round


def _peak(process: int | str) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9


if __name__ == "__main__":
    main()
