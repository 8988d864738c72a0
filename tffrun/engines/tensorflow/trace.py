"""Records where TensorFlow really ran each op."""

import contextlib
from collections.abc import Iterator

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context


@contextlib.contextmanager
def placed_nodes() -> Iterator[list[NodeDef]]:
    """Gives a list that, after the block, has the nodes of the partition graphs."""
    found: list[NodeDef] = []
    context.enable_run_metadata()
    context.export_run_metadata()  # Drops what earlier calls left.
    try:
        yield found
        for function in context.export_run_metadata().function_graphs:
            found += (n for graph in function.partition_graphs for n in graph.node)
    finally:
        context.disable_run_metadata()
