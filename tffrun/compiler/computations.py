"""Reads the TensorFlow graph of a `tff.tensorflow.computation`."""

import functools
from collections.abc import Iterator
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun import errors
from tffrun.compiler import structs, tff_private
from tffrun.graphs import effects, importing


def graph_of(proto: Any) -> GraphDef:
    """Returns the closed graph of a computation. Callers share it: do not edit it."""
    if proto.WhichOneof("computation") != "tensorflow":
        raise errors.Error(
            "tffrun runs TensorFlow only, and this is a tff.jax computation. Write it "
            "with tff.tensorflow.computation. JAX code can go inside that through "
            "jax2tf.convert, as in examples/flax_fed_avg.py."
        )
    return _graph_of(proto.SerializeToString())


# TFF's own intrinsics use a few small computations many times over.
@functools.lru_cache(32)
def _graph_of(serialized: bytes) -> GraphDef:
    proto = tff_private.computation_pb2.Computation.FromString(serialized)
    parameter = tff_private.type_serialization.deserialize_type(proto.type).parameter
    computation, graph = proto.tensorflow, GraphDef()
    computation.graph_def.Unpack(graph)
    specs = [] if parameter is None else structs.specs(parameter)
    names = _tensor_names(computation.parameter)
    closed = importing.close_session_graph(
        graph,
        [(name, s.dtype, s.shape) for name, s in zip(names, specs, strict=True)],
        list(_tensor_names(computation.result)),
        initializer=computation.initialize_op,
        token=computation.session_token_tensor_name,
    )
    effects.refuse_callbacks(closed)
    return closed


def _tensor_names(binding: Any) -> Iterator[str]:
    match binding.WhichOneof("binding"):
        case "tensor":
            yield binding.tensor.tensor_name
        case "sequence":
            yield binding.sequence.variant_tensor_name
        case "struct":
            for element in binding.struct.element:
                yield from _tensor_names(element)
