"""Workers on this machine."""

import contextlib

from tffrun import errors
from tffrun.driver.cluster import Cluster
from tffrun.driver.settings import Settings
from tffrun.launch import startup
from tffrun.launch.connect import open_cluster
from tffrun.launch.process import WorkerProcess
from tffrun.transport import ports
from tffrun.transport.endpoint import Endpoint


def local(
    workers: int = 1,
    *,
    device: str = "auto",
    timeout: float = 60,
    heartbeat_timeout: float = 20,
    default_num_clients: int = 0,
    simulate_secure_sums: bool = False,
    rewrites: bool = True,
    xla: bool = False,
    seed: int | None = None,
    engine: str = "auto",
) -> Cluster:
    """Starts workers on this machine, and makes them TFF's default context.

    Only this user can reach them.
    They end with this process, even if it is killed, and one that dies is restarted.

    Args:
        workers: How many. They share the cores, and each takes a GPU in turn.
        device: `auto`, `cpu`, `gpu`, `gpu:N` or `xla_cpu`.

    The other arguments are those of `connect`.
    """
    if not isinstance(workers, int) or workers < 1:
        raise errors.Error(
            f"workers must be a positive number, not {workers!r}. For workers that "
            "are running already, use tffrun.connect."
        )
    startup.parse_device(device)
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
    with contextlib.ExitStack() as owned:
        folder, processes = owned.enter_context(ports.private_folder()), []
        for index in range(workers):
            flags = [f"--socket={folder}/worker-{index}", f"--device={device}"]
            processes.append(WorkerProcess([*flags, f"--share={index}/{workers}"]))
            owned.callback(processes[-1].stop)
        startup.load_driver()  # While the workers load theirs.
        found = [Endpoint(each.address(max(timeout, 60))) for each in processes]
        return open_cluster(found, settings, owned.pop_all())
