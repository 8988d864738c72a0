"""Turns an `If` into two loops, each of which runs at most once.

On the host, TensorFlow runs a loop's body on the calling thread, but hands a branch to
another thread and waits. That takes longer than a small client's maths.
"""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_pb2 import TensorProto

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import rewrite_scopes, to_graph


def branches_to_loops(graph: GraphDef) -> GraphDef:
    """Replaces each `If` that gives only plain tensors."""
    return rewrite_scopes(
        graph, lambda scope, library: Builder.replacing(scope, library, _replace)
    )


def _replace(builder: Builder, node: NodeDef) -> Replacement | None:
    if node.op not in ("If", "StatelessIf"):
        return None
    dtypes = node.attr["Tout"].list.type
    if tf.resource in dtypes or tf.variant in dtypes:
        return None
    condition = node.input[0]
    yes = builder.op(
        "ToBool", [condition, *nodes.control_inputs(node)], T=builder.dtype(condition)
    )
    no = builder.op("LogicalNot", [yes])
    blanks = [builder.op("Const", value=_empty(dtype), dtype=dtype) for dtype in dtypes]
    first = _once(builder, node, "then_branch", yes, blanks)
    no = builder.after(no, [first.done])
    return _once(builder, node, "else_branch", no, first.outputs)


def _once(
    builder: Builder, node: NodeDef, branch: str, flag: str, otherwise: Sequence[str]
) -> Replacement:
    """Gives what the branch gives if `flag` is true, and else `otherwise`."""
    library = builder.library
    inputs = [flag, *otherwise, *nodes.data_inputs(node)[1:]]
    dtypes = [builder.dtype(tensor) for tensor in inputs]
    results = slice(1, 1 + len(otherwise))

    test = Builder(library)
    condition = test.finish([test.argument(dtype) for dtype in dtypes][:1])

    body = Builder(library)
    operands = [body.argument(dtype) for dtype in dtypes][results.stop :]
    ran = body.inline(to_graph(library[node.attr[branch].func.name]), operands)
    outputs = [body.constant(False, tf.bool), *ran.outputs, *operands]

    loop = builder.op(
        "While",
        inputs,
        T=dtypes,
        cond=library.add(condition),
        body=library.add(body.finish(outputs, [ran.done])),
        output_shapes=[None] * len(inputs),
    )
    return Replacement([f"{loop}:{i}" for i in range(len(inputs))[results]], loop)


def _empty(dtype: int) -> TensorProto:
    return TensorProto(dtype=dtype, tensor_shape=tf.TensorShape([0]).as_proto())
