"""Follows a plan: server phases here, client phases wherever a backend runs them."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.compiler import structs
from tffrun.compiler.flow import CLIENTS, Aggregate, Symbol
from tffrun.compiler.planner import Application, Planner, Returned
from tffrun.compiler.plans import ClientWork, Plan, RecipeWork, ServerWork
from tffrun.driver.assignment import Assignment
from tffrun.driver.merging import MergeTree, add_up
from tffrun.driver.timing import Timing, measure
from tffrun.execution import donation, failures, recipes
from tffrun.execution.cache import Cache
from tffrun.execution.caller import Caller, Operand, to_value
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST
from tffrun.plan import keys
from tffrun.plan.clients import Client, ShardOutput
from tffrun.plan.passes import Routine
from tffrun.plan.values import ON_A_WORKER, Dataset, KeptTensor, ResidentDataset, Value


class Backend(Protocol):
    def __call__(
        self, assignment: Assignment, timing: Timing
    ) -> Generator[ShardOutput, None, None]:
        """Runs each client exactly once, and yields the shards in any order."""


class Interpreter:
    """Calls computations. Any number of threads may use it at once.

    A value is a flat tuple of leaves. Where each client has its own, the leaf is a
    list.
    """

    def __init__(self, planner: Planner, cache: Cache, backend: Backend) -> None:
        self._cache = cache
        self._planner = planner
        self._backend = backend

    def caller(self, cancel: Cancellation | None = None) -> Caller:
        """For the server's work, which gets no rewrites and no key."""
        return Caller(self._cache, cancel or Cancellation())

    def call(
        self,
        call: Application,
        num_clients: int,
        key: bytes,
        cancel: Cancellation,
        timing: Timing,
    ) -> tuple[Any, ...]:
        """The clients' unseeded draws follow from `key`. The server's never do."""
        data, caller = call.data(), self.caller(cancel)
        has_residents = any(map(_is_resident, data))
        with measure(timing, "planning"):
            steady = has_residents and all(map(_is_steady, data))
            plan = self._planner.plan(call, datasets_stay=has_residents, steady=steady)

        def spread(leaf: Any, per_client: bool) -> Any:
            one_for_all = per_client and not isinstance(leaf, list)
            return [leaf] * num_clients if one_for_all else leaf

        values = {
            symbol: spread(leaf, symbol.scope is CLIENTS)
            for symbol, leaf in zip(plan.parameters, data, strict=True)
        }
        for number, phase in enumerate(plan.phases):
            if isinstance(phase, RecipeWork):
                with measure(timing, "sending"):
                    own = [values[symbol] for symbol in phase.inputs]
                    values[phase.output] = [
                        recipes.made_by(phase.graph, [each[i] for each in own])
                        for i in range(num_clients)
                    ]
            elif isinstance(phase, ServerWork):
                with measure(timing, "merging"):
                    if phase is plan.phases[-1]:
                        _donate_totals(plan, phase, values)
                    inputs = [values[symbol] for symbol in phase.inputs]
                    outputs = _at_server(phase.routine, inputs, caller)
                    arrays = map(to_value, map(donation.as_array, outputs))
                    values.update(zip(phase.outputs, arrays, strict=True))
            else:
                shared = [values[symbol] for symbol in phase.shared]
                own = [values[symbol] for symbol in phase.own]
                if phase.results:  # They stay where the clients' states are, if any do.
                    own += _places_of_states(data)
                # No worker adds its secret to a pass over what came of its records.
                exposed = has_residents and not any(map(_is_resident, shared + own))
                assignment = Assignment(
                    phase.pass_,
                    shared,
                    [Client(i, [each[i] for each in own]) for i in range(num_clients)],
                    keys.random() if exposed else keys.derive(key, number),
                    cancel,
                    phase.reads_datasets,
                    phase.is_in_any_order,
                    phase.sums if has_residents else (),
                    plan.has_secure_sums,
                )
                values.update(self._clients(phase, assignment, caller, timing))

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
        self, phase: ClientWork, assignment: Assignment, caller: Caller, timing: Timing
    ) -> Iterator[tuple[Symbol, Any]]:
        shared, clients = assignment.shared, assignment.clients
        results: dict[int, Sequence[Value]] = {}
        totals: Sequence[Operand] | None = None

        def merge(
            left: Sequence[Operand], right: Sequence[Operand]
        ) -> Sequence[Operand]:
            if phase.merge is None:
                return left
            with measure(timing, "merging"):
                at_hand = [*shared, *left, *right]
                return add_up(phase.merge, at_hand) or _at_server(
                    phase.merge, at_hand, caller
                )

        if clients:
            tree = MergeTree(merge)
            with contextlib.closing(self._backend(assignment, timing)) as shards:
                for shard in shards:
                    results.update(shard.results)
                    tree.add(shard.position, shard.count, shard.totals)
            totals = tree.root
        elif phase.pass_.zero:
            totals = _at_server(phase.pass_.zero, shared, caller)

        for position, symbol in enumerate(phase.results):
            yield symbol, [results[client.index][position] for client in clients]
        for symbol, total in zip(phase.totals, totals or (), strict=True):
            yield symbol, to_value(total)


def _donate_totals(plan: Plan, last: ServerWork, values: dict[Symbol, Any]) -> None:
    """Lets the new model take the memory of the sums that it is made from."""
    for symbol in last.inputs:
        if isinstance(symbol.producer, Aggregate) and symbol not in plan.results:
            values[symbol] = donation.offer(values[symbol])


def _at_server(
    routine: Routine, at_hand: Sequence[Operand], caller: Caller
) -> list[tf.Tensor]:
    operands = routine.select(at_hand)
    if any(map(_is_resident, operands)):
        raise errors.Error(
            "A dataset that stays on a worker cannot be read at the server. Pass it as "
            "a value placed at tff.CLIENTS."
        )
    try:
        return caller.call(
            caller.executable(routine.graph, HOST, keyed=False), operands
        )
    except tf.errors.OpError as error:
        raise errors.ComputationError(
            f"The computation failed at the server: {failures.describe(error)}"
        ) from None


def _is_resident(leaf: Any) -> bool:
    return any(
        isinstance(v, ON_A_WORKER) for v in (leaf if isinstance(leaf, list) else [leaf])
    )


def _places_of_states(data: Sequence[Any]) -> list[list[KeptTensor]]:
    """Returns a blank kept tensor for each client, if the arguments have kept ones."""
    for leaf in data:
        if isinstance(leaf, list) and leaf and isinstance(leaf[0], KeptTensor):
            blank = np.zeros((), np.float32)
            return [[dataclasses.replace(kept, name="", first=blank) for kept in leaf]]
    return []


def _is_steady(leaf: Any) -> bool:
    """Whether it is known to hold no dataset that differs from reading to reading."""
    return not any(
        value.varies
        if isinstance(value, ResidentDataset)
        else isinstance(value, Dataset)
        for value in (leaf if isinstance(leaf, list) else [leaf])
    )
