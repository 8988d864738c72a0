"""Decides which rewrites a graph gets, and keeps the results loaded."""

import enum
import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.engines.devices import THREADS_PER_SLOT, Device
from tffrun.engines.tensorflow import datasets, eager
from tffrun.engines.tensorflow.xla import Compilation
from tffrun.errors import Malformed
from tffrun.graphs import state
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library
from tffrun.graphs.rewrites import (
    batches,
    branches,
    constants,
    control_flow,
    dataset_functions,
    identities,
    inlining,
    loop_state,
    loops,
    overwrites,
    placement,
    repeats,
)
from tffrun.graphs.rewrites.kernels import Kernels
from tffrun.plan.blob import Blob

Callee = Callable[[Sequence[tf.Tensor], eager.Cancellation], list[tf.Tensor]]

# TensorFlow 1's control flow and variables. Only a scheduled graph can have them.
_TENSORFLOW_1 = nodes.SWITCHES | {"VariableV2"}
# TensorFlow swaps in oneDNN's kernels for these, but not within a functional loop.
_FASTER_WITH_ONEDNN = frozenset({"Conv2D", "Conv3D", "DepthwiseConv2dNative"})


class Form(enum.Enum):
    """How an executable takes the datasets that are `batchable`."""

    DATASETS = enum.auto()
    BATCHES = enum.auto()
    COMPILED = enum.auto()  # As batches, with the step compiled by XLA.


class Executable:
    """A graph for one device. Each form loads on first use, from any thread.

    Args:
        graph: A serialised closed graph.
        device: Where its variables and maths go.
        rewrites: Whether to speed it up. It is placed either way.
        in_one_thread: Whether each call on the host should keep to one thread.
    """

    def __init__(
        self, graph: Blob, device: Device, *, rewrites: bool, in_one_thread: bool
    ) -> None:
        try:
            self._graph = GraphDef.FromString(bytes(graph.data))
        except DecodeError:
            raise Malformed("A graph cannot be read.") from None
        state.refuse_callbacks(self._graph)
        results = nodes.results(self._graph)
        self.gives_datasets = any(r.attr["T"].type == tf.variant for r in results)
        if not self.gives_datasets:
            self._graph = state.with_anonymous_tables(self._graph)
        self._device = device
        self._rewrites = rewrites
        self._in_one_thread = in_one_thread
        self._loaded: dict[Form, Callee] = {}
        self._repeated: dict[Hashable, Callee | None] = {}
        self._lock = threading.Lock()

        if rewrites or not device.is_host:
            self._graph = inlining.inline_calls(self._graph)
        self.batchable: dict[int, tuple[int, ...]] = {}
        if rewrites:
            self._graph = overwrites.drop_overwritten_assignments(self._graph)
            self._graph = constants.fill_on_demand(self._graph)
            # A loop with a seeded random op is loaded anew for each call. That is
            # worth it to reach a device, but on the host a reduce is quicker.
            if not (device.is_host and self._has_restarting_reduce()):
                self.batchable = batches.batchable(self._graph)

    @functools.cached_property
    def compilation(self) -> Compilation:
        compilation = Compilation()
        if any(map(state.is_random, nodes.everywhere(self._graph))):
            compilation.give_up("XLA would give every worker the same random numbers")
        return compilation

    @functools.cached_property
    def randomness(self) -> datasets.Randomness:
        return datasets.Randomness.of(self._graph)

    def load(self, form: Form) -> Callee:
        if form not in self._loaded:
            with self._lock:
                if form not in self._loaded:
                    self._loaded[form] = self._load(self.final_graph(form))
        return self._loaded[form]

    def load_repeated(self, times: int, carried: repeats.Carried) -> Callee | None:
        """Like `load`, for several calls in one, each of which takes ready batches.

        Returns None unless the graph runs op after op, can stay loaded, and is
        self-contained, so that it waits for nothing and may run again unseen.
        """
        with self._lock:
            if (key := (times, carried)) not in self._repeated:
                self._repeated[key] = self._load_repeated(times, carried)
            return self._repeated[key]

    def _load_repeated(self, times: int, carried: repeats.Carried) -> Callee | None:
        arguments = nodes.arguments(self._graph)
        datasets = sum(argument.attr["T"].type == tf.variant for argument in arguments)
        if self._is_scheduled or self.gives_datasets or datasets > len(self.batchable):
            return None
        graph = self.final_graph(Form.BATCHES)
        remembers = state.outlives_a_call(graph.node, Library(graph.library.function))
        if remembers or not state.is_self_contained(graph):
            return None
        return self._load(repeats.repeated(graph, times, carried))

    def final_graph(self, form: Form) -> GraphDef:
        graph = self._graph
        is_modern = not any(n.op in _TENSORFLOW_1 for n in nodes.everywhere(graph))
        if self._rewrites and is_modern:
            graph = dataset_functions.load_for_host_only(graph)
        if form is not Form.DATASETS:
            graph = batches.take_batches(graph, compiled=form is Form.COMPILED)
        if self._rewrites:
            graph = loops.reduce_to_loops(graph)
        if self._in_one_thread and not self._is_scheduled:
            graph = branches.branches_to_loops(graph)
        if self._rewrites and is_modern:
            graph = identities.bypass_identities(graph)
            graph = loop_state.drop_unread_loop_state(graph)
        if not self._device.is_host:
            kernels = Kernels(self._device.type)
            graph = placement.place(graph, self._device.name, kernels)
        if self._is_scheduled:
            return control_flow.lowered(graph)
        return control_flow.functional(graph)

    @functools.cached_property
    def _is_scheduled(self) -> bool:
        """Whether the graph runs flat, on the executor that schedules op by op."""
        if not (self._device.is_host and self._rewrites):
            return True
        return control_flow.nesting(self._graph) >= THREADS_PER_SLOT or any(
            node.op in _TENSORFLOW_1 or node.op in _FASTER_WITH_ONEDNN
            for node in nodes.everywhere(self._graph)
        )

    def _load(self, graph: GraphDef) -> Callee:
        # TensorFlow's optimiser pays only for a loop that it can see into.
        has_loop = any(node.op in nodes.LOOPS for node in nodes.everywhere(graph))
        load = functools.partial(
            eager.Function,
            graph,
            optimize=self._rewrites and self._is_scheduled and has_loop,
            in_one_thread=self._in_one_thread and not self._is_scheduled,
        )
        if state.outlives_a_call(graph.node, Library(graph.library.function)):
            return functools.partial(_call_afresh, load)
        return load()

    def _has_restarting_reduce(self) -> bool:
        library = Library(self._graph.library.function)
        return any(
            node.op == "ReduceDataset" and loops.restarts_state(node, library)
            for node in self._graph.node
        )


def _call_afresh(
    load: Callable[[], Callee], inputs: Sequence[tf.Tensor], cancel: eager.Cancellation
) -> list[tf.Tensor]:
    function = load()
    return eager.keep_alive(function, function(inputs, cancel))
