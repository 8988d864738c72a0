"""Every import of TFF's private modules. They are those of TFF 0.87."""

from typing import Any

from tensorflow_federated.proto.v0 import computation_pb2, executor_pb2
from tensorflow_federated.python.core.backends.native import (
    execution_contexts as native_contexts,
)
from tensorflow_federated.python.core.backends.test import compiler as test_compiler
from tensorflow_federated.python.core.backends.test import (
    execution_contexts as test_contexts,
)
from tensorflow_federated.python.core.environments.tensorflow_backend import (
    tensorflow_tree_transformations,
)
from tensorflow_federated.python.core.environments.tensorflow_frontend import (
    tensorflow_computation,
)
from tensorflow_federated.python.core.impl.compiler import array
from tensorflow_federated.python.core.impl.context_stack.context_stack_impl import (
    context_stack,
)
from tensorflow_federated.python.core.impl.executors import (
    executor_base,
    executor_utils,
    executor_value_base,
    value_serialization,
)
from tensorflow_federated.python.core.impl.types import (
    type_serialization,
)
from tensorflow_federated.python.core.impl.utils import tensorflow_utils
from tensorflow_federated.python.simulation.datasets import (
    client_data,
    from_tensor_slices_client_data,
)

check_element_containers = value_serialization._check_container_compat_with_tf_nest
dataset_from_graph = value_serialization._deserialize_dataset_from_graph_def
replace_secure_intrinsics = (
    test_compiler._replace_secure_intrinsics_with_insecure_bodies
)
replace_intrinsics = tensorflow_tree_transformations.replace_intrinsics_with_bodies

__all__ = [
    "array",
    "check_element_containers",
    "computation_pb2",
    "dataset_from_graph",
    "default_context",
    "executor_base",
    "executor_pb2",
    "executor_utils",
    "executor_value_base",
    "native_contexts",
    "replace_intrinsics",
    "replace_secure_intrinsics",
    "tensorflow_computation",
    "tensorflow_utils",
    "test_contexts",
    "type_serialization",
    "value_serialization",
]


def default_context() -> object:
    """Returns this thread's default context, under any that are installed."""
    return context_stack._stack[0]


def preprocessing_of(data: Any) -> tuple[Any, Any] | None:
    """Returns the `ClientData` and the function that `preprocess` made `data` of."""
    if type(data) is not client_data.PreprocessClientData:
        return None
    return data._underlying_client_data, data._preprocess_fn


def slices_of(data: Any, client_id: str) -> Any:
    """Returns what a `TestClientData` was given for a client, or None for another."""
    if type(data) is not from_tensor_slices_client_data.TestClientData:
        return None
    return data._tensor_slices_dict[client_id]
