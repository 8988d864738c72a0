"""Stand-ins for clients' datasets, and the graphs that preprocess them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun import errors
from tffrun.compiler import computations
from tffrun.graphs import effects, importing
from tffrun.graphs.ir.builder import Builder
from tffrun.plan.values import Dataset, KeptTensor, ResidentDataset

Preprocess = Callable[[tf.data.Dataset], tf.data.Dataset]


@dataclasses.dataclass(frozen=True)
class DatasetHandle:
    """Stands for a client's dataset in the argument of a computation."""

    value: Dataset | ResidentDataset
    element_type: tff.Type
    client_id: str = ""

    @property
    def element_spec(self) -> Any:
        return tff.types.type_to_tf_tensor_specs(self.element_type)

    @property
    def is_resident(self) -> bool:
        return isinstance(self.value, ResidentDataset)

    def kept(
        self,
        first: Sequence[np.ndarray],
        name: str,
        places: Sequence[int],
        *,
        store: str,
        round_: int,
        oldest: int,
    ) -> list[KeptTensor]:
        """Stands for the tensors of a state that is kept beside these records."""
        data = self.value
        assert isinstance(data, ResidentDataset)
        where = data.client_id, store, round_, oldest
        return [
            KeptTensor(*where, name, place, np.zeros(()) if name else value, data.owner)
            for place, value in zip(places, first, strict=True)
        ]

    def __repr__(self) -> str:
        if isinstance(value := self.value, ResidentDataset):
            return f"<dataset of client {value.client_id!r} on {value.owner}>"
        return f"<dataset of client {self.client_id!r}>"


def trace(
    preprocess_fn: Preprocess, element_type: tff.Type, seed: int | None = None
) -> tuple[GraphDef, tff.Type]:
    """Returns its graph, and the type of its elements. `seed` is the global one."""

    def preprocess(dataset: tf.data.Dataset) -> tf.data.Dataset:
        tf.compat.v1.get_default_graph().seed = seed
        return preprocess_fn(dataset)

    try:
        traced = tff.tensorflow.computation(preprocess, tff.SequenceType(element_type))
    except RuntimeError:  # TFF refuses a tensor that was made outside the function.
        return _trace_with_captures(preprocess, element_type)
    if not isinstance(result := traced.type_signature.result, tff.SequenceType):
        raise TypeError(f"preprocess_fn must return a dataset, not a {result}.")
    proto = tff.framework.serialize_computation(traced)
    return computations.graph_of(proto), result.element


def _trace_with_captures(
    preprocess: Preprocess, element_type: tff.Type
) -> tuple[GraphDef, tff.Type]:
    specs = [tff.types.type_to_tf_tensor_specs(element_type)]

    @tf.function(autograph=False)
    def function(variant: tf.Tensor) -> tf.Tensor:
        dataset = preprocess(tf.data.experimental.from_variant(variant, specs[0]))
        specs.append(dataset.element_spec)
        return tf.data.experimental.to_variant(dataset)

    signature = tf.TensorSpec([], tf.variant)
    captured = function.get_concrete_function(signature).captured_inputs
    if any(each.dtype in (tf.resource, tf.variant) for each in captured):
        raise errors.Error(
            "preprocess_fn uses a table, a variable or a dataset from outside it."
        )
    graph, builder = importing.close_function(function, signature), Builder()
    effects.refuse_callbacks(graph)
    constants = (builder.constant(each.numpy(), each.dtype) for each in captured)
    call = builder.inline(graph, [builder.argument(tf.variant), *constants])
    closed = builder.finish(call.outputs, [call.done])
    return closed, tff.types.tensorflow_to_type(specs[-1])
