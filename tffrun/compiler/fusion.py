"""Joins the graphs of several calls into one."""

import dataclasses
from collections.abc import Callable, Sequence

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.compiler import flow
from tffrun.compiler.flow import Symbol
from tffrun.graphs.ir.builder import Builder
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Routine


@dataclasses.dataclass(frozen=True)
class Fused:
    """A closed graph, and the symbol that each of its arguments takes."""

    graph: GraphDef
    inputs: tuple[Symbol, ...]

    def routine(self, at_hand: Sequence[Symbol]) -> Routine:
        position = {symbol: index for index, symbol in enumerate(at_hand)}
        return Routine(
            Blob(self.graph.SerializeToString(deterministic=True)),
            tuple(position[symbol] for symbol in self.inputs),
        )


def fuse(outputs: Sequence[Symbol], inside: Callable[[Symbol], bool]) -> Fused:
    """Returns the graph that computes `outputs` from the symbols not `inside`.

    Each use of a dataset gets one of its own, as it does on TFF's runtime. A shared
    one would carry its shuffle's position from one call into the next.
    """
    fusing = _Fusing(inside)
    for call in flow.upstream(outputs, inside)[0]:
        assert isinstance(call, flow.Call)
        if not only_builds(call):
            made = fusing.run(call).items()
            fusing.tensors.update((s, tensor) for s, tensor in made if inside(s))
    graph = fusing.builder.finish([fusing.read(symbol) for symbol in outputs])
    return Fused(graph, tuple(fusing.inputs))


class _Fusing:
    """The graph so far, the tensor that each symbol has in it, and its arguments."""

    def __init__(self, inside: Callable[[Symbol], bool]) -> None:
        self.builder, self._inside = Builder(), inside
        self.tensors: dict[Symbol, str] = {}
        self.inputs: list[Symbol] = []

    def run(self, call: flow.Call) -> dict[Symbol, str]:
        results = self.builder.inline(call.graph, list(map(self.read, call.inputs)))
        return dict(zip(call.outputs, results.outputs, strict=True))

    def read(self, symbol: Symbol) -> str:
        spec = symbol.spec
        if isinstance(symbol.producer, flow.Call) and self._inside(symbol):
            if spec.is_dataset and only_builds(symbol.producer):
                return self.run(symbol.producer)[symbol]
        elif spec.is_dataset or symbol not in self.tensors:
            self.tensors[symbol] = self.builder.argument(spec.dtype, spec.shape)
            self.inputs.append(symbol)
        return self.tensors[symbol]


def only_builds(call: flow.Call) -> bool:
    """Whether a call just describes pipelines, so that repeating it changes nothing."""
    return (
        all(symbol.spec.is_dataset for symbol in call.outputs)
        and call.effects.can_run_again()
    )
