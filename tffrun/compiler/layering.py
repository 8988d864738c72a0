"""Layers a flow into as few passes over the clients as it allows.

Time goes in ticks: server work at the even ones, client work at the odd ones.
"""

from collections.abc import Callable, Sequence

from tffrun.compiler import flow, fusion
from tffrun.compiler.flow import CLIENTS, Aggregate, Call, Operation, Symbol
from tffrun.compiler.plans import ClientWork, Plan, RecipeWork, ServerWork
from tffrun.graphs import effects
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Pass


def layer(
    parameters: Sequence[Symbol],
    results: Sequence[Symbol],
    *,
    datasets_stay: bool,
    steady: bool,
) -> Plan:
    """Returns the plan that computes `results`.

    A client's dataset that a later pass needs returns to the driver, as tensors do.
    With `datasets_stay`, it is made again in that pass instead, or, where that could
    give another, its worker keeps it. `steady` says whether the parameters' datasets
    give the same elements each time that they are read.
    """
    described = {} if datasets_stay else _recipe_work(results)
    operations, _ = flow.upstream(results, lambda symbol: symbol not in described)
    ticks = _schedule(operations)
    again = _remakable(operations, steady=steady) if datasets_stay else set()
    needed = dict.fromkeys(results)
    phases: list[ServerWork | ClientWork] = []

    # Backwards, so that each phase gives just what the later ones need.
    for tick in sorted(set(ticks.values()), reverse=True):

        def is_due(symbol: Symbol, tick: int = tick) -> bool:
            return symbol.producer is not None and ticks.get(symbol.producer) == tick

        def is_inside(symbol: Symbol) -> bool:
            return symbol.scope is CLIENTS and (is_due(symbol) or symbol in again)

        if not (outputs := tuple(filter(is_due, needed))):
            continue
        if tick % 2 == 0:
            fused = fusion.fuse(outputs, is_due)
            inputs = tuple(dict.fromkeys(fused.inputs))
            phases.append(ServerWork(fused.routine(inputs), inputs, outputs))
        else:
            phase = _client_work(outputs, is_inside, results)
            inputs = phase.shared + phase.own
            phases.append(phase)
        needed.update(dict.fromkeys(inputs))
    in_order = (*described.values(), *reversed(phases))
    return Plan(tuple(parameters), in_order, tuple(results))


def _recipe_work(results: Sequence[Symbol]) -> dict[Symbol, RecipeWork]:
    """Returns the datasets that clients build from nothing but their own parameters.

    Kept apart from the work that reads them, they can be cached and read quickly.
    """
    found: dict[Symbol, RecipeWork] = {}
    for call in flow.upstream(results, lambda _: True)[0]:
        if (
            isinstance(call, Call)
            and call.scope is CLIENTS
            and len(call.outputs) == 1
            and call.outputs[0] not in results
            and fusion.only_builds(call)
            and all(
                each.scope is CLIENTS and (each.producer is None or each in found)
                for each in call.inputs
            )
            and sum(each.spec.is_dataset for each in call.inputs) <= 1
        ):
            graph = Blob(call.graph.SerializeToString(deterministic=True))
            found[call.outputs[0]] = RecipeWork(graph, call.inputs, call.outputs[0])
    return found


def _schedule(operations: Sequence[Operation]) -> dict[Operation, int]:
    ticks: dict[Operation, int] = {}
    for operation in operations:
        ready = 0
        for symbol in operation.inputs:
            if symbol.producer in ticks:
                merging = isinstance(symbol.producer, Aggregate)
                ready = max(ready, ticks[symbol.producer] + merging)
        at_clients = isinstance(operation, Aggregate) or operation.scope is CLIENTS
        ticks[operation] = ready | 1 if at_clients else ready

    # A client's call waits for its first user, so that its outputs need not travel.
    first_use: dict[Operation, int] = {}
    for operation in reversed(operations):
        if operation.scope is CLIENTS:
            ticks[operation] = first_use.get(operation, ticks[operation])
        for producer in filter(None, (symbol.producer for symbol in operation.inputs)):
            tick = ticks[operation]
            first_use[producer] = min(tick, first_use.get(producer, tick))
    return ticks


def _client_work(
    outputs: Sequence[Symbol],
    is_inside: Callable[[Symbol], bool],
    final: Sequence[Symbol],
) -> ClientWork:
    results = [symbol for symbol in outputs if symbol.scope is CLIENTS]
    producers = dict.fromkeys(symbol.producer for symbol in outputs)
    aggregates = [p for p in producers if isinstance(p, Aggregate)]

    def all_of(part: Callable[[Aggregate], Sequence[Symbol]]) -> list[Symbol]:
        return [symbol for aggregate in aggregates for symbol in part(aggregate)]

    left, right = all_of(lambda a: a.left), all_of(lambda a: a.right)
    zero = fusion.fuse(all_of(lambda a: a.zero), _is_constant)
    fold = fusion.fuse(all_of(lambda a: a.accumulated), flow.is_local)
    merge = fusion.fuse(all_of(lambda a: a.merged), flow.is_local)
    folded = [
        symbol for symbol in dict.fromkeys(fold.inputs) if symbol.scope is CLIENTS
    ]
    work = fusion.fuse(results + folded, is_inside)

    used = dict.fromkeys(work.inputs + zero.inputs + fold.inputs + merge.inputs)
    shared = [symbol for symbol in used if symbol.scope is flow.SERVER]
    own = [symbol for symbol in dict.fromkeys(work.inputs) if symbol.scope is CLIENTS]
    kept = (i for i, s in enumerate(results) if s.spec.is_dataset and s not in final)
    return ClientWork(
        Pass(
            work.routine(shared + own),
            len(results),
            zero.routine(shared) if aggregates else None,
            fold.routine(shared + left + results + folded) if aggregates else None,
            tuple(kept),
        ),
        merge.routine(shared + left + right) if aggregates else None,
        tuple(shared),
        tuple(own),
        tuple(results),
        tuple(all_of(lambda a: a.outputs)),
    )


def _is_constant(symbol: Symbol) -> bool:
    """Whether a worker can make this value itself, and save its being sent."""
    call = symbol.producer
    return isinstance(call, Call) and not call.inputs and call.effects.can_run_again()


def _remakable(operations: Sequence[Operation], *, steady: bool) -> set[Symbol]:
    """Returns the datasets that would come out the same if they were made again."""
    found: set[Symbol] = set()
    is_steady: dict[Symbol, bool] = {}
    for operation in operations:
        inputs = (symbol for symbol in operation.inputs if symbol.spec.is_dataset)
        on_steady = all(is_steady.get(symbol, steady) for symbol in inputs)
        made = [symbol for symbol in operation.outputs if symbol.spec.is_dataset]
        is_steady |= dict.fromkeys(made, False)
        if made and isinstance(operation, Call):
            if operation.effects.can_run_again(on_steady_data=on_steady):
                found.update(made)
            varies = operation.effects.all & effects.VARYING
            is_steady |= dict.fromkeys(made, on_steady and not varies)
    return found
