"""Follows a plan: server steps here, client steps wherever a backend runs them."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.compiler import structs
from tffrun.compiler.flow import CLIENTS, Slot
from tffrun.compiler.planner import Application, Planner, Returned
from tffrun.compiler.plans import ClientStep, ServerStep
from tffrun.driver.timing import Timing, measure
from tffrun.engines.shard_loop import Job, ShardOutput
from tffrun.engines.tensorflow import failures
from tffrun.engines.tensorflow.caller import Operand, Runner, to_value
from tffrun.engines.tensorflow.eager import Cancellation
from tffrun.engines.tensorflow.prepared import Client
from tffrun.transport.stages import Routine
from tffrun.transport.values import HeldDataset, Value


class Backend(Protocol):
    def __call__(self, job: Job, timing: Timing) -> Generator[ShardOutput, None, None]:
        """Runs each client exactly once, and yields the shards in a fixed order."""


class Runtime:
    """Calls computations. Any number of threads may use it at once.

    A value is a flat tuple of leaves. Where each client has its own, the leaf is a
    list.
    """

    def __init__(self, planner: Planner, runner: Runner, backend: Backend) -> None:
        self.runner = runner
        self._planner = planner
        self._backend = backend

    def call(
        self, call: Application, num_clients: int, cancel: Cancellation, timing: Timing
    ) -> tuple[Any, ...]:
        data = call.data()
        with measure(timing, "planning"):
            plan = self._planner.plan(call, datasets_stay=any(map(_is_bound, data)))

        def spread(leaf: Any, per_client: bool) -> Any:
            one_for_all = per_client and not isinstance(leaf, list)
            return [leaf] * num_clients if one_for_all else leaf

        values = {
            slot: spread(leaf, slot.scope is CLIENTS)
            for slot, leaf in zip(plan.parameters, data, strict=True)
        }
        for step in plan.steps:
            if isinstance(step, ServerStep):
                with measure(timing, "merging"):
                    inputs = [values[slot] for slot in step.inputs]
                    outputs = self._run(step.routine, inputs, cancel)
                    values.update(
                        zip(step.outputs, map(to_value, outputs), strict=True)
                    )
            else:
                values.update(self._clients(step, values, num_clients, cancel, timing))

        results = (values[slot] for slot in plan.results)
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
        step: ClientStep,
        values: dict[Slot, Any],
        num_clients: int,
        cancel: Cancellation,
        timing: Timing,
    ) -> Iterator[tuple[Slot, Any]]:
        shared = [values[slot] for slot in step.shared]
        own = [values[slot] for slot in step.own]
        clients = [Client(i, [each[i] for each in own]) for i in range(num_clients)]
        results: dict[int, Sequence[Value]] = {}
        totals: Sequence[Operand] | None = None

        if clients:
            job = Job(step.stage, shared, clients, cancel)
            with contextlib.closing(self._backend(job, timing)) as shards:
                for shard in shards:
                    results.update(shard.results)
                    if totals is None or step.merge is None:
                        totals = shard.totals
                        continue
                    with measure(timing, "merging"):
                        at_hand = [*shared, *totals, *shard.totals]
                        totals = self._run(step.merge, at_hand, cancel)
        elif step.stage.zero:
            totals = self._run(step.stage.zero, shared, cancel)

        for position, slot in enumerate(step.results):
            yield slot, [results[index][position] for index in range(num_clients)]
        for slot, total in zip(step.totals, totals or (), strict=True):
            yield slot, to_value(total) if isinstance(total, tf.Tensor) else total

    def _run(
        self, routine: Routine, at_hand: Sequence[Operand], cancel: Cancellation
    ) -> list[tf.Tensor]:
        operands = routine.select(at_hand)
        if any(map(_is_bound, operands)):
            raise errors.Error(
                "A dataset that a worker holds cannot be read at the server. Pass it "
                "as a value placed at tff.CLIENTS."
            )
        try:
            return self.runner.run(routine.graph, operands, cancel)
        except tf.errors.OpError as error:
            raise errors.ComputationError(
                f"The computation failed at the server: {failures.describe(error)}"
            ) from None


def _is_bound(leaf: Any) -> bool:
    return HeldDataset in map(type, leaf if isinstance(leaf, list) else [leaf])
