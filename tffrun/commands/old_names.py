"""Names that TFF once had, each with what to write in 0.87.

A key is the old name after `tff.`. Its value finishes the sentence "Use ...".
"""

_FED_AVG = (
    "tff.learning.algorithms.build_weighted_fed_avg, with optimizers such as "
    "tff.learning.optimizers.build_sgdm(0.1)"
)
_RECONSTRUCTION = "tff.learning.models.ReconstructionModel"
_AT_CLIENTS = "tff.FederatedType(member, tff.CLIENTS)"
_AT_SERVER = "tff.FederatedType(member, tff.SERVER)"
_PRIVATE = "tff.aggregators.DifferentiallyPrivateFactory"


def _moved(old: str, new: str, *names: str) -> dict[str, str]:
    return {f"{old}{name}": f"tff.{new}{name}" for name in names}


_CORE = {
    "NamedTupleType": "tff.StructType",
    "async_utils": "Python's asyncio",
    "experimental.jax_computation": "tff.jax.computation",
    "experimental_tf_fn_computation": "tff.tensorflow.computation",
    "federated_apply": "tff.federated_map",
    "federated_collect": "tff.federated_aggregate or tff.aggregators.federated_sample",
    "federated_reduce": "tff.federated_aggregate",
    "jax_computation": "tff.jax.computation",
    "tf_computation": "tff.tensorflow.computation",
    "type_at_clients": _AT_CLIENTS,
    "type_at_server": _AT_SERVER,
    "types.at_clients": _AT_CLIENTS,
    "types.at_server": _AT_SERVER,
    "types.type_from_tensors": "tff.types.tensorflow_to_type, on the tensors' specs",
    "test.TestCase": "tf.test.TestCase",
    "test.main": "tf.test.main",
    **_moved("", "backends.mapreduce.", "federated_secure_modular_sum"),
    **_moved("", "types.", "structure_from_tensor_type_tree"),
}

_CONTEXTS = {
    f"backends.{backend}.{verb}_{old}_execution_context": (
        f"tff.backends.{backend}.{verb}_{new}_cpp_execution_context"
    )
    for verb in ("create", "set")
    for backend, new, olds in [
        (
            "native",
            "sync_local",
            ["local", "local_cpp", "local_python", "localhost_cpp"],
        ),
        ("native", "sync_local", ["remote", "remote_python"]),
        ("native", "sync_local", ["sizing", "thread_debugging"]),
        ("native", "async_local", ["local_async_cpp", "local_async_python"]),
        ("test", "sync_test", ["test", "test_cpp", "test_python"]),
    ]
    for old in olds
}

_FRAMEWORK = {
    "backends.reference": "tff.backends.test.set_sync_test_cpp_execution_context",
    "framework.Context": "tff.framework.SyncContext",
    "framework.ExecutionContext": "tff.framework.SyncExecutionContext",
    "framework.create_local_executor": "tff.framework.local_cpp_executor_factory",
    "framework.local_executor_factory": "tff.framework.local_cpp_executor_factory",
    "framework.remote_executor_factory": "tffrun's --workers flag",
    "framework.set_default_executor": (
        "tff.backends.native.set_sync_local_cpp_execution_context"
    ),
    "framework.type_contains": "tff.types.contains",
    "framework.type_from_tensors": _CORE["types.type_from_tensors"],
    **_moved("framework.", "types.", "type_to_tf_tensor_specs"),
}

