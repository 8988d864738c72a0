"""Finds the workers that a user means."""

import collections
import os
from collections.abc import Iterable
from typing import Any

from tffrun import errors
from tffrun.launch import tf_config
from tffrun.transport import ports
from tffrun.transport.credentials import Credentials
from tffrun.transport.endpoint import Endpoint

WORKERS_VARIABLE = "TFFRUN_WORKERS"


def find(workers: Any, own: Credentials | None = None) -> list[Endpoint]:
    """Returns the endpoints for `connect`'s arguments."""
    named = _addresses(workers)
    if not named:
        raise errors.Error(
            "No workers are named. List their addresses, such as gpu1:8000,gpu2:8000, "
            f"or set {WORKERS_VARIABLE} or TF_CONFIG."
        )
    ((address, count),) = collections.Counter(a for a, _ in named).most_common(1)
    if count > 1:
        raise errors.Error(f"The worker {address} is listed twice.")

    def credentials_for(address: str) -> Credentials:
        if address.startswith(ports.SOCKET):  # Its permissions guard it.
            return Credentials()
        tf_config.split_address(address)
        return own or Credentials()

    return [
        Endpoint(address, credentials_for(address), task) for address, task in named
    ]


def _addresses(workers: Any) -> list[tuple[str, str]]:
    if workers is None:
        workers = os.environ.get(WORKERS_VARIABLE) or None
    if workers is None:
        config = tf_config.from_environment()
        return [(task.address, task.name) for task in config.workers] if config else []
    if hasattr(workers, "cluster_spec"):
        spec = workers.cluster_spec()
        indices = spec.task_indices("worker") if "worker" in spec.jobs else []
        return [(spec.task_address("worker", i), f"worker {i}") for i in indices]
    if isinstance(workers, str):
        workers = workers.split(",")
    if not isinstance(workers, Iterable):
        raise TypeError(
            f"workers must be addresses or a ClusterResolver, not {workers!r}. To "
            "start workers on this machine, use tffrun.local."
        )
    return [(address.strip(), "") for address in workers if address.strip()]
