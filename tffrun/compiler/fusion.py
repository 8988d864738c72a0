"""Joins the graphs of several calls into one."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.compiler import flow
from tffrun.compiler.flow import Slot
from tffrun.graphs import state
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.transport.blobs import Blob
from tffrun.transport.stages import Routine

_READS = re.compile("ReduceDataset|Iterator|DatasetToSingleElement|File")


@dataclasses.dataclass(frozen=True)
class Linked:
    """A closed graph, and the slot that each of its arguments takes."""

    graph: GraphDef
    inputs: tuple[Slot, ...]

    def routine(self, at_hand: Sequence[Slot]) -> Routine:
        position = {slot: index for index, slot in enumerate(at_hand)}
        return Routine(
            Blob(self.graph.SerializeToString(deterministic=True)),
            tuple(position[slot] for slot in self.inputs),
        )


def link(outputs: Sequence[Slot], inside: Callable[[Slot], bool]) -> Linked:
    """Returns the graph that computes `outputs` from the slots not `inside`.

    Each use of a dataset gets one of its own, as it does on TFF's runtime. A shared
    one would carry its shuffle's position from one call into the next.
    """
    builder = Builder()
    tensors: dict[Slot, str] = {}
    inputs: list[Slot] = []

    def run(call: flow.Call) -> dict[Slot, str]:
        results = builder.inline(call.graph, [read(slot) for slot in call.inputs])
        return dict(zip(call.outputs, results.outputs, strict=True))

    def read(slot: Slot) -> str:
        if isinstance(slot.producer, flow.Call) and inside(slot):
            if slot.spec.is_dataset and _only_builds(slot.producer):
                return run(slot.producer)[slot]
        elif slot.spec.is_dataset or slot not in tensors:
            tensors[slot] = builder.argument(slot.spec.dtype, slot.spec.shape)
            inputs.append(slot)
        return tensors[slot]

    for call in flow.upstream(outputs, inside)[0]:
        assert isinstance(call, flow.Call)
        if not _only_builds(call):
            tensors.update((s, tensor) for s, tensor in run(call).items() if inside(s))
    return Linked(builder.finish([read(slot) for slot in outputs]), tuple(inputs))


def _only_builds(call: flow.Call) -> bool:
    """Whether a call just describes pipelines, so that repeating it changes nothing."""
    return all(slot.spec.is_dataset for slot in call.outputs) and not any(
        state.is_random(node) or _READS.search(node.op)
        for node in nodes.everywhere(call.graph)
    )
