"""A driver's view of its workers."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, overload

from tffrun import errors
from tffrun.driver import status
from tffrun.driver.seeds import KeySource
from tffrun.driver.settings import Settings
from tffrun.driver.timing import Timing
from tffrun.transport import links
from tffrun.transport.connection import Unreachable
from tffrun.transport.endpoint import Endpoint

if TYPE_CHECKING:
    import tensorflow_federated as tff

    from tffrun.driver.client_data import DriverClientData
    from tffrun.driver.holders import Holders
    from tffrun.driver.resident_data import WorkerClientData

_TIMINGS_KEPT = 1000


class Cluster:
    """Workers that run TFF computations.

    Get one from `connect`, `listen`, `local` or `on_ray`. It is TFF's default context,
    on the thread that made it, until it is closed.

    Attributes:
        context: For `tff.framework.get_context_stack().install`, on other threads.
        async_context: In which a call returns an awaitable, so several run at once.
        executor_factory: For a `tff.framework.SyncExecutionContext` of your own.
    """

    def __init__(
        self,
        workers: list[links.Link],
        settings: Settings,
        resources: contextlib.ExitStack,
        joined: Callable[[], list[Endpoint]],
        *,
        has_workers: bool,
    ) -> None:
        from tffrun.driver import contexts, defaults, executor

        self._links, self.settings = workers, settings
        self._joined, self._joining = joined, threading.Lock()
        self._timings: collections.deque[Timing]
        self._timings = collections.deque(maxlen=_TIMINGS_KEPT)
        self.executor_factory = executor.ExecutorFactory(
            self._links, settings, self._timings.append, KeySource(settings.seed)
        )
        self.context = contexts.SyncContext(self.executor_factory)
        self.async_context = contexts.async_context(self.executor_factory)
        # A program may keep only a context, and each of those holds the factory.
        self._release = weakref.finalize(
            self.executor_factory, resources.pop_all().close
        )
        self._restore = defaults.install(self.context, self._release, has_workers)

    @property
    def endpoints(self) -> list[Endpoint]:
        return [link.endpoint for link in self._all_links()]

    @property
    def addresses(self) -> list[str]:
        return [endpoint.address for endpoint in self.endpoints]

    def status(self) -> list[status.WorkerStatus]:
        """Asks each worker for its devices, versions, load and cache."""
        return status.ask(self.endpoints, links.PROBE_SECONDS)

    def timings(self) -> list[Timing]:
        """Returns where the time went in the last 1,000 calls, the newest last."""
        return list(self._timings)

    @overload
    def client_data(self) -> "WorkerClientData": ...
    @overload
    def client_data(
        self, client_data: "tff.simulation.datasets.ClientData"
    ) -> "DriverClientData": ...
    def client_data(self, client_data: Any = None) -> Any:
        """Returns clients whose datasets are cheap handles, to use like a `ClientData`.

        They are those of `client_data`, or else those that workers offer with
        `tffrun-worker --data`.
        """
        from tffrun.driver import resident_data
        from tffrun.driver.client_data import wrap

        if client_data is not None:
            return wrap(client_data)
        descriptions = {}
        for endpoint in self.endpoints:
            try:
                answer = status.describe(endpoint, self.settings.heartbeat_timeout)
            except Unreachable as problem:
                if self.settings.quorum:
                    continue
                raise errors.Error(
                    f"Cannot ask {endpoint} for its clients: {problem}"
                ) from None
            descriptions[endpoint.address] = answer
        return resident_data.gather(descriptions)

    def holders(self) -> "Holders":
        """For the trainer. It is no part of the public interface."""
        from tffrun.driver import contexts
        from tffrun.driver.holders import Holders

        return Holders(
            self._all_links,
            self.settings,
            lambda: contexts.SyncContext(self.executor_factory.on_any_engine()),
        )

    def _all_links(self) -> list[links.Link]:
        """First adds any site that has joined late to the executors' list."""
        with self._joining:
            known = {link.endpoint.address for link in self._links}
            for endpoint in self._joined() if self._release.alive else ():
                if endpoint.address not in known:
                    self._links.append(links.Link(endpoint))
            return list(self._links)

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
