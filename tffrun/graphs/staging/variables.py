"""Turns a function that takes variables into one that takes and gives their values."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, to_graph

_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "VariableShape", "DisableCopyOnRead"}
)


@dataclasses.dataclass(frozen=True)
class Binding:
    """What an argument of a function is given.

    Attributes:
        name: Of the value that the pure function takes for it, if it takes one.
        node: The constant that it is, or the `VarHandleOp` of the variable.
    """

    name: str | None
    node: NodeDef | None = None

    @property
    def is_variable(self) -> bool:
        return self.node is not None and self.node.op == "VarHandleOp"


def is_written(scope: GraphDef, name: str, library: Library) -> bool:
    """Whether `scope` may change the variable that the node `name` gives."""
    for user in scope.node:
        for at, reference in enumerate(nodes.data_inputs(user)):
            if nodes.split(reference)[0] != name or user.op in _READS | {"_Retval"}:
                continue
            if user.op in nodes.BRANCHES:
                at -= 1
            elif user.op not in nodes.CALLS | nodes.LOOPS:
                return True
            for callee in nodes.functions_of(user):
                body = to_graph(library[callee.name])
                handle = nodes.arguments(body)[at].name
                if is_written(body, handle, library) or (
                    user.op not in nodes.LOOPS
                    and any(n.op == "_Retval" for n in nodes.consumers(body, handle))
                ):
                    return True
    return False


def purified(
    function: GraphDef,
    library: Library,
    bindings: Sequence[Binding],
    takes: Sequence[int],
    results: Sequence[int],
    variables: Sequence[int],
) -> GraphDef:
    """Returns a closed graph that does what `function` does, to variables of its own.

    Args:
        function: Its arguments have the `bindings`.
        takes: The positions of the arguments to take a value for, in their new order.
        results: The positions of the results to give.
        variables: The positions of the variables whose last values follow those.
    """
    builder, arguments = Builder(library), nodes.arguments(function)
    given = {}
    for at in takes:
        binding, dtype = bindings[at], arguments[at].attr["T"].type
        if binding.node and binding.is_variable:
            dtype = binding.node.attr["dtype"].type
        given[at] = builder.argument(dtype)

    inputs = []
    for at, binding in enumerate(bindings):
        if binding.node is None or (at in given and not binding.is_variable):
            # A value that is not taken is not read either.
            inputs.append(given.get(at) or builder.constant(0, tf.int32))
            continue
        own = builder.add(binding.node, f"bound_{at}/")
        own.ClearField("input")
        inputs.append(own.name)
        if at in given:
            dtype = own.attr["dtype"].type
            filled = builder.op("AssignVariableOp", [own.name, given[at]], dtype=dtype)
            inputs[-1] = builder.after(own.name, [filled])

    called = builder.inline(function, inputs)
    outputs = [called.outputs[at] for at in results]
    for at in variables:
        handle = bindings[at].node
        assert handle
        read = [inputs[at], nodes.control(called.done)]
        outputs.append(
            builder.op("ReadVariableOp", read, dtype=handle.attr["dtype"].type)
        )
    return builder.finish(outputs, [called.done])
