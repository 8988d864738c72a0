"""Workers that dial the driver."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence

import grpc

from tffrun import errors
from tffrun.driver.cluster import Cluster
from tffrun.driver.settings import Settings
from tffrun.launch import startup, tf_config
from tffrun.launch.connect import open_cluster
from tffrun.transport import links, members, network, ports
from tffrun.transport.credential_files import Certificates, find_token
from tffrun.transport.credentials import Credentials
from tffrun.transport.endpoint import Endpoint
from tffrun.transport.listener import Listener
from tffrun.transport.members import Members

_QUIET_SECONDS = 5.0

_log = logging.getLogger(__name__)


def listen(
    address: str,
    workers: int | None = None,
    *,
    sites: Sequence[str] | str = (),
    quorum: int | None = None,
    timeout: float = 60,
    heartbeat_timeout: float = 20,
    token: str | None = None,
    credentials: Certificates | grpc.ServerCredentials | None = None,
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
        workers: How many to wait for. By default all of `sites`, or all others in the
            roster, or else one.
        sites: The names of those that may join.
        credentials: A `tffrun.Certificates`, or gRPC's own for a server.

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
        quorum,
    )
    if not isinstance(credentials, Certificates | grpc.ServerCredentials | None):
        raise errors.Error(
            "A driver that listens is the server, so its credentials are a "
            "tffrun.Certificates, or come from grpc.ssl_server_credentials."
        )
    own = Credentials.of(find_token(token), credentials)
    expected = expecting(workers, sites, own)
    settings.check_quorum(expected.size)
    with contextlib.ExitStack() as owned:
        joined = gather(
            address, expected, own, timeout, heartbeat_timeout, owned, quorum
        )
        startup.load_driver()
        return open_cluster(joined(), settings, owned.pop_all(), joined)


def expecting(
    count: int | None, sites: Sequence[str] | str, own: Credentials
) -> Members:
    """Settles how many sites to wait for, and which may join."""
    if count is not None and (not isinstance(count, int) or count < 1):
        raise errors.Error(
            f"workers must be a positive number, not {count!r}. Names go in sites."
        )
    listed = sites.split(",") if isinstance(sites, str) else sites
    names, roster = sorted({name.strip() for name in listed}), own.roster()
    for name in names:
        members.check_name(name)
    is_roster_alone = roster and len(roster) + 1 >= len(own.trusted())
    if is_roster_alone and (unknown := [name for name in names if name not in roster]):
        raise errors.Error(
            f"--sites names {', '.join(unknown)}, but the roster's sites are "
            f"{', '.join(roster)}."
        )
    if names and (count or 0) > len(names):
        raise errors.Error(f"--wait_for={count}, but --sites names only {len(names)}.")
    return Members(count or len(names or roster) or 1, names)


def gather(
    address: str,
    expected: Members,
    own: Credentials,
    timeout: float,
    silence: float,
    owned: contextlib.ExitStack,
    quorum: int | None = None,
) -> Callable[[], list[Endpoint]]:
    """Waits for the workers, and returns a function that lists those that have joined.

    Their links last until `owned` is closed.
    """
    host, port = tf_config.split_address(str(address))
    ports.check_can_bind(host, port, host, f"Give 0.0.0.0:{port}")
    address = tf_config.join_address(host, port)
    listener = Listener(expected, own, silence)
    network.start(listener.start(address)).result()
    owned.callback(lambda: network.finish(listener.stop()))

    own.say_roster()

    def progress() -> str:
        here = list(expected.sites)
        awaited = [name for name in expected.names or own.roster() if name not in here]
        return (
            f"{len(here)} of {expected.size} workers dialled {address} in "
            f"{min(time.monotonic() - start, timeout):.0f} s"
            f"{': ' if here else ''}{', '.join(here)}."
        ) + (f" Missing: {', '.join(awaited)}." if awaited else "")

    arrivals = links.Arrivals(quorum, timeout)
    start, announced = time.monotonic(), False
    while not expected.has_begun:
        waited = time.monotonic() - start
        if arrivals.are_enough(len(expected.sites)):
            network.start(expected.begin()).result()
            _log.warning(
                "%s That is a quorum, and the others can join later.", progress()
            )
        elif waited > timeout:
            raise errors.Error(
                f"{progress()} Start each with tffrun-worker --connect, and see its "
                "log, or raise the timeout."
                + "".join(
                    f"\n  Turned away {each}" for each in listener.refusals.lately
                )
            )
        elif waited > _QUIET_SECONDS and not announced:
            _log.warning("%s Waiting up to %g s.", progress(), timeout)
            announced = True
        time.sleep(0.01)
    return lambda: [Endpoint(name, site=site) for name, site in expected.sites.items()]
