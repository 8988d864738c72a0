"""Makes an input pipeline quick to start.

`tf.data` loads a `map`'s function again for each iterator. By default it places and
optimises it as one that may span devices, which takes longer than a small client.
"""

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import renamed

# `tf.data` loads a function with this attribute for one device only. The attribute
# also changes the ops for a function's int32 arguments and results, which `tf.data`'s
# optimiser then fails on. So a function that has any goes without.
_ONE_DEVICE = "experimental_ints_on_device"


def load_for_host_only(graph: GraphDef) -> GraphDef:
    """The graph must have no TensorFlow 1 control flow."""
    graph = nodes.copy(graph)
    functions = {f.signature.name: f for f in graph.library.function}
    for node in nodes.everywhere(graph):
        for callee in nodes.functions_of(node) if nodes.makes_dataset(node) else ():
            signature = functions[callee.name].signature
            ends = (*signature.input_arg, *signature.output_arg)
            if all(end.type != tf.int32 for end in ends):
                functions[callee.name].attr[_ONE_DEVICE].b = True
        if node.op == "MapDataset":
            # On one thread, a branch would block the pool that it has to run on.
            body = functions[node.attr["f"].func.name].node_def
            if not any(list(nodes.functions_of(inner)) for inner in body):
                node.attr["use_inter_op_parallelism"].b = False
    return renamed(graph)
