"""Moves the body of `for element in dataset` into the loop that reads it.

AutoGraph writes that as a scan, whose function is the body, and a reduce that keeps the
scan's last output. As part of the dataset, the body would stay on TensorFlow.
"""

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph


def fuse_scans(graph: GraphDef) -> GraphDef:
    """Fuses each scan that only a reduce reads. Identities must be bypassed."""
    return rewrite_scopes(graph, _rewrite)


def _rewrite(scope: GraphDef, library: Library) -> GraphDef:
    scans = {}
    for node in scope.node:
        if node.op == "ScanDataset":
            readers = nodes.consumers(scope, node.name)
            kinds = [(each.op, nodes.split(each.input[0])[0]) for each in readers]
            if kinds == [("ReduceDataset", node.name)]:
                scans[readers[0].name] = node
    fused = {scan.name for scan in scans.values()}

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.name in fused:
            return Replacement([], builder.op("NoOp", map(nodes.control, node.input)))
        return _fuse(builder, scans[node.name], node) if node.name in scans else None

    return Builder.replacing(scope, library, replace)


def _fuse(builder: Builder, scan: NodeDef, reduce: NodeDef) -> Replacement:
    """The new state is the reduce's and then the scan's, as is what they capture."""
    library = builder.library
    (state, fixed), (scan_state, scan_fixed) = map(_operands, (reduce, scan))
    first, second = (to_graph(library[n.attr["f"].func.name]) for n in (scan, reduce))
    element = nodes.arguments(first)[len(scan_state) :][: -len(scan_fixed) or None]

    step = Builder(library)

    def arguments(tensors: list[str]) -> list[str]:
        return [step.argument(builder.dtype(tensor)) for tensor in tensors]

    so_far, scanned = arguments(state), arguments(scan_state)
    given = [step.argument(a.attr["T"].type, nodes.shape_of(a)) for a in element]
    captured, scan_captured = arguments(fixed), arguments(scan_fixed)
    made = step.inline(first, [*scanned, *given, *scan_captured])
    scanned, output = [*made.outputs[: len(scanned)]], made.outputs[len(scanned) :]
    reduced = step.inline(second, [*so_far, *output, *captured], [made.done])

    dtypes = list(map(builder.dtype, state + scan_state))
    waits = [*nodes.control_inputs(reduce), nodes.control(scan.name)]
    loop = builder.op(
        "ReduceDataset",
        [scan.input[0], *state, *scan_state, *fixed, *scan_fixed, *waits],
        f=library.add(step.finish([*reduced.outputs, *scanned], [reduced.done])),
        Tstate=dtypes,
        Targuments=list(map(builder.dtype, fixed + scan_fixed)),
        output_types=dtypes,
        output_shapes=[None] * len(dtypes),
    )
    return Replacement([f"{loop}:{port}" for port in range(len(state))], loop)


def _operands(node: NodeDef) -> tuple[list[str], list[str]]:
    """Returns the first state, and what the function captures."""
    inputs, count = nodes.data_inputs(node)[1:], len(node.attr["Tstate"].list.type)
    return inputs[:count], inputs[count:]
