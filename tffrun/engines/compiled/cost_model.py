"""Decides whether compiling a pass pays, from its graph and its sizes alone.

The two engines round differently. So the choice must not depend on timing, on what is
compiled already, or on how many rounds have run, or a run would not repeat to the bit.
"""

import dataclasses
import math
from collections.abc import Iterable

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.engines.compiled.hlo import Unsupported
from tffrun.engines.compiled.roofline import USUAL_TURNS
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Outlook
from tffrun.plan.stages import Call, Script

ROUNDS = 100  # Within which compiling must be paid back.

# Rough seconds on a CPU, where an op is one of a step's. All are fitted to the speed
# benchmark, except that for lowering, which is an estimate.
_TO_COMPILE, _TO_COMPILE_AN_OP, _TO_LOWER_AN_OP = 2.0, 0.012, 0.0005
_SAVED_ON_A_CLIENT, _SAVED_ON_AN_OP = 2.5e-4, 5e-7  # On a CPU.
# For a byte of the model, each time it is used: on a CPU, XLA's matrix products are
# slower than oneDNN's.
_LOST_ON_A_BYTE = 4e-11
_USUAL_BATCH = 32

_FREE = frozenset({"Const", "NoOp", "Identity"})


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a client's graph tells of its cost.

    Attributes:
        written: How many ops its steps have.
        run: How many a step for each element is likely to run.
        around: How many a client runs outside its steps.
        variable_bytes: Of the variables that it makes.
        has_short_batches: Whether a batch's first axis may differ.
        has_open_shapes: Whether a batch's axes after the first, or a tensor argument's,
            may differ from client to client. Each shape is compiled anew.
    """

    written: int
    run: int
    around: int
    variable_bytes: int
    has_convolution: bool
    has_short_batches: bool
    has_open_shapes: bool


@dataclasses.dataclass(frozen=True)
class Saving:
    """The seconds that the compiled engine saves, or loses if negative."""

    on_a_step: float
    on_a_client: float


def survey(graph: GraphDef, script: Script, *, takes_key: bool) -> Survey:
    steps = [_parse(loop.step) for loop in script.loops()]
    calls = [_parse(stage.graph) for stage in script.stages if isinstance(stage, Call)]
    batches = [c.shape for loop in script.loops() for c in loop.components]
    shapes = [shape and shape[1:] for shape in batches]
    shapes += map(nodes.shape_of, nodes.arguments(graph)[: -1 if takes_key else None])
    variables = (node for node in graph.node if node.op == "VarHandleOp")

    def count(graphs: Iterable[GraphDef], turns: int) -> int:
        return sum(_count(g.node, Library(g.library.function), turns) for g in graphs)

    return Survey(
        written=count(steps, 1),
        run=count(steps, USUAL_TURNS),
        around=count(calls, USUAL_TURNS),
        variable_bytes=sum(
            4 * abs(math.prod(d.size for d in v.attr["shape"].shape.dim))
            for v in variables
        ),
        has_convolution=any("Conv" in node.op for node in nodes.everywhere(graph)),
        has_short_batches=any(shape and shape[0] is None for shape in batches),
        has_open_shapes=any(shape is None or None in shape for shape in shapes),
    )


def check(found: Survey, outlook: Outlook, model_bytes: int, *, on_cpu: bool) -> None:
    """Raises `Unsupported` if the graph shows that compiling would not pay.

    What a GPU would save shows only in the lowered program: see `check_saving`.
    """
    if found.has_open_shapes:
        raise Unsupported(
            "Its tensors may differ in shape, and each shape is compiled anew."
        )
    if not on_cpu:
        return
    if found.has_convolution:
        raise Unsupported("It has convolutions, which TensorFlow runs faster on a CPU.")
    saving = Saving(found.run * _SAVED_ON_AN_OP, _SAVED_ON_A_CLIENT)
    check_saving(found, outlook, saving)
    lost = model_bytes * _LOST_ON_A_BYTE
    uses = found.run / max(1, found.written)
    net = Saving(saving.on_a_step - uses * lost, saving.on_a_client - lost)
    if not _pays(found, outlook, net):
        raise Unsupported(
            "Its time goes to large ops, which TensorFlow runs as fast on a CPU."
        )


def check_saving(found: Survey, outlook: Outlook, saving: Saving) -> None:
    if not _pays(found, outlook, saving):
        raise Unsupported("It is too little work to pay for compiling.")


def _pays(found: Survey, outlook: Outlook, saving: Saving) -> bool:
    saved = outlook.clients * saving.on_a_client + outlook.steps * saving.on_a_step
    to_compile = _TO_COMPILE + found.written * _TO_COMPILE_AN_OP
    to_lower = _sizes_of_last_batch(found, outlook) * found.written * _TO_LOWER_AN_OP
    return ROUNDS * saved >= to_compile + to_lower


def _sizes_of_last_batch(found: Survey, outlook: Outlook) -> float:
    """Returns how many are likely to turn up in `ROUNDS` rounds of new clients.

    The step is lowered once for each, to prove that padding changes nothing.
    """
    if not found.has_short_batches:
        return 0
    size = max(outlook.batch_sizes, default=_USUAL_BATCH)
    return size * (1 - (1 - 1 / size) ** (ROUNDS * outlook.clients))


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
