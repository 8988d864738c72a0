"""Layers a flow into as few passes over the clients as it allows.

Time goes in ticks: server work at the even ones, client work at the odd ones.
"""

from collections.abc import Callable, Sequence

from tffrun.compiler import flow, fusion
from tffrun.compiler.flow import CLIENTS, Aggregate, Call, Operation, Slot
from tffrun.compiler.plans import ClientStep, Plan, ServerStep
from tffrun.graphs.ir import nodes
from tffrun.transport.stages import Stage


def stage(
    parameters: Sequence[Slot], results: Sequence[Slot], *, datasets_stay: bool
) -> Plan:
    """Returns the plan that computes `results`.

    With `datasets_stay`, a client's dataset that a later pass needs is made again
    there. Otherwise it returns to the driver, as tensors do.
    """
    operations, _ = flow.upstream(results, lambda _: True)
    ticks = _schedule(operations)
    needed = dict.fromkeys(results)
    steps: list[ServerStep | ClientStep] = []

    # Backwards, so that each step gives just what the later ones need.
    for tick in sorted(set(ticks.values()), reverse=True):

        def is_due(slot: Slot, tick: int = tick) -> bool:
            return slot.producer is not None and ticks.get(slot.producer) == tick

        def is_inside(slot: Slot) -> bool:
            again = datasets_stay and slot.spec.is_dataset
            return slot.scope is CLIENTS and (is_due(slot) or again)

        if not (outputs := tuple(filter(is_due, needed))):
            continue
        if tick % 2 == 0:
            linked = fusion.link(outputs, is_due)
            inputs = tuple(dict.fromkeys(linked.inputs))
            steps.append(ServerStep(linked.routine(inputs), inputs, outputs))
        else:
            step = _client_step(outputs, is_inside)
            inputs = step.shared + step.own
            steps.append(step)
        needed.update(dict.fromkeys(inputs))
    return Plan(tuple(parameters), tuple(reversed(steps)), tuple(results))


def _schedule(operations: Sequence[Operation]) -> dict[Operation, int]:
    ticks: dict[Operation, int] = {}
    for operation in operations:
        ready = 0
        for slot in operation.inputs:
            if slot.producer is not None:
                merging = isinstance(slot.producer, Aggregate)
                ready = max(ready, ticks[slot.producer] + merging)
        at_clients = isinstance(operation, Aggregate) or operation.scope is CLIENTS
        ticks[operation] = ready | 1 if at_clients else ready

    # A client's call waits for its first user, so that its outputs need not travel.
    first_use: dict[Operation, int] = {}
    for operation in reversed(operations):
        if operation.scope is CLIENTS:
            ticks[operation] = first_use.get(operation, ticks[operation])
        for producer in filter(None, (slot.producer for slot in operation.inputs)):
            tick = ticks[operation]
            first_use[producer] = min(tick, first_use.get(producer, tick))
    return ticks


def _client_step(
    outputs: Sequence[Slot], is_inside: Callable[[Slot], bool]
) -> ClientStep:
    results = [slot for slot in outputs if slot.scope is CLIENTS]
    producers = dict.fromkeys(slot.producer for slot in outputs)
    aggregates = [p for p in producers if isinstance(p, Aggregate)]

    def all_of(part: Callable[[Aggregate], Sequence[Slot]]) -> list[Slot]:
        return [slot for aggregate in aggregates for slot in part(aggregate)]

    left, right = all_of(lambda a: a.left), all_of(lambda a: a.right)
    zero = fusion.link(all_of(lambda a: a.zero), _is_constant)
    fold = fusion.link(all_of(lambda a: a.accumulated), flow.is_local)
    merge = fusion.link(all_of(lambda a: a.merged), flow.is_local)
    folded = [slot for slot in dict.fromkeys(fold.inputs) if slot.scope is CLIENTS]
    work = fusion.link(results + folded, is_inside)

    used = dict.fromkeys(work.inputs + zero.inputs + fold.inputs + merge.inputs)
    shared = [slot for slot in used if slot.scope is flow.SERVER]
    own = [slot for slot in dict.fromkeys(work.inputs) if slot.scope is CLIENTS]
    return ClientStep(
        Stage(
            work.routine(shared + own),
            len(results),
            zero.routine(shared) if aggregates else None,
            fold.routine(shared + left + results + folded) if aggregates else None,
        ),
        merge.routine(shared + left + right) if aggregates else None,
        tuple(shared),
        tuple(own),
        tuple(results),
        tuple(all_of(lambda a: a.outputs)),
    )


def _is_constant(slot: Slot) -> bool:
    """Whether a worker can make this value itself, and save its being sent."""
    call = slot.producer
    return (
        isinstance(call, Call)
        and not call.inputs
        and not any(nodes.is_stateful(node.op) for node in nodes.everywhere(call.graph))
    )
