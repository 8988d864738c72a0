"""Joins the graphs of several calls into one."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs.builder import Builder
from tffrun.planning import flow
from tffrun.planning.flow import Slot
from tffrun.wire.blobs import Blob
from tffrun.wire.stages import Routine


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

    Each use of a dataset gets a copy of its own, as it does on TFF's runtime. A
    shared one would carry its shuffle's position from one call into the next.
    """
    calls, _ = flow.upstream(outputs, inside)
    uses = collections.Counter([*outputs, *(s for call in calls for s in call.inputs)])
    builder = Builder()
    tensors: dict[Slot, str] = {}
    inputs: list[Slot] = []

    def read(slot: Slot) -> str:
        if slot.producer is not None and inside(slot):
            if slot.spec.is_dataset and uses[slot] > 1:
                serialized = builder.op(
                    "DatasetToGraphV2", [tensors[slot]], external_state_policy=1
                )
                return builder.op("DatasetFromGraph", [serialized])
        elif slot.spec.is_dataset or slot not in tensors:
            tensors[slot] = builder.argument(slot.spec.dtype, slot.spec.shape)
            inputs.append(slot)
        return tensors[slot]

    for call in calls:
        assert isinstance(call, flow.Call)
        results = builder.inline(call.graph, [read(slot) for slot in call.inputs])
        for slot, tensor in zip(call.outputs, results.outputs, strict=True):
            if inside(slot):
                tensors[slot] = tensor
    return Linked(builder.finish([read(slot) for slot in outputs]), tuple(inputs))
