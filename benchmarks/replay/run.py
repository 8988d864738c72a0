"""Checks and times a recording, on JAX's default device."""

import gzip
import pickle
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks.replay.recording import Recording
from tffrun.engines.compiled import placing, sizing
from tffrun.engines.compiled.compiler import Compiler
from tffrun.engines.compiled.mapping import Lanes
from tffrun.engines.compiled.store import Store

_TOLERANCE = 1e-2  # Of a total's length. One ReLU that rounds the other way nears it.


def report(
    file: Path, names: Sequence[str] | None, cohorts: Sequence[int], rounds: int
) -> int:
    """Prints a table, and returns 1 if an answer is wrong."""
    recordings = pickle.loads(gzip.decompress(file.read_bytes()))
    if missing := set(names or ()) - recordings.keys():
        raise SystemExit(f"{file} has no recording of {min(missing)}.")
    device, passed = jax.devices()[0], True
    print(f"JAX {jax.__version__} on {device.device_kind}. Seconds a round.\n")
    print("| Workload | Off by | Clients | Group | Vectorised | One at a time | Gain |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names or recordings:
        recording = recordings[name]
        error = _error(recording, device)
        passed &= error < _TOLERANCE
        compiler = Compiler(recording.lower, Store())
        for clients in cohorts:
            both = _lanes(recording, device, clients)
            fast, slow = (
                _seconds(recording, compiler, device, x, clients, rounds) for x in both
            )
            cells = (
                name,
                f"{error:.0e}",
                clients,
                both[0].width,
                f"{fast:.3f}",
                f"{slow:.3f}",
            )
            print("", *cells, f"{slow / fast:.1f}", "", sep=" | ", flush=True)
    print("\nAll answers agree with the CPU's." if passed else "\nAn answer is WRONG.")
    return int(not passed)


def _lanes(recording: Recording, device: jax.Device, clients: int) -> list[Lanes]:
    """Returns those that a worker would vectorise in, and a single one."""
    on_cpu = device.platform == "cpu"
    nbytes = sum(x.nbytes for x in recording.arguments if not isinstance(x, list))
    size = sizing.vectorised(nbytes, clients, 1, placing.free_bytes(device))
    return [sizing.vectorised_lanes(size, on_cpu=on_cpu), Lanes(1, False, on_cpu)]


def _error(recording: Recording, device: jax.Device) -> float:
    """Returns the largest relative error of a total, in either way of running."""
    errors = []
    with jax.default_matmul_precision("highest"):  # A GPU's default keeps 3 digits.
        compiler = Compiler(recording.lower, Store())
        for lanes in _lanes(recording, device, recording.clients):
            totals = recording.play(compiler, device, lanes, range(recording.clients))
            errors += [
                np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1)
                for found, wanted in zip(totals, recording.answer, strict=True)
            ]
    return float(np.max(errors))


def _seconds(
    recording: Recording,
    compiler: Compiler,
    device: jax.Device,
    lanes: Lanes,
    clients: int,
    rounds: int,
) -> float:
    cohort = recording.cohort(clients)
    recording.play(
        compiler, device, lanes, cohort[: max(lanes.width, recording.clients)]
    )
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        recording.play(compiler, device, lanes, cohort)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
