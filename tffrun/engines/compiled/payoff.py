"""Decides whether compiling a pass pays, from its graph and its sizes alone.

The two engines round differently. So the choice must not depend on timing, on what is
compiled already, or on how many rounds have run, or a run would not repeat to the bit.
"""

import dataclasses
import math
from collections.abc import Iterable

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Outlook
from tffrun.plan.stages import Script

ROUNDS = 100  # Within which compiling must be paid back.

# Rough seconds, fitted to the speed benchmark. A GPU's are guesses.
_TO_COMPILE, _TO_COMPILE_AN_OP = 2.0, 0.012
_SAVED_ON_A_CLIENT = {"CPU": 2.5e-4, "GPU": 2e-3}
_SAVED_ON_AN_OP = {"CPU": 5e-7, "GPU": 1e-5}
# For a byte of the model, each time it is used: on a CPU, XLA's matrix products are
# slower than oneDNN's.
_LOST_ON_A_BYTE = 4e-11
_USUAL_TURNS = 20  # Of a loop within a step, such as a recurrent layer's.

_FREE = frozenset({"Const", "NoOp", "Identity"})


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a client's graph tells of its cost.

    Attributes:
        written: How many ops its steps have.
        run: How many a step for each element is likely to run.
        variable_bytes: Of the variables that it makes.
        has_open_shapes: Whether a batch's axes after the first, or a tensor argument's,
            may differ from client to client. Each shape is compiled anew.
    """

    written: int
    run: int
    variable_bytes: int
    has_convolution: bool
    has_open_shapes: bool


def survey(graph: GraphDef, script: Script, *, takes_key: bool) -> Survey:
    steps = [_parse(loop.step) for loop in script.loops()]
    shapes = [
        c.shape and c.shape[1:] for loop in script.loops() for c in loop.components
    ]
    shapes += map(nodes.shape_of, nodes.arguments(graph)[: -1 if takes_key else None])
    variables = (node for node in graph.node if node.op == "VarHandleOp")
    return Survey(
        sum(_count(s.node, Library(s.library.function), 1) for s in steps),
        sum(_count(s.node, Library(s.library.function), _USUAL_TURNS) for s in steps),
        sum(
            4 * abs(math.prod(d.size for d in v.attr["shape"].shape.dim))
            for v in variables
        ),
        any("Conv" in node.op for node in nodes.everywhere(graph)),
        any(shape is None or None in shape for shape in shapes),
    )


def objection(
    found: Survey, outlook: Outlook, model_bytes: int, *, on_cpu: bool
) -> str:
    """Returns why compiling would not pay, or nothing if it would."""
    if found.has_open_shapes:
        return "Its tensors may differ in shape, and each shape is compiled anew."
    if on_cpu and found.has_convolution:
        return "It has convolutions, which TensorFlow runs faster on a CPU."
    kind = "CPU" if on_cpu else "GPU"
    needed = (_TO_COMPILE + found.written * _TO_COMPILE_AN_OP) / ROUNDS
    saved = outlook.clients * _SAVED_ON_A_CLIENT[kind]
    saved += outlook.steps * found.run * _SAVED_ON_AN_OP[kind]
    if saved < needed:
        return "It is too little work to pay for compiling."
    uses = outlook.clients + outlook.steps * found.run / max(1, found.written)
    if on_cpu and saved - uses * model_bytes * _LOST_ON_A_BYTE < needed:
        return "Its time goes to large ops, which TensorFlow runs as fast on a CPU."
    return ""


def _parse(graph: Blob) -> GraphDef:
    return GraphDef.FromString(bytes(graph.data))


def _count(scope: Iterable[NodeDef], library: Library, turns: int) -> int:
    total = 0
    for node in scope:
        total += node.op not in _FREE and not node.op.startswith("_")
        for callee in nodes.functions_of(node):
            inner = _count(library[callee.name].node_def, library, turns)
            total += inner * (turns if node.op in nodes.LOOPS else 1)
    return total
