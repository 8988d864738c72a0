"""Compares `tffrun-train` on a small population and on a large one.

Usage: python -m benchmarks.population [--formats=client_data,npz,parquet]

Each run is a process of its own with a local worker, and has 100 clients of 10 records
a round. The time is from its start to its first row of metrics, and the memory is the
driver's peak over the whole run. Linux only.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import flags

from tffrun import errors
from tffrun.commands import entry

_RECORDS, _FEATURES, _COHORT, _ROUNDS = 10, 20, 100, 5
_CLIENTS_VARIABLE = "POPULATION_CLIENTS"
_FORMATS = ("client_data", "npz", "parquet")


def main() -> None:
    values = flags.FlagValues()
    flags.DEFINE_list("formats", _FORMATS[0], ", ".join(_FORMATS), flag_values=values)
    flags.DEFINE_integer("small", 5_000, "Clients.", _COHORT, flag_values=values)
    flags.DEFINE_integer("large", 500_000, "Clients.", _COHORT, flag_values=values)
    entry.run(lambda _: _compare(values), values, __doc__)


def client_data() -> Any:
    """Makes a client's records from its id, so that the data itself takes no memory."""
    import tensorflow as tf
    import tensorflow_federated as tff

    def dataset(client: str) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(_records(_RECORDS, int(client)))

    ids = list(map(str, range(int(os.environ[_CLIENTS_VARIABLE]))))
    return tff.simulation.datasets.ClientData.from_clients_and_tf_fn(ids, dataset)


def _records(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(seed).standard_normal((count, _FEATURES), np.float32)
    return x, (x[:, 0] > 0).astype(np.int32)


def _compare(values: flags.FlagValues) -> None:
    if unknown := set(values.formats) - set(_FORMATS):
        raise errors.Error(f"--formats takes {', '.join(_FORMATS)}, not {unknown}.")
    print("| Data | Clients | First round | Driver's memory | A later round |")
    print("|---|---|---|---|---|")
    for kind in values.formats:
        results = []
        for clients in (values.small, values.large):
            with tempfile.TemporaryDirectory() as folder:
                results.append(_measure(kind, clients, Path(folder)))
            row = "| {} | {:,} | {:.1f} s | {:.0f} MB | {:.2f} s |"
            print(row.format(kind, clients, *results[-1]), flush=True)
        ratios = np.divide(results[1], results[0])
        print("| {} | ratio | {:.2f} | {:.2f} | {:.2f} |".format(kind, *ratios))


def _data_flags(kind: str, clients: int, folder: Path) -> list[str]:
    if kind == "client_data":
        return ["--data=benchmarks.population:client_data"]
    path = folder / f"data.{kind}"
    x, y = _records(clients * _RECORDS, seed=0)
    owners = np.arange(clients).repeat(_RECORDS)
    if kind == "npz":
        np.savez(path, x=x, y=y, client=owners)
    else:
        table = pd.DataFrame(x).add_prefix("x").assign(y=y, client=owners)
        table.to_parquet(path, row_group_size=2000)
    return [f"--data={path}", "--client_column=client"]


def _measure(kind: str, clients: int, folder: Path) -> tuple[float, float, float]:
    """The seconds to the first round, the megabytes, and a later round's seconds."""
    metrics, log = folder / "run/metrics.csv", folder / "log"
    command = [sys.executable, "-c", "from tffrun.commands.train import main; main()"]
    command += [*_data_flags(kind, clients, folder), f"--out={metrics.parent}"]
    command += [f"--clients_per_round={_COHORT}", f"--rounds={_ROUNDS}"]
    environment = os.environ | {
        _CLIENTS_VARIABLE: str(clients),
        "XDG_CACHE_HOME": str(folder),  # No run finds what another has compiled.
    }
    start = time.perf_counter()
    first_round = megabytes = 0.0
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as run,
    ):
        while run.poll() is None:
            with contextlib.suppress(FileNotFoundError):
                status = Path(f"/proc/{run.pid}/status").read_text()
                if peak := re.search(r"VmHWM:\s*(\d+)", status):
                    megabytes = int(peak[1]) * 1024 / 1e6
                if not first_round and metrics.read_text().count("\n") > 1:
                    first_round = time.perf_counter() - start
            time.sleep(0.05)
    if run.returncode:
        raise errors.Error(f"tffrun-train failed:\n{log.read_text()}")
    return first_round, megabytes, pd.read_csv(metrics).seconds[1:].median()


if __name__ == "__main__":
    main()