_LEARNING = {
    "Model": "tff.learning.models.VariableModel",
    "TrainableModel": "tff.learning.models.VariableModel",
    "assign_weights_to_keras_model": (
        "tff.learning.models.ModelWeights.assign_weights_to"
    ),
    "build_federated_averaging_process": _FED_AVG,
    "build_federated_evaluation": "tff.learning.algorithms.build_fed_eval",
    "build_federated_sgd_process": "tff.learning.algorithms.build_fed_sgd",
    "build_personalization_eval": (
        "tff.learning.algorithms.build_personalization_eval_computation"
    ),
    "algorithms.build_personalization_eval": (
        "tff.learning.algorithms.build_personalization_eval_computation"
    ),
    "federated_aggregate_keras_metric": "tff.learning.metrics.sum_then_finalize",
    "from_compiled_keras_model": "tff.learning.models.from_keras_model, uncompiled",
    "state_with_new_model_weights": (
        "tff.learning.templates.LearningProcess.set_model_weights"
    ),
    "framework": "tff.learning.templates and tff.learning.models",
    "framework.ServerState": "tff.learning.templates.LearningAlgorithmState",
    "framework.build_model_delta_optimizer_process": (
        "tff.learning.templates.compose_learning_process"
    ),
    "framework.build_stateless_broadcaster": (
        "tff.learning.templates.build_broadcast_process"
    ),
    "models.ReconstructionModel.from_keras_model": (
        f"{_RECONSTRUCTION}.from_keras_model_and_layers"
    ),
    "reconstruction": f"tff.learning.algorithms.build_fed_recon and {_RECONSTRUCTION}",
    "reconstruction.Model": _RECONSTRUCTION,
    "reconstruction.build_dataset_split_fn": (
        f"{_RECONSTRUCTION}.build_dataset_split_fn"
    ),
    "reconstruction.build_federated_evaluation": (
        "tff.learning.algorithms.build_fed_recon_eval"
    ),
    "reconstruction.build_training_process": "tff.learning.algorithms.build_fed_recon",
    "reconstruction.from_keras_model": f"{_RECONSTRUCTION}.from_keras_model_and_layers",
    **_moved("", "learning.metrics.", "MetricFinalizersType"),
    **_moved("", "learning.models.", "BatchOutput", "ModelWeights", "from_keras_model"),
    **_moved(
        "framework.", "learning.models.", "ModelWeights", "weights_type_from_model"
    ),
}

_SIMULATION = {
    "CSVMetricsManager": "tff.program.CSVFileReleaseManager",
    "FileCheckpointManager": "tff.program.FileProgramStateManager",
    "FromTensorSlicesClientData": "tff.simulation.datasets.TestClientData",
    "HDF5ClientData": "tff.simulation.datasets.SqlClientData",
    "MetricsManager": "tff.program.ReleaseManager",
    "TensorBoardManager": "tff.program.TensorBoardReleaseManager",
    "build_uniform_client_sampling_fn": "tff.simulation.build_uniform_sampling_fn",
    "compose_dataset_computation": (
        "tff.simulation.compose_dataset_computation_with_iterative_process"
    ),
    "datasets.ClientData.from_clients_and_fn": (
        "tff.simulation.datasets.ClientData.from_clients_and_tf_fn"
    ),
    "run_server": "the command tffrun-worker",
    "run_simulation": "tff.simulation.run_training_process",
    "run_simulation_with_callbacks": "tff.simulation.run_training_process",
    **_moved("", "simulation.datasets.", "ClientData", "FilePerUserClientData"),
    **_moved("", "simulation.datasets.", "TransformingClientData"),
}

_OTHERS = {
    "aggregators.ClippingFactory": "tff.aggregators.clipping_factory",
    "aggregators.ZeroingFactory": "tff.aggregators.zeroing_factory",
    "program.ProgramStateManagerStateAlreadyExistsError": (
        "tff.program.ProgramStateExistsError"
    ),
    "program.ProgramStateManagerStateNotFoundError": (
        "tff.program.ProgramStateNotFoundError"
    ),
    "utils": "tff.aggregators and tff.templates",
    "utils.StatefulAggregateFn": "tff.templates.AggregationProcess",
    "utils.StatefulBroadcastFn": "tff.templates.MeasuredProcess",
    "utils.build_dp_aggregate": _PRIVATE,
    "utils.build_dp_aggregate_process": _PRIVATE,
    "utils.build_dp_query": _PRIVATE,
    "utils.update_state": "tff.structure.update_struct",
    **_moved("aggregators.", "", "federated_max", "federated_min"),
    **_moved("utils.", "", "federated_max", "federated_min"),
    **_moved("utils.", "aggregators.", "federated_sample", "secure_quantized_sum"),
    **_moved("utils.", "templates.", "IterativeProcess"),
}

SUCCESSORS = {
    **_CORE,
    **_CONTEXTS,
    **_FRAMEWORK,
    **{f"learning.{old}": new for old, new in _LEARNING.items()},
    **{f"simulation.{old}": new for old, new in _SIMULATION.items()},
    **_OTHERS,
}
