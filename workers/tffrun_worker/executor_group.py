"""TFF's `ExecutorGroup` service: a table of values in front of our own interpreter."""

import dataclasses
import itertools
import secrets
import threading
import time
from collections.abc import Generator
from typing import Any

import grpc
import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.compiler.planner import Application, Planner
from tffrun.compiler.plans import ClientWork, Plan, RecipeWork, ServerWork
from tffrun.compiler.tff_private import executor_pb2 as pb
from tffrun.compiler.tff_private import value_serialization
from tffrun.driver import messages, outlook
from tffrun.driver.assignment import Assignment
from tffrun.driver.interpreter import Interpreter
from tffrun.driver.timing import Timing
from tffrun.driver.typed import Typed, WrongArgument
from tffrun.engines.shard_loop import ClientFailed
from tffrun.execution import failures
from tffrun.execution.cancellation import Cancellation
from tffrun.plan import keys
from tffrun.plan.clients import ShardOutput, Shared
from tffrun.plan.passes import Choice, Options
from tffrun.plan.values import Dataset
from tffrun_worker.client_keys import ClientKeys
from tffrun_worker.guard import audit
from tffrun_worker.guard.rules import Forbidden
from tffrun_worker.guard.screen import Screen
from tffrun_worker.worker import TooLarge, Worker

MAX_CLIENTS = 10_000_000
_BYTES_TO_HOLD_A_VALUE = 1024

