"""Workers that are running already."""

import contextlib
import dataclasses
import functools
import secrets
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from tffrun import errors
from tffrun.driver.cluster import Cluster
from tffrun.driver.settings import Settings
from tffrun.driver.timing import Timing
from tffrun.launch import discovery, startup
from tffrun.transport import links, network, relay
from tffrun.transport.credentials import TOKEN_VARIABLE, find_token
from tffrun.transport.endpoint import Endpoint

# By the id of their context. Being here keeps no workers running.
_clusters: weakref.WeakValueDictionary[int, Cluster] = weakref.WeakValueDictionary()


def connect(
    workers: Any = None,
    *,
    timeout: float = 60,
    heartbeat_timeout: float = 20,
    token: str | None = None,
    credentials: grpc.ChannelCredentials | None = None,
    default_num_clients: int = 0,
    simulate_secure_sums: bool = False,
    rewrites: bool = True,
    xla: bool = False,
    seed: int | None = None,
    engine: str = "auto",
) -> Cluster:
    """Waits for running workers, and makes them TFF's default context.

    Args:
        workers: Addresses, as a list or with commas, or a TensorFlow
            `ClusterResolver`. By default those in TFFRUN_WORKERS, or else TF_CONFIG.
        timeout: Seconds to wait for workers to come up, or to come back.
        heartbeat_timeout: Seconds of silence after which a worker counts as lost.
        token: The workers' token. By default that in TFFRUN_TOKEN.
        credentials: For TLS, as from `grpc.ssl_channel_credentials`.
        default_num_clients: For computations whose argument has no clients.
        simulate_secure_sums: Whether to compute secure sums, in the clear.
        rewrites: Whether to speed graphs up. Turn it off to rule that out.
        xla: Whether `auto` compiles even where that is unlikely to pay.
        seed: Fixes the clients' unseeded draws, such as dropout. By default it is
            random. It never applies to the server's draws.
        engine: What runs the clients. `tensorflow` runs one at a time, op by op.
            `compiled` compiles their work, and raises if a pass over datasets cannot
            be. `auto` compiles where it can and where that pays.

    Raises:
        tffrun.Error: If a worker refuses the driver, or is not up in time.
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
    return open_cluster(discovery.find(workers, token, credentials), settings)


def open_cluster(
    workers: Sequence[Endpoint],
    settings: Settings,
    owned: contextlib.ExitStack | None = None,
) -> Cluster:
    """Waits for `workers`. Closing `owned` ends those that were started for this."""
    with contextlib.ExitStack() as resources:
        resources.push(owned or contextlib.ExitStack())
        opened = [links.Link(worker) for worker in workers]
        for link in opened:
            resources.callback(link.close)
        links.wait_for_all(opened, settings.timeout)
        startup.load_driver()
        cluster = Cluster(opened, settings, resources, has_workers=owned is not None)
        _clusters[id(cluster.context)] = cluster
        return cluster


def invitation(cluster: Cluster) -> tuple[Callable[[], Cluster], dict[str, str]]:
    """Returns how another process joins `cluster`: a call, and its environment."""
    endpoint = cluster.endpoints[0]
    if endpoint.site:
        token = secrets.token_urlsafe(32)
        relays = {
            each.address: network.start(relay.start(each.site, token)).result()
            for each in cluster.endpoints
            if each.site
        }
        through = functools.partial(_connect_to_relays, relays, cluster.settings)
        return through, {TOKEN_VARIABLE: token}
    if endpoint.tls:
        raise errors.Error(
            "TLS credentials cannot go to another process. In place of the cluster, "
            "pass a function that makes them and calls tffrun.connect."
        )
    options = dataclasses.asdict(cluster.settings)
    call = functools.partial(connect, cluster.addresses, **options)
    return call, {TOKEN_VARIABLE: endpoint.token or ""}


def _connect_to_relays(relays: dict[str, str], settings: Settings) -> Cluster:
    token = find_token()
    workers = [Endpoint(address, token, task=name) for name, address in relays.items()]
    return open_cluster(workers, settings)


@dataclasses.dataclass(frozen=True)
class ContextOnly:
    """Stands in for a cluster of which a program has kept only the context."""

    context: Any

    def client_data(self, client_data: Any = None) -> Any:
        from tffrun.driver.client_data import wrap

        if client_data is None:
            raise errors.Error("For data='workers', pass the cluster that holds it.")
        return wrap(client_data)

    def timings(self) -> list[Timing]:
        return []


def current_cluster() -> Cluster | ContextOnly | None:
    """The cluster whose context is this thread's, if there is one."""
    if "tffrun.driver.contexts" not in sys.modules:
        return None
    import tensorflow_federated as tff

    from tffrun.driver import contexts

    context = tff.framework.get_context_stack().current
    if not isinstance(context, contexts.SyncContext):
        return None
    return _clusters.get(id(context)) or ContextOnly(context)
