"""Turns `for element in iter(dataset)` into a `ReduceDataset`, so loops have one form.

AutoGraph writes it as a `While` that fetches an optional, branches on whether that has
a value, and carries the answer as its condition. So the body runs once for each
element, and once more with none.
"""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph
from tffrun.graphs.rewrites import identities

WAS_ITERATOR = "_tffrun_was_iterator"

_FETCH = "IteratorGetNextAsOptional"


def iterators_to_reduces(graph: GraphDef) -> GraphDef:
    """Leaves a loop that can end early. The graph must have its identities bypassed."""
    return identities.bypass_identities(rewrite_scopes(graph, _rewrite))


def _rewrite(scope: GraphDef, library: Library) -> GraphDef:
    for iterator in scope.node:
        if not iterator.op.startswith("AnonymousIterator"):
            continue
        users = sorted(nodes.consumers(scope, iterator.name), key=lambda n: n.op)
        if [user.op for user in users] == ["MakeIterator", "While"] and (
            changed := _convert(scope, library, iterator, *users)
        ):
            return _rewrite(changed, library)
    return scope


def _convert(
    scope: GraphDef, library: Library, iterator: NodeDef, start: NodeDef, loop: NodeDef
) -> GraphDef | None:
    if _reads_in_between(scope, library, start, loop):
        return None
    inputs = nodes.data_inputs(loop)
    body = to_graph(library[loop.attr["body"].func.name])
    at = [nodes.split(name)[0] for name in inputs].index(iterator.name)
    users = nodes.consumers(body, nodes.arguments(body)[at].name)
    flag = _flag(to_graph(library[loop.attr["cond"].func.name]))
    if sorted(user.op for user in users) != [_FETCH, "_Retval"] or flag is None:
        return None
    (fetch,) = (user for user in users if user.op == _FETCH)
    step, last = (_knowing(body, library, fetch, has) for has in (True, False))
    if not (
        step
        and last
        and _constant(scope, inputs[flag]) is True
        and _constant(step, nodes.results(step)[flag].input[0]) is True
        and _constant(last, nodes.results(last)[flag].input[0]) is False
    ):
        return None

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.name in (iterator.name, start.name):
            waited = builder.op("NoOp", nodes.control_inputs(node))
            return Replacement([builder.constant(0, tf.int32)], waited)
        if node.name != loop.name:
            return None
        values = [*inputs[:at], builder.constant(0, tf.int32), *inputs[at + 1 :]]
        waits = [*nodes.control_inputs(loop), nodes.control(start.name)]
        values, done = _reduce(builder, step, start.input[0], values, waits)
        return builder.inline(last, values, [done])

    for graph in (step, last):  # The iterator's place goes to a number.
        for node in (nodes.arguments(graph)[at], nodes.results(graph)[at]):
            node.attr["T"].type = tf.int32.as_datatype_enum
    return Builder.replacing(scope, library, replace)


def _reads_in_between(
    scope: GraphDef, library: Library, start: NodeDef, loop: NodeDef
) -> bool:
    """A reduce makes its iterator later, and a shuffle's order goes by who is first."""
    by_name, analysis = {n.name: n for n in scope.node}, effects.Analysis(library)
    return any(
        effects.Effect.READS in analysis.of_node(by_name[name], by_name).when_called
        and start.name in nodes.ancestors(scope, [name])
        for name in nodes.ancestors(scope, [loop.name]) - {start.name, loop.name}
    )


def _flag(condition: GraphDef) -> int | None:
    """Returns the position of the argument that a loop's condition merely returns."""
    if any(nodes.is_stateful(node.op) for node in nodes.live(condition)):
        return None
    names = [argument.name for argument in nodes.arguments(condition)]
    source, _ = nodes.source(condition, 0)
    return names.index(source) if source in names else None


def _constant(scope: GraphDef, reference: str) -> object:
    return nodes.scalar(reference, {node.name: node for node in scope.node})


def _knowing(
    body: GraphDef, library: Library, fetch: NodeDef, has_value: bool
) -> GraphDef | None:
    """Returns `body` for one outcome of `fetch`. An element follows its arguments."""
    readers = nodes.consumers(body, fetch.name)
    tests = {node.name for node in readers if node.op == "OptionalHasValue"}

    def choose(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.op not in ("If", "StatelessIf"):
            return None
        condition, *operands = nodes.data_inputs(node)
        if nodes.split(condition)[0] not in tests:
            return None
        branch = node.attr["then_branch" if has_value else "else_branch"].func.name
        waits = nodes.control_inputs(node)
        return builder.inline(to_graph(library[branch]), operands, waits)

    chosen = library.close(Builder.replacing(body, library, choose))
    chosen = identities.bypass_identities(chosen)
    library.include(chosen.library.function)
    editor, element = Builder.editing(chosen, library), []
    if has_value:
        shapes = fetch.attr["output_shapes"].list.shape
        for dtype, shape in zip(
            fetch.attr["output_types"].list.type, shapes, strict=True
        ):
            element.append(editor.add_argument(dtype))
            editor.by_name[element[-1]].attr["_output_shapes"].list.shape.append(shape)
    readers = nodes.consumers(editor.graph, fetch.name)
    known = {"OptionalHasValue", *(["OptionalGetValue"] if has_value else [])}
    if not {reader.op for reader in readers} <= known:
        return None
    answered = {fetch.name, *(reader.name for reader in readers)}

    def answer(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.name not in answered:
            return None
        waited = builder.op("NoOp", nodes.control_inputs(node))
        if node.op == "OptionalGetValue":
            return Replacement(element, waited)
        return Replacement([builder.constant(has_value, tf.bool)], waited)

    return Builder.replacing(editor.graph, library, answer)


def _reduce(
    builder: Builder,
    step: GraphDef,
    dataset: str,
    values: Sequence[str],
    waits: Sequence[str],
) -> tuple[list[str], str]:
    """Returns the loop's values after the last element, and the node to wait for."""
    step = nodes.copy(step)
    arguments, results = nodes.arguments(step), nodes.results(step)
    state = nodes.changed_positions(step)
    fixed = [at for at in range(len(values)) if at not in state]
    order = [*state, *range(len(values), len(arguments)), *fixed]
    for index, at in enumerate(order):
        arguments[at].attr["index"].i = index
    for index, at in enumerate(state):
        results[at].attr["index"].i = index
    dropped = {results[at].name for at in fixed}
    step = GraphDef(node=[node for node in step.node if node.name not in dropped])

    dtypes = [builder.dtype(value) for value in values]
    reduce = builder.op(
        "ReduceDataset",
        [dataset, *(values[at] for at in state + fixed), *waits],
        f=builder.library.add(step),
        Tstate=[dtypes[at] for at in state],
        Targuments=[dtypes[at] for at in fixed],
        output_types=[dtypes[at] for at in state],
        output_shapes=[None] * len(state),
    )
    builder.by_name[reduce].attr[WAS_ITERATOR].b = True
    after = list(values)
    for port, at in enumerate(state):
        after[at] = f"{reduce}:{port}"
    return after, reduce