# The statuses of TFF's own service. The first that fits is given.
_CODES: tuple[tuple[Any, grpc.StatusCode], ...] = (
    (errors.ComputationError | WrongArgument, grpc.StatusCode.INTERNAL),
    (errors.Full | TooLarge, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (NotImplementedError, grpc.StatusCode.UNIMPLEMENTED),
    (IndexError, grpc.StatusCode.NOT_FOUND),
    (Exception, grpc.StatusCode.INVALID_ARGUMENT),
)


@dataclasses.dataclass
class _Executor:
    num_clients: int
    values: dict[str, tuple[Typed, int]] = dataclasses.field(default_factory=dict)
    calls: int = 0
    used: float = dataclasses.field(default_factory=time.monotonic)


class ExecutorGroup:
    """Each call has a thread. One more frees the executors that have gone idle."""

    def __init__(self, worker: Worker, idle_seconds: float) -> None:
        self._worker = worker
        self._screen = Screen(worker.cache) if worker.rules.is_guarded else None
        planner = _ScreeningPlanner(self._screen) if self._screen else Planner()
        self._interpreter = Interpreter(planner, worker.cache, self._run_here)
        self._executors: dict[str, _Executor] = {}
        self._ids = itertools.count()
        self._lock = threading.RLock()
        threading.Thread(target=self._sweep, args=[idle_seconds], daemon=True).start()

    def handle(self, method: str, data: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            request = getattr(pb, f"{method}Request").FromString(data)
            fields = self._answer(request, context)
            return getattr(pb, f"{method}Response")(**fields).SerializeToString()
        except Forbidden as forbidden:
            audit.refuse(context, forbidden)
        except _Refusal as refusal:
            code, message = refusal.args
        except Exception as error:
            code = next(code for kind, code in _CODES if isinstance(error, kind))
            message = failures.describe(error)
        context.abort(code, message[:4000])  # A longer status is dropped in transit.
        raise AssertionError("abort() raises.")

    def _answer(self, request: Any, context: grpc.ServicerContext) -> dict[str, Any]:
        if isinstance(request, pb.GetExecutorRequest):
            return {"executor": {"id": self._create(request)}}
        if isinstance(request, pb.DisposeExecutorRequest):
            self._dispose(request.executor.id)
            return {}
        with self._lock:
            if (executor := self._executors.get(request.executor.id)) is None:
                if isinstance(request, pb.DisposeRequest):
                    return {}
                raise _Refusal(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    f"No executor found for ID: {request.executor.id!r}.",
                )
            executor.calls += 1
        try:
            return self._operate(executor, request, context)
        finally:
            with self._lock:
                executor.calls, executor.used = executor.calls - 1, time.monotonic()
                if request.executor.id not in self._executors:
                    self._release(executor, list(executor.values))

    def _operate(
        self, executor: _Executor, request: Any, context: grpc.ServicerContext
    ) -> dict[str, Any]:
        def find(reference: Any) -> Typed:
            if not reference.id.isdecimal():
                raise ValueError(f"Expected a value's id, but got {reference.id!r}.")
            if entry := executor.values.get(reference.id):
                return entry[0]
            raise _Refusal(
                grpc.StatusCode.NOT_FOUND, f"No value {reference.id} is held."
            )

        size = _BYTES_TO_HOLD_A_VALUE
        match request:
            case pb.DisposeRequest():
                names = [reference.id for reference in request.value_ref]
                try:
                    for reference in request.value_ref:
                        find(reference)
                finally:
                    self._release(executor, names)
                return {}
            case pb.ComputeRequest():
                value, caller = find(request.value_ref), self._interpreter.caller()
                return {"value": messages.write(value, executor.num_clients, caller)}
            case pb.CreateValueRequest():
                value = messages.read(request.value, executor.num_clients)
                value = Typed(value.type_spec, tuple(map(self._admitted, value.leaves)))
                size += request.value.ByteSize()
            case pb.CreateStructRequest():
                parts = ((e.name or None, find(e.value_ref)) for e in request.element)
                value = Typed.struct(parts)
            case pb.CreateSelectionRequest():
                value = find(request.source_ref).select(request.index)
            case _:
                has_argument = request.HasField("argument_ref")
                argument = find(request.argument_ref) if has_argument else None
                call = find(request.function_ref).applied_to(argument)
                if entry := audit.entry_of(context):
                    entry.clients = executor.num_clients
                cancel = Cancellation()
                context.add_callback(cancel.cancel)
                leaves = self._interpreter.call(
                    call, executor.num_clients, keys.random(), cancel, Timing()
                )
                value = Typed(call.signature.result, leaves)
                size += sum(getattr(x, "nbytes", 0) for x in tf.nest.flatten(leaves))

        self._worker.hold(size)
        name = str(next(self._ids))
        executor.values[name] = value, size
        return {"value_ref": {"id": name}}

    def _admitted(self, leaf: Any) -> Any:
        if self._screen and isinstance(leaf, list):
            return list(map(self._admitted, leaf))
        if self._screen and isinstance(leaf, Dataset):
            return self._screen.dataset(leaf)
        return leaf

    def _create(self, request: Any) -> str:
        counts = value_serialization.deserialize_cardinalities(request.cardinalities)
        if not 0 <= (num_clients := counts.get(tff.CLIENTS, 0)) <= MAX_CLIENTS:
            raise ValueError(f"The number of clients must be 0 to {MAX_CLIENTS}.")
        name = secrets.token_hex(16)
        self._worker.hold(_BYTES_TO_HOLD_A_VALUE)
        with self._lock:
            self._executors[name] = _Executor(num_clients)
        return name

    def _dispose(self, name: str) -> None:
        with self._lock:
            if executor := self._executors.pop(name, None):
                self._release(executor, list(executor.values))
                self._worker.hold(-_BYTES_TO_HOLD_A_VALUE)

    def _release(self, executor: _Executor, names: list[str]) -> None:
        for name in names:
            self._worker.hold(-executor.values.pop(name, (None, 0))[1])

    def _sweep(self, idle_seconds: float) -> None:
        while True:
            time.sleep(idle_seconds / 10)
            with self._lock:
                for name, executor in list(self._executors.items()):
                    idle = time.monotonic() - executor.used
                    if not executor.calls and idle > idle_seconds:
                        self._dispose(name)

    def _run_here(
        self, assignment: Assignment, timing: Timing
    ) -> Generator[ShardOutput, None, None]:
        """The interpreter's backend: the whole cohort as one shard, in this process."""
        pass_, shared = assignment.pass_, Shared(assignment.shared)
        client_keys = ClientKeys(assignment.key, pass_, shared, self._worker.cache)
        count, found = len(assignment.clients), {}
        options = Options(engine=Choice.AUTO, outlook=outlook.of(assignment, 1))
        loop = self._worker.open_shard(pass_, options, shared, count)
        try:
            loop.add(
                [client_keys.client(c.index, c.values) for c in assignment.clients]
            )
            while loop.finished < count:
                assignment.cancel.check()
                found.update(loop.wait(count, 0.1))
            yield ShardOutput(found | loop.wait(count, 0), loop.totals)
        except ClientFailed as failed:
            raise errors.ComputationError(
                f"The computation failed at client {failed.index}: {failed.message}"
            ) from None
        finally:
            loop.close()


class _ScreeningPlanner(Planner):
    """For a guarded worker, on which the server's work runs too."""

    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen

    def plan(self, call: Application, **options: bool) -> Plan:
        plan = super().plan(call, **options)
        return dataclasses.replace(plan, phases=tuple(map(self._phase, plan.phases)))

    def _phase(self, phase: RecipeWork | ServerWork | ClientWork) -> Any:
        screen = self._screen
        if isinstance(phase, RecipeWork):
            return dataclasses.replace(phase, graph=screen.graph(phase.graph))
        if isinstance(phase, ServerWork):
            return dataclasses.replace(phase, routine=screen.routine(phase.routine))
        merge = phase.merge and screen.routine(phase.merge)
        return dataclasses.replace(phase, pass_=screen.pass_(phase.pass_), merge=merge)


class _Refusal(Exception):
    """Ends a call with the status that TFF's own service would give."""
