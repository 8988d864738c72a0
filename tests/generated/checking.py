"""Runs a program in several ways, which must agree."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.generated import passes
from tests.generated.programs import Program

# Without the key that this gives each graph, stock reuses no session between calls.
_ADD_CACHE_KEYS = (
    "tensorflow_federated.python.core.environments.tensorflow_backend"
    ".compiled_computation_transformations.transform_tf_add_ids"
)


@contextlib.contextmanager
def connected(**ways: list[str]) -> Iterator[dict[str, tffrun.Cluster]]:
    """Connects to each list of workers. The one named `plain` gets no rewrites."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(tffrun.connect(workers, rewrites=name != "plain"))
            for name, workers in ways.items()
        }


@dataclasses.dataclass(frozen=True)
class Checker:
    """`clusters` are named for messages. The first is what the others are held to."""

    clusters: Mapping[str, tffrun.Cluster]
    stock: Callable[..., Any] | None

    def disagreement(self, program: Program) -> str | None:
        """Says which two ways of running `program` differ first, if any do."""
        clients = passes.cohort(program)
        computation = passes.trace(program, clients)

        def run(name: str, clients: passes.Cohort) -> Any:
            context = tff.framework.get_context_stack().install(
                self.clusters[name].context
            )
            with context, tffrun.seeded(1):
                return computation(clients)

        first, *others = self.clusters
        name = first
        try:
            expected = run(first, clients)
            for name in [*others, first]:
                if difference := _difference(run(name, clients), expected):
                    return f"{name} differs from {first}: {difference}"
            if not (self.stock and _stock_has_an_answer(program)):
                return None
            if program.has("seeded") and len(clients) > 1:
                # On stock, a client may carry on with an earlier one's generator.
                clients = clients[-1:]
                expected = run(first, clients)
        except tffrun.Error as error:
            return f"{name} fails: {error}"
        with mock.patch(_ADD_CACHE_KEYS, lambda compiled: (compiled, False)):
            difference = _difference(self.stock(computation, clients), expected)
        return difference and f"stock differs from {first}: {difference}"


def _stock_has_an_answer(program: Program) -> bool:
    """Stock passes no dataset between its sequence operators and TensorFlow code.

    And without its cache keys, a seeded draw in such an operator starts over for each
    element, which it does not do as users run it.
    """
    if program.has("unseeded") or (
        program.has("sequence") and program.has("transform")
    ):
        return False
    for place, part in enumerate(program.passes):
        draws = any(each.kind.startswith("seeded") for each in part.walk())
        is_read = any(each.kind.endswith("work") for each in program.passes[place:])
        if part.kind.startswith("sequence") and draws:
            return False
        if part.kind == "sequence_map" and is_read:
            return False
    return True


def _difference(found: Any, expected: Any) -> str | None:
    for one, other in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        is_float = np.asarray(one).dtype.kind == "f"
        if not (np.isclose(one, other, 1e-3, 1e-3) if is_float else one == other):
            return f"{one!r} against {other!r}"
    return None
