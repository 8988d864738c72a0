"""Workers that Ray places and restarts."""

import contextlib
import functools
import secrets
from typing import Any

from tffrun import errors
from tffrun.driver.cluster import Cluster
from tffrun.driver.settings import Settings
from tffrun.launch import startup, tf_config
from tffrun.launch.connect import open_cluster
from tffrun.launch.process import WorkerProcess
from tffrun.transport.connection import Unreachable
from tffrun.transport.credentials import Credentials
from tffrun.transport.endpoint import Endpoint

_ASK_SECONDS = 2


def on_ray(
    workers: int = 1,
    *,
    gpus_per_worker: float = 0,
    cpus_per_worker: int = 1,
    timeout: float = 60,
    heartbeat_timeout: float = 20,
    default_num_clients: int = 0,
    simulate_secure_sums: bool = False,
    rewrites: bool = True,
    xla: bool = False,
    seed: int | None = None,
    engine: str = "auto",
) -> Cluster:
    """Starts workers on the Ray cluster that `ray.init` joined.

    They get a fresh token, and end with this process. Each Ray node needs tffrun.

    Args:
        workers: How many.
        gpus_per_worker: GPUs that Ray reserves for each. With 0 they use the CPU.
        cpus_per_worker: Cores that Ray reserves for each.

    The other arguments are those of `connect`.
    """
    settings = Settings(
        timeout,
        heartbeat_timeout,
        default_num_clients,
        simulate_secure_sums,
        rewrites,
        xla,
        seed,
        engine,
    )
    if workers < 1 or cpus_per_worker < 1:
        raise errors.Error("workers and cpus_per_worker must be at least 1.")
    try:
        import ray
    except ImportError:
        raise errors.Error("on_ray needs tffrun's `ray` extra.") from None
    if not ray.is_initialized():
        raise errors.Error("Call ray.init() first, to join or start a Ray cluster.")

    token = secrets.token_urlsafe(32)
    flags = ["--device=gpu"]
    if not gpus_per_worker:
        flags = [
            "--device=cpu",
            f"--max_concurrent_computation_calls={cpus_per_worker}",
        ]
    host_class = ray.remote(
        num_cpus=cpus_per_worker, num_gpus=gpus_per_worker, max_restarts=-1
    )(_Host)
    with contextlib.ExitStack() as owned:
        found = []
        for index in range(workers):
            host = host_class.remote(flags, token)
            owned.callback(_dismiss, host)
            locate = functools.partial(_locate, host)
            found.append(Endpoint("Ray", Credentials(token), f"worker {index}", locate))
        startup.load_driver()  # While the workers load theirs.
        return open_cluster(found, settings, owned.pop_all())


class _Host:
    """The Ray actor. Its worker ends with it, and Ray then places another."""

    def __init__(self, flags: list[str], token: str) -> None:
        self._worker = WorkerProcess(flags, token)

    def address(self) -> str | None:
        """Returns None until the worker serves. Ray would log an exception."""
        import ray

        try:
            _, port = tf_config.split_address(self._worker.address(_ASK_SECONDS))
        except errors.Error:
            return None
        return tf_config.join_address(ray.util.get_node_ip_address(), port)


def _locate(host: Any) -> str:
    import ray

    if not ray.is_initialized():  # Asking would start a new Ray.
        raise Unreachable("Ray was shut down", is_final=True)
    try:
        address = ray.get(host.address.remote(), timeout=2 * _ASK_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise Unreachable("Ray has not placed it: are CPUs and GPUs free?") from None
    except ray.exceptions.RayError as error:
        raise Unreachable(str(error).strip().splitlines()[-1]) from None
    if address is None:
        raise Unreachable("it is starting, or else Ray's log says why it cannot")
    return address


def _dismiss(host: Any) -> None:
    import ray

    if ray.is_initialized():
        ray.kill(host)
