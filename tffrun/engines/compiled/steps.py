"""Finds the compiled step that can take each run of a client's batches."""

import dataclasses
import functools
from collections.abc import Sequence

from tffrun.engines.compiled.batches import Run
from tffrun.engines.compiled.compiler import Compiler
from tffrun.engines.compiled.hlo import Array, Computation, Unsupported
from tffrun.engines.compiled.padding import Pattern
from tffrun.plan.blob import Blob


@dataclasses.dataclass(frozen=True)
class Step:
    """A loop's step, for a state and fixed values of these types.

    Attributes:
        must_pad: Whether to refuse a step, rather than compile it for each size.
    """

    compiler: Compiler
    graph: Blob
    state: tuple[Array, ...]
    fixed: tuple[Array, ...]
    must_pad: bool
    _fitting: set[object] = dataclasses.field(default_factory=set)

    def arguments(self, batch: Sequence[Array]) -> tuple[Array, ...]:
        return (*self.state, *batch, *self.fixed)

    def module(self, batch: Sequence[Array]) -> Computation:
        module = self.compiler.module(self.graph, self.arguments(batch))
        return keeping(module, self.state)

    def pattern(self, run: Run) -> Pattern:
        full = run.with_rows(run.size)

        def make() -> Pattern:
            shorter = self.module(run.with_rows(run.size - 1))
            return Pattern(self.module(full), shorter, run.size)

        return self.compiler.once(
            (Pattern, self.graph.digest, self.arguments(full)), make
        )

    def fit(self, run: Run) -> list[Run]:
        """Returns `run`, or its parts if the padded step cannot take it all."""
        if not run.size or (seen := (run.kind, run.distinct_rows)) in self._fitting:
            return [run]
        try:
            # A batch of one asks too, so that it is not compiled all alone.
            pattern = self.pattern(run) if run.is_padded or self.must_pad else None
        except Unsupported:
            if self.must_pad:
                raise
            return run.exactly()
        if pattern and run.is_padded:
            try:
                for rows in run.distinct_rows - {run.size, run.size - 1}:
                    admit = functools.partial(self._admit, pattern, run, rows)
                    self.compiler.once((pattern, rows), admit)
            except Unsupported:
                return run.exactly()
        self._fitting.add(seen)
        return [run]

    def _admit(self, pattern: Pattern, run: Run, rows: int) -> bool:
        pattern.admit(self.module(run.with_rows(rows)), rows)
        return True


def keeping(module: Computation, state: Sequence[Array]) -> Computation:
    """Returns `module`, if it gives a state of the same types."""
    if module.results != list(state):
        raise Unsupported("What it carries from step to step changes shape.")
    return module
