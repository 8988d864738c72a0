"""Keeps graphs rewritten and loaded."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import cachetools
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.errors import Malformed
from tffrun.execution import eager, index_flag, stopwatch
from tffrun.execution.cache import Cache
from tffrun.execution.cancellation import Cancellation
from tffrun.graphs import effects, pipeline
from tffrun.graphs.ir import nodes
from tffrun.graphs.pipeline import Draft, Form, Target
from tffrun.graphs.rewrites import divisors, index_checks
from tffrun.graphs.rows import recognition
from tffrun.graphs.rows.recognition import RowPipeline
from tffrun.plan.blob import Blob

Callee = Callable[[Sequence[tf.Tensor], Cancellation], list[tf.Tensor]]

# TensorFlow does not say what a loaded graph takes, so it is estimated from the size
# of the serialised one. Kernels take far more than their nodes' text. Constants, which
# are what makes a graph large, are only copied a few times.
_BYTES_FOR_A_LOAD = 2**17
_KERNEL_FACTOR, _MAX_BYTES_OF_NODES = 40, 2**20
_CONSTANT_FACTOR = 6
_IN_USE = 16

_T = TypeVar("_T")


class Executable:
    """A serialised closed graph, for one target.

    It does nothing until it is used. Any thread may use it, and waits only for others
    that need this same graph.
    """

    def __init__(self, graph: Blob, target: Target) -> None:
        self._graph, self._target = graph, target
        self._made: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    @property
    def draft(self) -> Draft:
        return self._once("draft", self._begin)

    @property
    def row_pipeline(self) -> RowPipeline | None:
        """What the dataset that it makes is, if that is one."""
        return self._once("rows", lambda: recognition.recognise(self.draft.graph))

    def load(self, form: Form, donated: tuple[int, ...] = ()) -> Callee:
        """The arguments at `donated` come in variables, which the call empties."""
        return self._once(
            (form, donated), lambda: self._load(self.final_graph(form, donated))
        )

    def final_graph(self, form: Form, donated: tuple[int, ...] = ()) -> GraphDef:
        graph = pipeline.finish(self.draft, form, donated)
        return divisors.broadcast_after_dividing(graph) if donated else graph

    def _once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._made:
            with stopwatch.COMPILING, self._lock:
                if key not in self._made:
                    self._made[key] = make()
        return self._made[key]

    def _begin(self) -> Draft:
        try:
            graph = GraphDef.FromString(bytes(self._graph.data))
        except DecodeError:
            raise Malformed("A graph cannot be read.") from None
        return pipeline.begin(graph, self._target)

    def _load(self, graph: GraphDef) -> Callee:
        is_scheduled = self.draft.is_scheduled
        # TensorFlow's optimiser pays only for a loop that it can see into.
        has_loop = any(node.op in nodes.LOOPS for node in nodes.everywhere(graph))
        load = functools.partial(
            eager.Function,
            graph,
            optimize=self._target.rewrites and is_scheduled and has_loop,
            in_one_thread=not is_scheduled,
        )
        remembers = effects.of(graph).when_called & effects.REMEMBERED
        callee: Callee = functools.partial(_call_afresh, load) if remembers else load()
        if index_checks.takes_flag(graph):
            device = self._target.device
            return functools.partial(index_flag.call_with_flag, callee, device)
        return callee


class Executables:
    """Finds executables in a cache, and holds the last few even if that cannot.

    Any thread may use it.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._in_use: cachetools.LRUCache[Hashable, Executable]
        self._in_use = cachetools.LRUCache(_IN_USE)
        self._lock = threading.Lock()

    def get(self, graph: Blob, target: Target, copy: int = 0) -> Executable:
        """Each `copy` is loaded apart from the others."""
        key = graph.digest, target, copy
        with self._lock:
            if (found := self._in_use.get(key)) is None:
                found = self._in_use[key] = self._cache.setdefault(
                    key, Executable(graph, target), _bytes_when_loaded(graph)
                )
            return found


def _bytes_when_loaded(graph: Blob) -> int:
    kernels = _KERNEL_FACTOR * min(len(graph), _MAX_BYTES_OF_NODES)
    return _BYTES_FOR_A_LOAD + kernels + _CONSTANT_FACTOR * len(graph)


def _call_afresh(
    load: Callable[[], Callee], inputs: Sequence[tf.Tensor], cancel: Cancellation
) -> list[tf.Tensor]:
    with stopwatch.COMPILING:
        function = load()
    return eager.keep_alive(function, function(inputs, cancel))
