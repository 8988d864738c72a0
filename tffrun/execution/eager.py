"""Loads and calls functions in TensorFlow's eager runtime.

This goes under `tf.function`, whose own work on each call takes longer than a small
client does, and which never frees a function by name.
"""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto, OptimizerOptions
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import cancellation, context, core
from tensorflow.python.framework import ops

from tffrun.execution.cancellation import Cancellation
from tffrun.graphs.ir import library, nodes

_HOST = "/job:localhost/replica:0/task:0" + nodes.HOST
_loads = itertools.count()


class Function:
    """A closed graph, loaded until the last reference to it goes.

    Args:
        graph: What to load.
        optimize: Whether to spend time on TensorFlow's optimiser.
        in_one_thread: Whether to run op after op, with no scheduling between them.
            The graph must be all on the host, with functional control flow.
    """

    def __init__(
        self, graph: GraphDef, *, optimize: bool = False, in_one_thread: bool = False
    ) -> None:
        main = library.to_function(graph)
        main.signature.name = "main"
        functions = [*nodes.copy(graph).library.function, main]
        # Names are global to the process, so each load has its own.
        suffix = f"_{next(_loads)}"
        for function in functions:
            function.signature.name += suffix
            for node in function.node_def:
                for callee in nodes.functions_of(node):
                    callee.name += suffix

        self._name = main.signature.name
        self._num_outputs = len(main.signature.output_arg)
        executor = "SINGLE_THREADED_EXECUTOR" if in_one_thread else ""
        self._attrs = ("executor_type", executor, "config_proto", _config(optimize))
        self._context = context.context()
        loaded: list[str] = []
        weakref.finalize(self, _unload, loaded).atexit = False
        for function in functions:
            self._context.add_function_def(function)
            loaded.append(function.signature.name)

    def __call__(
        self, inputs: Sequence[tf.Tensor], cancel: Cancellation
    ) -> list[tf.Tensor]:
        # TensorFlow cancels the manager of a call that fails, so none is shared.
        manager = cancellation.CancellationManager()
        try:
            with cancel.calling(manager.start_cancel):
                outputs = pywrap_tfe.TFE_Py_ExecuteCancelable(
                    self._context._handle,
                    _HOST,
                    self._name,
                    inputs,
                    self._attrs,
                    manager._impl,
                    self._num_outputs,
                )
        except core._NotOkStatusException as status:
            raise core._status_to_exception(status) from None
        return outputs or []

    def hlo(
        self, specs: Sequence[tf.TensorSpec], variables: Sequence[tf.Tensor]
    ) -> bytes:
        """Returns the `HloModuleProto` for arguments like `specs`, then `variables`."""
        return self._context.get_compiler_ir(
            device_name=_HOST,
            function_name=self._name,
            flat_args=list(specs),
            captured_inputs=list(variables),
            stage="hlo_serialized",
            platform_name=None,
        )


def _config(optimize: bool) -> bytes:
    config = ConfigProto(allow_soft_placement=True)
    rewrites = config.graph_options.rewrite_options
    if optimize:
        rewrites.min_graph_nodes = -1
    else:
        rewrites.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = OptimizerOptions.L0
    return config.SerializeToString()


def _unload(names: list[str]) -> None:
    for name in reversed(names):
        context.remove_function(name)


def set_threads(between_ops: int, within_an_op: int) -> None:
    """Sizes TensorFlow's thread pools. Call it before anything runs."""
    # An idle thread that spins takes its core from a client.
    context.context()._config = ConfigProto(
        experimental={"disable_thread_spinning": True}
    )
    tf.config.threading.set_inter_op_parallelism_threads(between_ops)
    tf.config.threading.set_intra_op_parallelism_threads(within_an_op)


def keep_alive(needed: object, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Ties `needed` to the datasets and tables among `outputs`.

    A dataset may read a table that is freed with the function that made it.
    """
    for output in outputs:
        if output.dtype is tf.variant or output.dtype is tf.resource:
            # Not as an attribute: TensorFlow never frees a tensor's attributes.
            weakref.finalize(output, id, needed).atexit = False
    return outputs


def new_variable(dtype: tf.DType) -> tf.Tensor:
    """Returns the handle of a variable of any shape, which is freed with the handle."""
    return tf.raw_ops.VarHandleOp(
        dtype=dtype, shape=tf.TensorShape(None), shared_name=context.anonymous_name()
    )


def to_tensor(array: np.ndarray) -> tf.Tensor:
    """Returns a tensor on the host, which shares the array's memory if it can."""
    context.ensure_initialized()
    dtype = tf.string.as_datatype_enum if array.dtype.hasobject else None
    return ops.EagerTensor(array, _HOST, dtype)


def to_array(tensor: tf.Tensor) -> np.ndarray:
    """Returns an array that may share the tensor's memory, so must not be changed."""
    return np.asarray(tensor._numpy(), object if tensor.dtype == tf.string else None)
