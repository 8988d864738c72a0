"""Stand-ins for clients' datasets, and the graphs that preprocess them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.compiler import computations
from tffrun.plan.values import Dataset, ResidentDataset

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

    traced = tff.tensorflow.computation(preprocess, tff.SequenceType(element_type))
    if not isinstance(result := traced.type_signature.result, tff.SequenceType):
        raise TypeError(f"preprocess_fn must return a dataset, not a {result}.")
    proto = tff.framework.serialize_computation(traced)
    return computations.graph_of(proto), result.element
