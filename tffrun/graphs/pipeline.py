"""Decides which rewrites a graph gets, and in which order."""

import dataclasses
import enum

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs import effects, versions
from tffrun.graphs.effects import Effect, Effects
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import (
    batch_norms,
    batches,
    blanks,
    branches,
    constants,
    control_flow,
    dataset_functions,
    descents,
    donations,
    generators,
    host_steps,
    identities,
    index_checks,
    inlining,
    keyed_draws,
    loop_state,
    loops,
    onednn_ops,
    overwrites,
    placement,
    pooled_gradients,
    resources,
    seeded_draws,
    strided_filters,
)
from tffrun.graphs.rewrites.kernels import Kernels

# A graph that runs op after op blocks one of TensorFlow's threads, and one more for
# each branch that it is in. A graph that nests deeper than this allows is scheduled.
THREADS_PER_GRAPH = 4

# TensorFlow 1's control flow and variables. Only a scheduled graph can have them.
_TENSORFLOW_1 = nodes.SWITCHES | {"VariableV2"}


class Keying(enum.Enum):
    """Which unseeded draws follow a key."""

    NONE = enum.auto()
    ALL = enum.auto()  # For a graph whose datasets are only read, and never sent.
    OWN = enum.auto()  # All but those of the datasets that it returns.


class Form(enum.Enum):
    """How a graph takes the datasets that are `batchable`."""

    DATASETS = enum.auto()
    BATCHES = enum.auto()


@dataclasses.dataclass(frozen=True)
class Target:
    """Where and how a graph is to run.

    Attributes:
        device: Where its variables and maths go.
        device_type: That device's, such as `GPU`.
        rewrites: Whether to speed it up. Without, it is only keyed, placed and checked.
        blanks: The scalar arguments that will be 0, or empty.
    """

    device: str = nodes.HOST
    device_type: str = "CPU"
    rewrites: bool = False
    keying: Keying = Keying.NONE
    blanks: tuple[int, ...] = ()

    @property
    def is_host(self) -> bool:
        return self.device == nodes.HOST


@dataclasses.dataclass(frozen=True)
class Draft:
    """A graph with the rewrites that all its forms share.

    Attributes:
        effects: Those of the graph as it was given.
        takes_key: Whether a key follows the arguments that it had.
        returned: The arguments that become part of a dataset that it returns.
        batchable: The element dtypes of the arguments that can come as ready batches.
        is_scheduled: Whether it runs flat, on the executor that schedules op by op.
            Otherwise it runs op after op, on one thread.
    """

    graph: GraphDef
    target: Target
    effects: Effects
    takes_key: bool
    gives_datasets: bool
    returned: frozenset[int]
    batchable: dict[int, tuple[int, ...]]
    is_scheduled: bool


def begin(graph: GraphDef, target: Target) -> Draft:
    effects.refuse_callbacks(graph)
    versions.refuse_unknown_attributes(graph)
    graph = blanks.with_blanks(graph, target.blanks)
    found, upstream = effects.of(graph), nodes.returned_datasets(graph)
    returned = (i for i, a in enumerate(nodes.arguments(graph)) if a.name in upstream)
    gives_datasets = any(r.attr["T"].type == tf.variant for r in nodes.results(graph))

    # Keys come first, so that a draw's key does not depend on the other rewrites.
    takes_key = target.keying is not Keying.NONE and Effect.UNSEEDED in found.all
    if takes_key:
        leave = target.keying is Keying.OWN
        graph = keyed_draws.take_a_key(graph, datasets_leave=leave)
    if not gives_datasets or target.keying is Keying.ALL:
        graph = resources.with_anonymous_tables(graph)
    if target.rewrites or not target.is_host:
        graph = inlining.inline_calls(graph)
    if target.rewrites:
        graph = overwrites.drop_overwritten_assignments(graph)
        graph = constants.fill_on_demand(graph)
        graph = seeded_draws.count_seeded_draws(graph)
    return Draft(
        graph,
        target,
        found,
        takes_key,
        gives_datasets,
        frozenset(returned),
        # A loop that must start over is loaded anew for each call. That is worth it
        # to reach a device, but on the host a reduce is quicker.
        batches.batchable(graph)
        if target.rewrites and not (target.is_host and loops.any_restarts(graph))
        else {},
        _is_scheduled(graph, target),
    )


def finish(draft: Draft, form: Form, donated: tuple[int, ...] = ()) -> GraphDef:
    graph, target = donations.take_from_variables(draft.graph, donated), draft.target
    is_modern = not any(n.op in _TENSORFLOW_1 for n in nodes.everywhere(graph))
    if target.rewrites and is_modern:
        graph = dataset_functions.load_for_host_only(graph)
    if form is Form.BATCHES:
        graph = batches.take_batches(graph)
    if target.rewrites:
        graph = loops.reduce_to_loops(graph)
    if not draft.is_scheduled:
        graph = branches.branches_to_loops(graph)
    if target.rewrites and is_modern:
        graph = identities.bypass_identities(graph)
        graph = loop_state.drop_unread_loop_state(graph)
    if target.rewrites and is_modern and target.is_host:
        graph = descents.descend_in_place(pooled_gradients.take_before_unpooling(graph))
    if target.rewrites and target.is_host and not nodes.arguments(graph):
        graph = constants.hide_large_fills(graph)  # Such as an aggregate's zero.
    if not target.is_host:
        kernels = Kernels(target.device_type)
        graph = placement.place(graph, target.device, kernels)
        graph = index_checks.check_indices(graph, target.device, kernels)
    else:
        graph = host_steps.pin_unplaced_steps(graph)
    # Without these two, oneDNN corrupts the heap. So the plain path has them too.
    graph = batch_norms.normalize_in_five_dimensions(graph)
    graph = strided_filters.crop_unread_edges(graph)
    if draft.is_scheduled:
        graph = control_flow.lowered(graph)
    else:
        graph = control_flow.functional(onednn_ops.with_onednn_ops(graph))
    return generators.one_for_each_use(graph)


def _is_scheduled(graph: GraphDef, target: Target) -> bool:
    if not (target.is_host and target.rewrites):
        return True
    return (
        control_flow.nesting(graph) >= THREADS_PER_GRAPH
        or any(node.op in _TENSORFLOW_1 for node in nodes.everywhere(graph))
        or onednn_ops.would_miss_any(graph)
    )
