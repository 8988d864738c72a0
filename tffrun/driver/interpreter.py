"""Follows a plan: server phases here, client phases wherever a backend runs them."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.compiler import structs
from tffrun.compiler.flow import CLIENTS, Symbol
from tffrun.compiler.planner import Application, Planner, Returned
from tffrun.compiler.plans import ClientWork, ServerWork
from tffrun.driver.assignment import Assignment
from tffrun.driver.timing import Timing, measure
from tffrun.engines.tensorflow import failures
from tffrun.engines.tensorflow.caller import Caller, Operand, to_value
from tffrun.engines.tensorflow.eager import Cancellation
from tffrun.plan.clients import Client, ShardOutput
from tffrun.plan.passes import Routine
from tffrun.plan.values import ResidentDataset, Value


class Backend(Protocol):
    def __call__(
        self, assignment: Assignment, timing: Timing
    ) -> Generator[ShardOutput, None, None]:
        """Runs each client exactly once, and yields the shards in a fixed order."""


class Interpreter:
    """Calls computations. Any number of threads may use it at once.

    A value is a flat tuple of leaves. Where each client has its own, the leaf is a
    list.
    """

    def __init__(self, planner: Planner, caller: Caller, backend: Backend) -> None:
        self.caller = caller
        self._planner = planner
        self._backend = backend

    def call(
        self, call: Application, num_clients: int, cancel: Cancellation, timing: Timing
    ) -> tuple[Any, ...]:
        data = call.data()
        with measure(timing, "planning"):
            plan = self._planner.plan(call, datasets_stay=any(map(_is_resident, data)))

        def spread(leaf: Any, per_client: bool) -> Any:
            one_for_all = per_client and not isinstance(leaf, list)
            return [leaf] * num_clients if one_for_all else leaf

        values = {
            symbol: spread(leaf, symbol.scope is CLIENTS)
            for symbol, leaf in zip(plan.parameters, data, strict=True)
        }
        for phase in plan.phases:
            if isinstance(phase, ServerWork):
                with measure(timing, "merging"):
                    inputs = [values[symbol] for symbol in phase.inputs]
                    outputs = self._run(phase.routine, inputs, cancel)
                    values.update(
                        zip(phase.outputs, map(to_value, outputs), strict=True)
                    )
            else:
                values.update(self._clients(phase, values, num_clients, cancel, timing))

        results = (values[symbol] for symbol in plan.results)
        return tuple(
            Returned(call, position)
            if isinstance(leaf, tff.FunctionType)
            else spread(next(results), per_client)
            for position, (leaf, per_client) in enumerate(
                structs.leaf_types(call.signature.result)
            )
        )

    def _clients(
        self,
        phase: ClientWork,
        values: dict[Symbol, Any],
        num_clients: int,
        cancel: Cancellation,
        timing: Timing,
    ) -> Iterator[tuple[Symbol, Any]]:
        shared = [values[symbol] for symbol in phase.shared]
        own = [values[symbol] for symbol in phase.own]
        clients = [Client(i, [each[i] for each in own]) for i in range(num_clients)]
        results: dict[int, Sequence[Value]] = {}
        totals: Sequence[Operand] | None = None

        if clients:
            assignment = Assignment(phase.pass_, shared, clients, cancel)
            with contextlib.closing(self._backend(assignment, timing)) as shards:
                for shard in shards:
                    results.update(shard.results)
                    if totals is None or phase.merge is None:
                        totals = shard.totals
                        continue
                    with measure(timing, "merging"):
                        at_hand = [*shared, *totals, *shard.totals]
                        totals = self._run(phase.merge, at_hand, cancel)
        elif phase.pass_.zero:
            totals = self._run(phase.pass_.zero, shared, cancel)

        for position, symbol in enumerate(phase.results):
            yield symbol, [results[index][position] for index in range(num_clients)]
        for symbol, total in zip(phase.totals, totals or (), strict=True):
            yield symbol, to_value(total) if isinstance(total, tf.Tensor) else total

    def _run(
        self, routine: Routine, at_hand: Sequence[Operand], cancel: Cancellation
    ) -> list[tf.Tensor]:
        operands = routine.select(at_hand)
        if any(map(_is_resident, operands)):
            raise errors.Error(
                "A dataset that a worker holds cannot be read at the server. Pass it "
                "as a value placed at tff.CLIENTS."
            )
        try:
            return self.caller.run(routine.graph, operands, cancel)
        except tf.errors.OpError as error:
            raise errors.ComputationError(
                f"The computation failed at the server: {failures.describe(error)}"
            ) from None


def _is_resident(leaf: Any) -> bool:
    return ResidentDataset in map(type, leaf if isinstance(leaf, list) else [leaf])
