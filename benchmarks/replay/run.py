"""Checks and times a recording, on JAX's default device."""

import functools
import gzip
import importlib.util
import os
import pickle
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks.replay.recording import Recording
from tffrun.engines.compiled import placing, sizing
from tffrun.engines.compiled.compiler import Compiler
from tffrun.engines.compiled.launcher import DeviceLauncher, to_host
from tffrun.engines.compiled.store import Store

_TOLERANCE = 3e-2  # Of a total's length. ReLUs that round the other way give 1e-2.
_MOST_FOR_TORCH = 100  # Its loop takes as long for each client, so more are scaled.


def report(
    file: Path, names: Sequence[str] | None, cohorts: Sequence[int], rounds: int
) -> int:
    """Prints a table, and returns 1 if an answer is wrong."""
    recordings = pickle.loads(gzip.decompress(file.read_bytes()))
    if missing := set(names or ()) - recordings.keys():
        raise SystemExit(f"{file} has no recording of {min(missing)}.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # For PyTorch.
    placing.ask_for_exact_arithmetic()
    device, passed = jax.devices()[0], True
    print(f"JAX {jax.__version__} on {device.device_kind}. Seconds a round.\n")
    print("| Workload | Off by | Clients | Group | tffrun | PyTorch loop | Gain |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names or recordings:
        recording = recordings[name]
        error = _error(recording, device)
        passed &= error < _TOLERANCE
        compiler = Compiler(recording.lower, Store())
        for clients in cohorts:
            gpus = placing.gpus([device], slots=1)
            size = recording.group_size(compiler, device, gpus, clients).clients
            cohort = recording.cohort(clients)
            play = functools.partial(_play, recording, compiler, device, cohort, size)
            ours = _seconds(play, rounds)
            cells = [name, f"{error:.0e}", clients, size, f"{ours:.3f}", "", ""]
            if importlib.util.find_spec("torch"):
                theirs = _torch_seconds(name, recording, device, cohort, rounds)
                cells[-2:] = f"{theirs:.3f}", f"{theirs / ours:.1f}"
            print("", *cells, "", sep=" | ", flush=True)
    print("\nAll answers agree with the CPU's." if passed else "\nAn answer is WRONG.")
    return int(not passed)


def _play(
    recording: Recording,
    compiler: Compiler,
    device: jax.Device,
    cohort: Sequence[int],
    size: int,
) -> list[np.ndarray]:
    lanes = sizing.vectorised_lanes(size, on_cpu=device.platform == "cpu")
    launcher = DeviceLauncher(compiler, device)
    return to_host(recording.play(compiler, launcher, lanes, cohort, size))


def _error(recording: Recording, device: jax.Device) -> float:
    """Returns the largest relative error of a total."""
    compiler, count = Compiler(recording.lower, Store()), recording.clients
    with jax.default_matmul_precision("highest"):  # A GPU's default keeps 3 digits.
        totals = _play(recording, compiler, device, range(count), count)
    # A total that should be 0, such as that of attention's key bias, is all rounding.
    least = 1e-4 * max(np.linalg.norm(wanted) for wanted in recording.answer)
    errors = [
        np.linalg.norm(found - wanted) / max(np.linalg.norm(wanted), least)
        for found, wanted in zip(totals, recording.answer, strict=True)
    ]
    return float(np.max(errors))


def _torch_seconds(
    name: str,
    recording: Recording,
    device: jax.Device,
    cohort: Sequence[int],
    rounds: int,
) -> float:
    from benchmarks.replay import torch_loop

    some = cohort[:_MOST_FOR_TORCH]
    where = "cpu" if device.platform == "cpu" else "cuda"
    one_round = torch_loop.round_of(name, recording, some, where)
    return _seconds(one_round, rounds) * len(cohort) / len(some)


def _seconds(one_round: Callable[[], object], rounds: int) -> float:
    """Returns the median, after a round to warm up."""
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        one_round()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
