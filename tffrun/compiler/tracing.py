"""Evaluates a TFF expression on symbols, which leaves a flow of calls and aggregates.

A traced value is a symbol, a tuple of values, or a Python function that takes a value
and the scope in which it is being called.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow_federated as tff
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun import errors
from tffrun.compiler import computations, flow, fusion, sequences, structs
from tffrun.compiler.flow import CLIENTS, SERVER, Scope, Spec, Symbol
from tffrun.graphs.ir.builder import Builder

Traced = Any
Function = Callable[[Traced, Scope], Traced]


def trace(block: Any, names: Mapping[str, Traced], scope: Scope = SERVER) -> Traced:
    """Returns the value of a TFF building block, whose free names are `names`."""
    match block:
        case tff.framework.Reference():
            return names[block.name]
        case tff.framework.Selection():
            return trace(block.source, names, scope)[block.as_index()]
        case tff.framework.Struct():
            return tuple(trace(element, names, scope) for element in block)
        case tff.framework.Block():
            for name, value in block.locals:
                names = {**names, name: trace(value, names, scope)}
            return trace(block.result, names, scope)
        case tff.framework.Lambda():
            return lambda argument, scope: trace(
                block.result,
                {**names, block.parameter_name: argument},
                scope,
            )
        case tff.framework.Call():
            function = trace(block.function, names, scope)
            has_argument = block.argument is not None
            argument = trace(block.argument, names, scope) if has_argument else None
            return function(argument, scope)
        case tff.framework.CompiledComputation():
            return lambda argument, scope: _call(
                computations.graph_of(block.proto),
                argument,
                block.type_signature.result,
                scope,
            )
        case tff.framework.Literal():
            builder, dtype = Builder(), structs.spec(block.type_signature).dtype
            graph = builder.finish([builder.constant(block.value, dtype)])
            return _call(graph, None, block.type_signature, scope)
        case tff.framework.Intrinsic():
            return functools.partial(_intrinsic, block.uri, block.type_signature)
    raise errors.Error(f"tffrun cannot run the expression {block}.")


def _intrinsic(
    uri: str, signature: tff.FunctionType, argument: Traced, scope: Scope
) -> Traced:
    match uri:
        case (
            "federated_broadcast"
            | "federated_value_at_clients"
            | "federated_value_at_server"
            | "federated_zip_at_clients"
            | "federated_zip_at_server"
        ):
            return argument
        case "federated_apply" | "federated_map_all_equal":
            return argument[0](argument[1], SERVER)
        case "federated_map":
            return argument[0](argument[1], CLIENTS)
        case "federated_eval_at_server":
            return argument(None, SERVER)
        case "federated_eval_at_clients":
            return argument(None, CLIENTS)
        case "federated_aggregate":
            return _aggregate(signature.parameter[2].parameter[0], *argument)
        case "federated_select":
            return _select(signature, *argument)
        case "sequence_map":
            source, target = signature.parameter[1].element, signature.result.element
            return _map(argument[0], argument[1], source, target, scope)
        case "sequence_reduce":
            element = signature.parameter[0].element
            dataset, zero, function = argument
            return _reduce(dataset, zero, function, element, signature.result, scope)
        case "sequence_sum":
            return _sum(argument, signature.result, scope)
    if "secure" in uri:
        raise errors.Error(
            f"tffrun cannot run {uri} here. It masks only sums, and only those over "
            "records that sites hold. To compute the same values in the clear, pass "
            "simulate_secure_sums=True."
        )
    raise errors.Error(f"tffrun cannot run the intrinsic {uri}.")


def _call(graph: GraphDef, argument: Traced, result: tff.Type, scope: Scope) -> Traced:
    call = flow.Call(graph, structs.flatten(argument), structs.specs(result), scope)
    return structs.pack(result, call.outputs)


def _parameter(type_spec: tff.Type, scope: Scope) -> Traced:
    symbols = (Symbol(spec, scope) for spec in structs.specs(type_spec))
    return structs.pack(type_spec, symbols)


def _aggregate(
    accumulator: tff.Type,
    value: Traced,
    zero: Traced,
    accumulate: Function,
    merge: Function,
    report: Function,
) -> Traced:
    scope = Scope("aggregate")
    left, right = _parameter(accumulator, scope), _parameter(accumulator, scope)
    accumulated, merged = accumulate((left, value), scope), merge((left, right), scope)
    parts = map(structs.flatten, (zero, left, right, accumulated, merged))
    return report(structs.pack(accumulator, flow.Aggregate(*parts).outputs), SERVER)


def _close(
    parameters: Sequence[Symbol], outputs: Sequence[Symbol], scope: Scope
) -> tuple[GraphDef, Sequence[Symbol]]:
    """Returns a graph that takes `parameters` and then its captures, and those."""
    fused = fusion.fuse(outputs, lambda symbol: symbol.scope is scope)
    captured = [s for s in dict.fromkeys(fused.inputs) if s.scope is not scope]
    builder = Builder()
    tensors = {s: builder.argument(s.spec.dtype) for s in [*parameters, *captured]}
    results = builder.inline(fused.graph, [tensors[symbol] for symbol in fused.inputs])
    return builder.finish(results.outputs), captured


def _specs(symbols: Sequence[Symbol]) -> list[Spec]:
    return [symbol.spec for symbol in symbols]


def _map(
    function: Function,
    dataset: Symbol,
    source: tff.Type,
    target: tff.Type,
    scope: Scope,
) -> Traced:
    inner = Scope("map")
    element = _parameter(source, inner)
    outputs = structs.components(function(element, inner), target)
    graph, captured = _close(structs.components(element, source), outputs, inner)
    graph = sequences.mapping(graph, _specs(captured), _specs(outputs))
    return _call(graph, (dataset, *captured), tff.SequenceType(target), scope)


def _reduce(
    dataset: Symbol,
    zero: Traced,
    function: Function,
    source: tff.Type,
    result: tff.Type,
    scope: Scope,
) -> Traced:
    inner = Scope("reduce")
    state, element = _parameter(result, inner), _parameter(source, inner)
    graph, captured = _close(
        structs.flatten(state) + structs.components(element, source),
        structs.flatten(function((state, element), inner)),
        inner,
    )
    graph = sequences.reduction(graph, _specs(captured), structs.specs(result))
    return _call(graph, (dataset, zero, *captured), result, scope)


def _sum(dataset: Symbol, element: tff.Type, scope: Scope) -> Traced:
    specs = structs.specs(element)

    def add(pair: Traced, scope: Scope) -> Traced:
        return _call(sequences.addition(specs), pair, element, scope)

    zero = _call(sequences.zeros(specs), None, element, scope)
    return _reduce(dataset, zero, add, element, element, scope)


def _select(
    signature: tff.FunctionType,
    keys: Symbol,
    max_key: Symbol,
    table: Traced,
    select: Function,
) -> Traced:
    """Broadcasts the table, which a worker caches, and has each client slice it."""
    key = tff.TensorType(signature.parameter[0].member.dtype)
    dataset = _call(sequences.slices(keys.spec), keys, tff.SequenceType(key), CLIENTS)
    return _map(
        lambda key, scope: select((table, key), scope),
        dataset,
        key,
        signature.result.member.element,
        CLIENTS,
    )
