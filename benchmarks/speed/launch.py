"""Runs an entry in a process of its own, and leaves nothing of it running."""

import contextlib
import dataclasses
import functools
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.speed.job import WAYS, Job, Measurement, load_measurements
from tffrun import errors

_REPOSITORY = Path(__file__).parents[2]
_ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
_ON_STOCK = ("same", "fresh", "ids")
_TORCHRUN = (
    *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
    "--nproc-per-node=2",
)
_LOOPBACK_ONLY = (
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """How to start a module of `entries`. A peer needs the peers' environment."""

    module: str
    ways: tuple[str, ...] = ("same",)
    is_peer: bool = False
    launcher: tuple[str, ...] = ()
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


ENTRIES = {
    "stock": Entry("on_stock", _ON_STOCK, environment=_ON_CPU),
    "stock_iterator": Entry("on_stock", _ON_STOCK, environment=_ON_CPU),
    "flower": Entry("on_flower", is_peer=True, environment=_ON_CPU),
    "pfl": Entry("on_pfl", is_peer=True, launcher=_TORCHRUN, environment=_ON_CPU),
    "tffrun": Entry("on_tffrun", WAYS),
    "tffrun_tensorflow": Entry("on_tffrun"),
    "by_hand_jax": Entry("by_hand_jax", environment=_ON_CPU),
    "by_hand": Entry("by_hand", environment=_ON_CPU | {"TF_ENABLE_ONEDNN_OPTS": "1"}),
}


def run(job: Job, peers_python: str | None) -> list[Measurement]:
    """Returns the entry's measurements, or raises with the end of its output."""
    entry = ENTRIES[job.entry]
    with tempfile.TemporaryDirectory(prefix="speed") as scratch:
        results, log = Path(scratch, "results"), Path(scratch, "log")
        python = [sys.executable]
        # So that tffrun finds nothing compiled already.
        environment = {**os.environ, **entry.environment, "XDG_CACHE_HOME": scratch}
        if entry.is_peer:
            python = [*_loopback_only(), peers_python]
            environment |= _keep_to_this_host(Path(scratch))
        command = [*python, *entry.launcher, "-m", "benchmarks.speed.entries"]
        command += [entry.module, job.to_json(), str(results)]

        if status := _run_as_group(command, environment, log):
            ending = "\n".join(log.read_text(errors="replace").splitlines()[-60:])
            raise errors.Error(f"{job.entry} exited with status {status}:\n{ending}")
        return load_measurements(results)


def _run_as_group(command: list[str], environment: dict[str, str], log: Path) -> int:
    """Stock's worker outlives its parent, so it gets no pipe and its group is ended."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=_REPOSITORY,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return process.wait()
    except KeyboardInterrupt:
        # torchrun's children are outside the group, so let it end them.
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=5)
        raise
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _keep_to_this_host(home: Path) -> dict[str, str]:
    """Returns an environment in which the peers have no reason to call out."""
    # Without this file, Ray asks the clouds' metadata services where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then listens on loopback.
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


@functools.cache
def _loopback_only() -> tuple[str, ...]:
    """Returns a command prefix that cuts off the network, where the host allows it."""
    try:
        subprocess.run([*_LOOPBACK_ONLY, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        print("No network namespace could be made, so the peers run without one.")
        return ()
    return _LOOPBACK_ONLY
