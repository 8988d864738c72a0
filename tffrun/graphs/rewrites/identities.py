"""Drops the `Identity` nodes that tracing and inlining leave between real ops."""

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library, rewrite_scopes


def bypass_identities(graph: GraphDef) -> GraphDef:
    """Has the readers of an identity read its input, and wait for what it waited for.

    The graph must have no TensorFlow 1 control flow or variables, where an identity
    has a meaning.
    """
    return rewrite_scopes(graph, _bypass)


def _bypass(scope: GraphDef, _: Library) -> GraphDef:
    resolve = _Identities(scope).resolve
    rewritten = nodes.copy(scope)
    for node in rewritten.node:
        inputs = [found for reference in node.input for found in resolve(reference)]
        data = [name for name in inputs if not name.startswith("^")]
        waits = dict.fromkeys(name for name in inputs if name.startswith("^"))
        if not (node.op == "_Retval" and waits):  # A result cannot wait.
            node.input[:] = [*data, *waits]
    return rewritten


class _Identities:
    """The identities of a scope that have no device."""

    def __init__(self, scope: GraphDef) -> None:
        self._nodes = {
            n.name: n for n in scope.node if n.op == "Identity" and not n.device
        }
        self._inputs: dict[str, list[str]] = {}  # Of each, once they are resolved.

    def resolve(self, reference: str) -> tuple[str, ...]:
        """Returns what to use in place of `reference`, and then further waits."""
        name, port = nodes.split(reference)
        if name not in self._nodes:
            return (reference,)
        if name not in self._inputs:
            own = self._nodes[name].input
            self._inputs[name] = [found for i in own for found in self.resolve(i)]
        source, *waits = self._inputs[name]
        return (nodes.control(source) if port == nodes.CONTROL else source, *waits)
