"""A driver's view of its workers."""

import collections
import contextlib
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import grpc

from tffrun import errors
from tffrun.driver import status
from tffrun.driver.settings import Settings
from tffrun.driver.timing import Timing
from tffrun.launch import discovery, startup
from tffrun.transport import links
from tffrun.transport.connection import Unreachable
from tffrun.transport.endpoint import Endpoint

if TYPE_CHECKING:
    from tffrun.driver.client_data import WorkerClientData

_TIMINGS_KEPT = 1000


class Cluster:
    """Workers that run TFF computations. Get one from `connect`, `local` or `on_ray`.

    It is TFF's default context, on the thread that made it, until it is closed.

    Attributes:
        context: For `tff.framework.get_context_stack().install`, on other threads.
        async_context: In which a call returns an awaitable, so several run at once.
        executor_factory: For a `tff.framework.SyncExecutionContext` of your own.
    """

    def __init__(
        self,
        workers: Sequence[Endpoint],
        settings: Settings,
        owned: contextlib.ExitStack | None = None,
    ) -> None:
        with contextlib.ExitStack() as resources:
            resources.push(owned or contextlib.ExitStack())
            self._links = [links.Link(worker) for worker in workers]
            for link in self._links:
                resources.callback(link.close)
            links.wait_for_all(self._links, settings.timeout)
            startup.load_driver()
            from tffrun.driver import contexts, defaults, executor

            self._timings: collections.deque[Timing]
            self._timings = collections.deque(maxlen=_TIMINGS_KEPT)
            self._settings = settings
            self.executor_factory = executor.ExecutorFactory(
                self._links, settings, self._timings.append
            )
            self.context = contexts.SyncContext(self.executor_factory)
            self.async_context = contexts.async_context(self.executor_factory)
            # A program may keep only a context, and each of those holds the factory.
            self._release = weakref.finalize(
                self.executor_factory, resources.pop_all().close
            )
        self._restore = defaults.install(self.context, self._release, owned is not None)

    @property
    def addresses(self) -> list[str]:
        return [link.endpoint.address for link in self._links]

    def status(self) -> list[status.WorkerStatus]:
        """Asks each worker for its devices, versions, load and cache."""
        return status.ask([link.endpoint for link in self._links], links.PROBE_SECONDS)

    def timings(self) -> list[Timing]:
        """Returns where the time went in the last 1,000 calls, the newest last."""
        return list(self._timings)

    def client_data(self) -> "WorkerClientData":
        """Returns the clients that workers offer with `tffrun-worker --data`."""
        from tffrun.driver import client_data

        descriptions = {}
        for endpoint in (link.endpoint for link in self._links):
            try:
                answer = status.describe(endpoint, self._settings.heartbeat_timeout)
            except Unreachable as problem:
                raise errors.Error(
                    f"Cannot ask {endpoint} for its clients: {problem}"
                ) from None
            descriptions[endpoint.address] = answer
        return client_data.gather(descriptions)

    def close(self) -> None:
        """Restores the default context, and ends any workers started for it."""
        self._release()
        self._restore()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not self._release.alive:
            return "<closed tffrun.Cluster>"
        return status.as_text(self.status())

    def _repr_html_(self) -> str | None:
        return status.as_html(self.status()) if self._release.alive else None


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
        xla: Whether to compile training steps with XLA, which is meant for GPUs.

    Raises:
        tffrun.Error: If a worker refuses the driver, or is not up in time.
    """
    startup.require_driver_python()
    settings = Settings(
        timeout,
        heartbeat_timeout,
        default_num_clients,
        simulate_secure_sums,
        rewrites,
        xla,
    )
    return Cluster(discovery.find(workers, token, credentials), settings)
