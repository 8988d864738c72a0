"""What the compiled engine knows of a pass, from one round to the next."""

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from tffrun.engines.compiled import cost_model
from tffrun.engines.compiled.hlo import Array, Computation
from tffrun.engines.compiled.store import Store
from tffrun.execution import stopwatch
from tffrun.graphs import batch_sizes
from tffrun.graphs.pipeline import Draft
from tffrun.graphs.staging import cutting
from tffrun.plan.blob import Blob
from tffrun.plan.clients import Shared
from tffrun.plan.stages import Call, Script

if TYPE_CHECKING:
    from tffrun.engines.compiled.compiler import Compiler


class Program:
    """Any thread may use it.

    Attributes:
        script: The client's work in stages, unless there is an `obstacle`.
        obstacle: Why it cannot be compiled, as far as that shows before lowering.
    """

    def __init__(self, work: Draft, fold: Draft | None, store: Store) -> None:
        self.obstacle = ""
        self._fold, self._store = fold, store
        self._compiler: Compiler | None = None
        self._lock = threading.Lock()
        try:
            self.script = cutting.cut(work.graph)
        except cutting.Uncuttable as error:
            self.obstacle = str(error)
            return
        if not self.script.loops():
            calls = (stage for stage in self.script.stages if isinstance(stage, Call))
            found = next((call.obstacle for call in calls if call.obstacle), "")
            self.obstacle = found and f"It has {found}."
        self.survey = cost_model.survey(
            work.graph, self.script, takes_key=work.takes_key
        )
        self.batch_sizes = batch_sizes.named_in(work.graph)

    def model_bytes(self, shared: Shared) -> int:
        """A model is a client's variables, or else among the values that all get."""
        return max(shared.nbytes, self.survey.variable_bytes)

    @functools.cached_property
    @stopwatch.COMPILING
    def fold(self) -> tuple[Script, Call] | None:
        """The fold, if it can be compiled whole."""
        if self._fold is None or self._fold.effects.all:
            return None
        try:
            script = cutting.cut(self._fold.graph)
        except cutting.Uncuttable:
            return None
        match script.stages:
            case [Call(obstacle="") as call] if call.outputs == script.results:
                return script, call
        return None

    @property
    def compiler(self) -> "Compiler":
        """JAX is loaded only when something is to be compiled."""
        from tffrun.engines.compiled.compiler import Compiler

        with self._lock:
            self._compiler = self._compiler or Compiler(self._lower, self._store)
            return self._compiler

    def _lower(self, graph: Blob, types: Sequence[Array]) -> Computation:
        from tffrun.engines.compiled import lowering

        key = tf.__version__, graph.digest, tuple(types)
        return self._store.fetch(key, lambda: lowering.lower(graph, types))
