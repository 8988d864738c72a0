"""Workers that dial the driver."""

import contextlib
import logging
import time

import grpc

from tffrun import errors
from tffrun.driver.cluster import Cluster
from tffrun.driver.settings import Settings
from tffrun.launch import startup, tf_config
from tffrun.launch.connect import open_cluster
from tffrun.transport import network, ports
from tffrun.transport.credentials import find_token
from tffrun.transport.endpoint import Endpoint
from tffrun.transport.listener import Listener
from tffrun.transport.roster import Roster

_QUIET_SECONDS = 5.0

_log = logging.getLogger(__name__)


def listen(
    address: str,
    workers: int = 1,
    *,
    timeout: float = 60,
    heartbeat_timeout: float = 20,
    token: str | None = None,
    credentials: grpc.ServerCredentials | None = None,
    default_num_clients: int = 0,
    simulate_secure_sums: bool = False,
    rewrites: bool = True,
    xla: bool = False,
    seed: int | None = None,
    engine: str = "auto",
) -> Cluster:
    """Waits for `tffrun-worker --connect`, and makes those TFF's default context.

    Without a token, or certificates on the workers, only this host's are taken.

    Args:
        address: Where to listen, such as `0.0.0.0:9000` for every interface.
        workers: How many to wait for. The cluster is the first that many, by name.
        credentials: For TLS, as from `grpc.ssl_server_credentials`.

    The other arguments are those of `connect`.

    Raises:
        tffrun.Error: If the port cannot be opened, or too few workers dial in time.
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
    with contextlib.ExitStack() as owned:
        found = gather(
            address, workers, token, credentials, timeout, heartbeat_timeout, owned
        )
        startup.load_driver()
        return open_cluster(found, settings, owned.pop_all())


def gather(
    address: str,
    workers: int,
    token: str | None,
    tls: grpc.ServerCredentials | None,
    timeout: float,
    silence: float,
    owned: contextlib.ExitStack,
) -> list[Endpoint]:
    """Returns the workers that dial, whose links last until `owned` is closed."""
    if not isinstance(workers, int) or workers < 1:
        raise errors.Error(f"workers must be a positive number, not {workers!r}.")
    if not isinstance(tls, grpc.ServerCredentials | None):
        raise errors.Error(
            "A driver that listens is the server, so make its credentials with "
            "grpc.ssl_server_credentials."
        )
    host, port = tf_config.split_address(str(address))
    ports.check_can_bind(host, port, host, f"Give 0.0.0.0:{port}")
    address, roster = tf_config.join_address(host, port), Roster(workers)
    listener = Listener(roster, find_token(token), silence)
    network.start(listener.start(address, tls)).result()
    owned.callback(lambda: network.finish(listener.stop()))

    start, announced = time.monotonic(), False
    while not roster.is_complete:
        if (waited := time.monotonic() - start) > timeout:
            raise errors.Error(_too_few(address, timeout, roster, listener.refusals))
        if waited > _QUIET_SECONDS and not announced:
            _log.warning(
                "Waiting up to %g s for workers to dial %s: %d of %d have.",
                *(timeout, address, len(roster.sites), workers),
            )
            announced = True
        time.sleep(0.01)
    return [Endpoint(name, site=site) for name, site in roster.sites.items()]


def _too_few(address: str, timeout: float, roster: Roster, refusals: list[str]) -> str:
    names = list(roster.sites)
    return (
        f"{len(names)} of {roster.size} workers dialled {address} in {timeout:g} s"
        f"{': ' if names else ''}{', '.join(names)}. Start each with tffrun-worker "
        "--connect, and see its log, or raise the timeout."
    ) + "".join(f"\n  Turned away {refusal}" for refusal in refusals)
