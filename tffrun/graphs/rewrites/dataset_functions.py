"""Makes an input pipeline quick to start.

`tf.data` loads a `map`'s function again for each iterator. By default it places and
optimises it as one that may span devices, which takes longer than a small client.
"""

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import renamed

# `tf.data` loads a function with this attribute for one device only. On the host,
# the attribute means nothing else.
_ONE_DEVICE = "experimental_ints_on_device"


def load_for_host_only(graph: GraphDef) -> GraphDef:
    """The graph must have no TensorFlow 1 control flow."""
    graph = nodes.copy(graph)
    functions = {f.signature.name: f for f in graph.library.function}
    for node in nodes.everywhere(graph):
        if node.op.endswith(("Dataset", "DatasetV2")) and node.op != "ReduceDataset":
            for callee in nodes.functions_of(node):
                functions[callee.name].attr[_ONE_DEVICE].b = True
        if node.op == "MapDataset":
            # On one thread, a branch would block the pool that it has to run on.
            body = functions[node.attr["f"].func.name].node_def
            if not any(list(nodes.functions_of(inner)) for inner in body):
                node.attr["use_inter_op_parallelism"].b = False
    return renamed(graph)
