"""Replaces function calls with their bodies, so that other rewrites see it all."""

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph
from tffrun.graphs.rewrites import generators


def inline_calls(graph: GraphDef) -> GraphDef:
    """Inlines every call, unless XLA must compile it or it shares a generator."""
    return rewrite_scopes(graph, inline_scope)


def must_compile(function: FunctionDef) -> bool:
    """Whether it was traced with `jit_compile=True`."""
    return "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b


def inline_scope(scope: GraphDef, library: Library) -> GraphDef:
    """Inlines the calls in `scope`, but not those in its loops and branches."""

    conditional = nodes.downstream(scope, nodes.SWITCHES)

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.op not in nodes.CALLS or node.name in conditional:
            return None
        function = library[node.attr["f"].func.name]
        if must_compile(function) or generators.is_shared(function):
            return None
        callee = inline_scope(to_graph(function), library)
        return builder.inline(
            callee, nodes.data_inputs(node), nodes.control_inputs(node)
        )

    if not any(node.op in nodes.CALLS for node in scope.node):
        return scope
    return Builder.replacing(scope, library, replace)
