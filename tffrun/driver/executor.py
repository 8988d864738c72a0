"""TFF's executor interface, over an interpreter that uses a cluster."""

import asyncio
import collections
import concurrent.futures
import contextvars
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow_federated as tff

from tffrun import errors
from tffrun.compiler import tff_private
from tffrun.compiler.planner import Planner
from tffrun.driver import arguments, results
from tffrun.driver.interpreter import Interpreter
from tffrun.driver.scheduling.scheduler import Scheduler
from tffrun.driver.seeds import KeySource
from tffrun.driver.settings import Settings
from tffrun.driver.timing import Gaps, Timing, measure
from tffrun.driver.typed import Typed
from tffrun.execution.cache import Cache
from tffrun.execution.cancellation import Cancellation
from tffrun.plan.passes import Choice
from tffrun.transport.links import Link

MAX_CONCURRENT_CALLS = 32
_SERVER_GRAPH_BYTES = 2**30


class ExecutorFactory(tff.framework.ExecutorFactory):
    """Makes an executor for each invocation. They are cheap, and hold no state."""

    def __init__(
        self,
        links: Sequence[Link],
        settings: Settings,
        record: Callable[[Timing], None],
        keys: KeySource,
        gaps: Gaps | None = None,
    ) -> None:
        self.interpreter = Interpreter(
            Planner(simulate_secure_sums=settings.simulate_secure_sums),
            Cache(_SERVER_GRAPH_BYTES),
            Scheduler(links, settings.options, settings.patience),
        )
        self.record, self.keys, self.gaps = record, keys, gaps or Gaps()
        self.threads = concurrent.futures.ThreadPoolExecutor(
            MAX_CONCURRENT_CALLS, "tffrun-call"
        )
        self._links, self._settings = links, settings

    def variant(self, default_num_clients: int, secure: bool) -> "ExecutorFactory":
        """Returns a factory for the same workers, which may also run secure sums."""
        settings = dataclasses.replace(
            self._settings,
            default_num_clients=default_num_clients,
            simulate_secure_sums=secure or self._settings.simulate_secure_sums,
        )
        return ExecutorFactory(self._links, settings, self.record, self.keys, self.gaps)

    def on_any_engine(self) -> "ExecutorFactory":
        """Returns a factory for the same workers, which need not compile."""
        if self._settings.options.engine in (Choice.TENSORFLOW, Choice.AUTO):
            return self
        settings = dataclasses.replace(self._settings, engine="auto", xla=False)
        return ExecutorFactory(self._links, settings, self.record, self.keys, self.gaps)

    def create_executor(
        self, cardinalities: Mapping[Any, int], *, computes_once: bool = False
    ) -> "Executor":
        """With `computes_once`, a value is of no use after its `compute`."""
        if any(link.closed.is_set() for link in self._links):
            raise errors.Error("The cluster is closed.")
        default = self._settings.default_num_clients
        return Executor(self, cardinalities.get(tff.CLIENTS, default), computes_once)

    def clean_up_executor(self, cardinalities: Mapping[Any, int]) -> None:
        """Does nothing, as no executor is kept."""


class Executor(tff_private.executor_base.Executor):
    def __init__(
        self, factory: ExecutorFactory, num_clients: int, computes_once: bool
    ) -> None:
        self.computes_once = computes_once
        self._factory = factory
        self._num_clients = num_clients
        self._timing = Timing()
        self._began: float | None = None  # The call that `_timing` is for.

    def close(self) -> None:
        """Does nothing, as values are freed with their last reference."""

    async def create_value(self, value: Any, type_spec: Any = None) -> "ExecutorValue":
        self._began = self._began or time.perf_counter()
        if isinstance(value, tff_private.computation_pb2.Computation):
            type_spec = tff_private.type_serialization.deserialize_type(value.type)
        type_spec = tff_private.executor_utils.reconcile_value_with_type_spec(
            value, type_spec
        )
        with measure(self._timing, "sending"):
            leaves = arguments.to_leaves(value, type_spec)
        return ExecutorValue(self, Typed(type_spec, tuple(leaves)))

    async def create_struct(self, elements: Any) -> "ExecutorValue":
        parts = tff.structure.iter_elements(tff.structure.from_container(elements))
        return ExecutorValue(self, Typed.struct((k, v.reference) for k, v in parts))

    async def create_selection(
        self, source: "ExecutorValue", index: int
    ) -> "ExecutorValue":
        return ExecutorValue(self, source.reference.select(index))

    async def create_call(
        self, comp: "ExecutorValue", arg: "ExecutorValue | None" = None
    ) -> "ExecutorValue":
        call = comp.reference.applied_to(None if arg is None else arg.reference)
        cancel, factory = Cancellation(), self._factory
        timing, self._timing = self._timing, Timing()
        began, self._began = self._began or time.perf_counter(), None
        key = factory.keys.next_key()

        def run() -> (
            ExecutorValue
        ):  # Not the leaves, which the future would hold on to.
            leaves = factory.interpreter.call(
                call, self._num_clients, key, cancel, timing
            )
            return ExecutorValue(self, Typed(call.signature.result, leaves))

        with factory.gaps.call(timing, began):
            try:
                # The caller's context has its claims.
                running = factory.threads.submit(contextvars.copy_context().run, run)
                result = await asyncio.wrap_future(running)
            except asyncio.CancelledError:
                cancel.cancel()
                raise
        factory.record(timing)
        return result

    def to_python(self, leaves: Iterable[Any], type_spec: tff.Type) -> Any:
        caller = self._factory.interpreter.caller()
        return results.from_leaves(leaves, type_spec, self._num_clients, caller)


class ExecutorValue(tff_private.executor_value_base.ExecutorValue):
    def __init__(self, executor: Executor, value: Typed) -> None:
        self._executor = executor
        self._value = value

    @property
    def type_signature(self) -> tff.Type:
        return self._value.type_spec

    @property
    def reference(self) -> Typed:
        return self._value

    async def compute(self) -> Any:
        type_spec, leaves = self._value.type_spec, collections.deque(self._value.leaves)
        if self._executor.computes_once:
            del self._value  # Each leaf is then freed as soon as it is copied.
        each = (leaves.popleft() for _ in range(len(leaves)))
        return self._executor.to_python(each, type_spec)
