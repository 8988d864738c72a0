"""Workers that are running already."""

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from tffrun import errors
from tffrun.driver.cluster import Cluster
from tffrun.driver.settings import Settings
from tffrun.driver.timing import Timing
from tffrun.launch import discovery, startup
from tffrun.transport import links, network, ports, relay
from tffrun.transport.credential_files import TOKEN_VARIABLE, Certificates, find_token
from tffrun.transport.credentials import Credentials
from tffrun.transport.endpoint import Endpoint

# By the id of their context. Being here keeps no workers running.
_clusters: weakref.WeakValueDictionary[int, Cluster] = weakref.WeakValueDictionary()


def connect(
    workers: Any = None,
    *,
    quorum: int | None = None,
    timeout: float = 60,
    heartbeat_timeout: float = 20,
    token: str | None = None,
    credentials: Certificates | grpc.ChannelCredentials | None = None,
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
        quorum: How many of the workers must be there, if not all. `tffrun.train` then
            goes on without a site that is lost. Any other call that needs it raises.
        timeout: Seconds to wait for workers to come up, or to come back.
        heartbeat_timeout: Seconds of silence after which a worker counts as lost.
        token: The workers' token, which also encrypts. By default that in TFFRUN_TOKEN.
        credentials: A `tffrun.Certificates`, or gRPC's own for a channel.
        default_num_clients: For computations whose argument has no clients.
        simulate_secure_sums: Whether to compute secure sums in the clear where sites
            cannot mask them.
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
        quorum,
    )
    found = discovery.find(workers, Credentials.of(find_token(token), credentials))
    settings.check_quorum(len(found))
    return open_cluster(found, settings)


def channel(
    address: str, *, token: str | None = None, credentials: Certificates | None = None
) -> grpc.Channel:
    """Returns a gRPC channel to a worker, for TFF's `RemoteExecutor` or a health check.

    The keywords are those of `connect`.
    """
    own = Credentials.of(find_token(token), credentials)
    own = discovery.find([address], own)[0].credentials
    tls, options = own.for_dialling()
    options += [(f"grpc.max_{way}_message_length", -1) for way in ("send", "receive")]
    options.append(("grpc.enable_http_proxy", 0))
    if tls is None:
        return grpc.insecure_channel(address, options)
    if metadata := own.metadata():
        each_call = grpc.metadata_call_credentials(lambda _, add: add(metadata, None))
        tls = grpc.composite_channel_credentials(tls, each_call)
    return grpc.secure_channel(address, tls, options)


def open_cluster(
    workers: Sequence[Endpoint],
    settings: Settings,
    owned: contextlib.ExitStack | None = None,
    joined: Callable[[], list[Endpoint]] = list,
) -> Cluster:
    """Waits for `workers`.

    Args:
        owned: Closing it ends those that were started for this.
        joined: Lists the workers, if more may come.
    """
    with contextlib.ExitStack() as resources:
        resources.push(owned or contextlib.ExitStack())
        opened = [links.Link(worker) for worker in workers]
        resources.callback(links.close, opened)
        links.wait_for(opened, settings.timeout, settings.quorum)
        startup.load_driver()
        cluster = Cluster(
            opened, settings, resources, joined, has_workers=owned is not None
        )
        _clusters[id(cluster.context)] = cluster
        return cluster


@contextlib.contextmanager
def invitation(
    cluster: Cluster,
) -> Iterator[tuple[Callable[[], Cluster], dict[str, str]]]:
    """Yields how another process joins `cluster`: a call, and its environment."""
    with ports.private_folder() as folder:
        workers = []
        for index, each in enumerate(cluster.endpoints):
            if each.site:
                address = f"{ports.SOCKET}{folder}/site-{index}"
                network.start(relay.start(each.site, address)).result()
                workers.append(Endpoint(address, task=each.address))
            else:
                workers.append(Endpoint(each.address, task=each.task))
        own = cluster.endpoints[0].credentials
        if own.custom or own.pair or own.ca is not None:
            raise errors.Error(
                "TLS credentials cannot go to another process. In place of the "
                "cluster, pass a function that makes them and calls tffrun.connect."
            )
        call = functools.partial(_join, workers, cluster.settings)
        yield call, {TOKEN_VARIABLE: own.token or ""}


def _join(workers: list[Endpoint], settings: Settings) -> Cluster:
    own = Credentials(find_token())
    return open_cluster(
        [dataclasses.replace(each, credentials=own) for each in workers], settings
    )


@dataclasses.dataclass(frozen=True)
class ContextOnly:
    """Stands in for a cluster of which a program has kept only the context."""

    context: Any

    def client_data(self, client_data: Any) -> Any:
        from tffrun.driver.client_data import wrap

        return wrap(client_data)

    def holders(self) -> Any:
        raise errors.Error("For data='workers', pass the cluster that holds it.")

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
