"""The functions that a graph calls, and their conversion to and from graphs."""

import hashlib
from collections.abc import Callable, Iterable

from tensorflow.core.framework.attr_value_pb2 import NameAttrList
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes


class Library:
    """A growing set of functions, each named after its content.

    TensorFlow's names come from a counter, so two programs readily give one name
    to different functions, and two names to one function.
    """

    def __init__(self, functions: Iterable[FunctionDef] = ()) -> None:
        self._functions: dict[str, FunctionDef] = {}
        self.include(functions)

    def __getitem__(self, name: str) -> FunctionDef:
        return self._functions[name]

    def include(self, functions: Iterable[FunctionDef]) -> None:
        """Takes in functions that are named after their content already."""
        self._functions.update((f.signature.name, f) for f in functions)

    def add(self, graph: GraphDef, **flags: bool) -> str:
        """Adds `graph` as a function with these attributes, and returns its name."""
        function = to_function(graph)
        for name, value in flags.items():
            function.attr[name].b = value
        return self.insert(function)

    def replace(self, callee: NameAttrList, graph: GraphDef) -> None:
        """Has `callee` name `graph`, with the attributes of the function it named."""
        function = to_function(graph)
        for name, value in self[callee.name].attr.items():
            if name != "_input_shapes":
                function.attr[name].CopyFrom(value)
        callee.name = self.insert(function)

    def insert(self, function: FunctionDef) -> str:
        """Names `function` after its content, keeps it, and returns the name."""
        function.signature.name = ""
        content = function.SerializeToString(deterministic=True)
        function.signature.name = "f_" + hashlib.sha256(content).hexdigest()[:24]
        self._functions[function.signature.name] = function
        return function.signature.name

    def reachable(self, callers: Iterable[NodeDef]) -> list[FunctionDef]:
        """Returns the functions that `callers` need, callees first."""
        found: dict[str, FunctionDef] = {}
        self._collect(callers, found)
        return list(found.values())

    def _collect(
        self, callers: Iterable[NodeDef], found: dict[str, FunctionDef]
    ) -> None:
        for node in callers:
            for callee in nodes.functions_of(node):
                if callee.name not in found:
                    self._collect(self[callee.name].node_def, found)
                    found[callee.name] = self[callee.name]

    def close(self, graph: GraphDef) -> GraphDef:
        """Returns the live part of `graph`, with the functions that it needs."""
        closed = GraphDef(node=nodes.live(graph))
        closed.library.function.extend(self.reachable(closed.node))
        return closed


def renamed(graph: GraphDef) -> GraphDef:
    """Names the functions of a traced or edited graph after their content.

    It uses `graph` up.
    """
    library, names = Library(), dict[str, str]()

    def rename_callees(callers: Iterable[NodeDef]) -> None:
        for node in callers:
            for callee in nodes.functions_of(node):
                callee.name = names[callee.name]

    for function in Library(graph.library.function).reachable(graph.node):
        rename_callees(function.node_def)
        name = function.signature.name
        names[name] = library.insert(function)
    rename_callees(graph.node)
    return library.close(graph)


def rewrite_scopes(
    graph: GraphDef, rewrite: Callable[[GraphDef, Library], GraphDef]
) -> GraphDef:
    """Applies `rewrite` to `graph`, then within each of its loops and branches.

    The functions of dataset ops stay as they are: `tf.data` runs them on the host.
    """
    library = Library(graph.library.function)
    return library.close(_rewrite_scope(graph, rewrite, library))


def _rewrite_scope(
    scope: GraphDef, rewrite: Callable[[GraphDef, Library], GraphDef], library: Library
) -> GraphDef:
    scope = GraphDef(node=nodes.live(rewrite(scope, library)))
    for node in scope.node:
        if node.op in nodes.LOOPS | nodes.BRANCHES:
            for callee in nodes.functions_of(node):
                inner = to_graph(library[callee.name])
                callee.name = library.add(_rewrite_scope(inner, rewrite, library))
    return scope


def to_graph(function: FunctionDef) -> GraphDef:
    """Returns the body of `function` as a closed graph, without a library."""
    graph = GraphDef(node=function.node_def)
    by_name = {node.name: node for node in function.node_def}

    def flatten(reference: str) -> str:
        if ":" not in reference:
            return reference
        name, argument, position = reference.split(":")
        ports = [output[:2] for output in nodes.outputs(by_name[name])]
        return f"{name}:{ports.index((argument, int(position)))}"

    for node in graph.node:
        node.input[:] = map(flatten, list(node.input))
    for index, argument in enumerate(function.signature.input_arg):
        node = graph.node.add(name=argument.name, op="_Arg")
        if index in function.arg_attr:
            for name, value in function.arg_attr[index].attr.items():
                node.attr[name].CopyFrom(value)
        node.attr["T"].type, node.attr["index"].i = argument.type, index
    for index, result in enumerate(function.signature.output_arg):
        source = flatten(function.ret[result.name])
        node = graph.node.add(name=f"tffrun/out_{index}", op="_Retval", input=[source])
        node.attr["T"].type, node.attr["index"].i = result.type, index
    if nodes.EFFECTS not in by_name:
        effects = sorted(f"^{name}" for name in function.control_ret.values())
        graph.node.add(name=nodes.EFFECTS, op="NoOp", input=effects)
    return graph


def to_function(graph: GraphDef) -> FunctionDef:
    """Returns a closed graph as a function, as yet without a name."""
    function = FunctionDef()
    by_name = {node.name: node for node in nodes.live(graph)}
    # An argument's name must be a plain lower-case word, unlike a node's.
    arguments = {a.name: f"tffrun_{i}" for i, a in enumerate(nodes.arguments(graph))}

    def nest(reference: str) -> str:
        name, port = nodes.split(reference)
        if port == nodes.CONTROL:
            return "^" + arguments.get(name, name)
        if name in arguments:
            return arguments[name]
        argument, position, _ = nodes.outputs(by_name[name])[port]
        return f"{name}:{argument}:{position}"

    for index, node in enumerate(nodes.arguments(graph)):
        dtype = node.attr["T"].type
        function.signature.input_arg.add(name=arguments[node.name], type=dtype)
        for name in node.attr:
            if name.startswith("_"):
                function.arg_attr[index].attr[name].CopyFrom(node.attr[name])
    for index, node in enumerate(nodes.results(graph)):
        function.signature.output_arg.add(name=f"out_{index}", type=node.attr["T"].type)
        function.ret[f"out_{index}"] = nest(node.input[0])
    for node in by_name.values():
        if node.op not in ("_Arg", "_Retval"):
            function.node_def.append(node)
            function.node_def[-1].input[:] = map(nest, node.input)
            function.signature.is_stateful |= nodes.is_stateful(node.op)
    if nodes.EFFECTS in by_name:
        function.signature.control_output.append("effects")
        function.control_ret["effects"] = nodes.EFFECTS
    return function
