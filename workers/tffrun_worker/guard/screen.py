"""Checks the graphs that a driver sends, and gives those that run in their place."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun import errors
from tffrun.execution import recipes
from tffrun.execution.cache import Cache
from tffrun.graphs.rewrites.blanks import with_blanks
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Pass, Routine
from tffrun.plan.values import Dataset
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs
from tffrun_worker.guard import canonical, digests, ops
from tffrun_worker.guard.rules import Forbidden

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Screen:
    """Its methods raise `Forbidden`. Any thread may use it.

    Attributes:
        numbers_nodes: Whether graphs also lose their names, as approved ones must.
    """

    cache: Cache
    numbers_nodes: bool = False

    def graph(self, blob: Blob, blanks: tuple[int, ...] = ()) -> Blob:
        """`blanks` are the arguments that will be 0 or empty, such as a file's name."""

        def screened() -> Blob:
            graph = _cleaned(blob)
            ops.check(with_blanks(graph, blanks))
            graph = canonical.numbered(graph) if self.numbers_nodes else graph
            return Blob(graph.SerializeToString(deterministic=True))

        return self._once((Screen, self.numbers_nodes, blob.digest, blanks), screened)

    def digest(self, blob: Blob) -> str:
        """Also of a graph that `graph` refuses, if it can be read."""
        return self._once(
            (Screen, blob.digest),
            lambda: digests.of_graph(canonical.numbered(_cleaned(blob))),
        )

    def routine(self, routine: Routine) -> Routine:
        return Routine(self.graph(routine.graph), routine.inputs)

    def pass_(self, pass_: Pass) -> Pass:
        return dataclasses.replace(
            pass_,
            work=self.routine(pass_.work),
            zero=pass_.zero and self.routine(pass_.zero),
            fold=pass_.fold and self.routine(pass_.fold),
        )

    def dataset(self, dataset: Dataset) -> Dataset:
        """Each blob that it names must be with it, even if its batches are cached."""
        recipe, blobs = recipes.unpack(dataset), Blobs()
        graph = blobs.refer(self.graph(recipe.graph, recipe.blanks))
        whole = pb.Recipe(graph=graph, constants=recipe.tensors).SerializeToString()
        parts = (*blobs.values(), *dataset.parts)
        return dataclasses.replace(dataset, recipe=Blob(whole), parts=parts)

    def _once(self, key: tuple[Any, ...], make: Callable[[], _T]) -> _T:
        if (found := self.cache.get(key)) is None:
            try:
                found = make()
            except Forbidden:
                raise
            except Exception as error:  # What cannot be checked does not run.
                raise Forbidden(
                    "op",
                    "This worker is guarded, and cannot check a graph. "
                    + errors.describe(error),
                ) from None
            self.cache.put(key, found, len(found))  # type: ignore[arg-type]
        return found


def _cleaned(blob: Blob) -> GraphDef:
    return canonical.cleaned(GraphDef.FromString(bytes(blob.data)))
