"""Turns graphs that TensorFlow traced into closed graphs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs import initializers
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Shape
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.rewrites import generators, keyed_draws, resources

# These only serve tracing. Some name other functions by their original names.
_TRACING_ATTRIBUTES = (
    "forward_function_name",
    "backward_function_name",
    "_gradient_op_type",
    "_class",
    "debug_name",
)


def close_traced(graph: GraphDef) -> GraphDef:
    """Rids a graph of devices and of shared names. It uses `graph` up."""
    for node in nodes.everywhere(graph):
        for field in ("device", "experimental_type", "experimental_debug_info"):
            node.ClearField(field)
        if "_output_shapes" in node.attr and nodes.function_attributes(node.op):
            del node.attr["_output_shapes"]  # Rewrites change such a node's outputs.
    for owner in (*nodes.everywhere(graph), *graph.library.function):
        for name in _TRACING_ATTRIBUTES:
            if name in owner.attr:
                del owner.attr[name]
    return resources.with_private_resources(generators.one_for_each_name(graph))


def close_session_graph(
    graph: GraphDef,
    feeds: Sequence[tuple[str, tf.DType, Shape]],
    fetches: Sequence[str],
    *,
    initializer: str = "",
    token: str = "",
) -> GraphDef:
    """Returns a graph that does, on each call, what a fresh session would.

    Args:
        graph: The traced graph.
        feeds: The name, dtype and shape of each tensor that becomes an argument.
        fetches: The tensors that become results.
        initializer: A node that runs before all else.
        token: A string tensor that gets a new value on each call.
    """
    builder = Builder(Library(graph.library.function))
    fed = {nodes.split(name): builder.argument(*spec) for name, *spec in feeds}
    if token:
        fed[nodes.split(token)] = _random_text(builder)

    # A session runs the initializer, then the fetches, and the two runs share only
    # their feeds and resources. So each run gets its own copy of the other nodes.
    shared = {node.name for node in graph.node if resources.names_a_resource(node)}

    def rename(reference: str, run: str) -> str:
        name, port = nodes.split(reference)
        scope = "shared" if name in shared else run
        if port == nodes.CONTROL:
            return nodes.control(fed.get((name, 0), f"{scope}/{name}"))
        return fed.get((name, port), f"{scope}/{reference}")

    initialized = [nodes.control(rename(initializer, "init"))] if initializer else []
    waits = initializers.waits(graph, initializer) if initializer else {}
    first = nodes.first_effects(graph)
    # An op on a TensorFlow 1 variable is not marked as stateful.
    for node in graph.node:
        if node.op == "VariableV2":
            first.update(reader.name for reader in nodes.consumers(graph, node.name))

    for node in graph.node:
        for run in ["init"] if node.name in shared else ["init", "main"]:
            added = builder.add(node, "shared/" if node.name in shared else f"{run}/")
            added.input[:] = [rename(reference, run) for reference in node.input]
            if run == "init":
                added.input.extend(rename(w, run) for w in waits.get(node.name, ()))
            elif node.name in first:
                added.input.extend(initialized)

    closed = builder.finish([rename(name, "main") for name in fetches], initialized)
    initializers.refuse_variables_never_set(closed)
    return close_traced(closed)


def close_function(function: Any, *signature: tf.TensorSpec) -> GraphDef:
    """Traces a `tf.function` that captures nothing, and returns its graph."""
    concrete = function.get_concrete_function(*signature)
    graph = to_graph(concrete.function_def)
    graph.library.CopyFrom(concrete.graph.as_graph_def().library)
    return close_traced(graph)


def _random_text(builder: Builder) -> str:
    shape, low = builder.constant([], tf.int32), builder.constant(0, tf.int64)
    high = builder.constant(tf.int64.max, tf.int64)
    bits = builder.op("RandomUniformInt", [shape, low, high], T=tf.int32, Tout=tf.int64)
    builder.by_name[bits].attr[keyed_draws.NEVER_REPEATS].b = True
    return builder.op("AsString", [bits], T=tf.int64)
