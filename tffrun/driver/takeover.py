"""Points a program that sets up TFF's own runtime at a cluster instead."""

from collections.abc import Callable
from typing import Any

import tensorflow_federated as tff

from tffrun.compiler import tff_private
from tffrun.driver import contexts
from tffrun.driver.executor import ExecutorFactory


def redirect_stock_contexts(factory: ExecutorFactory) -> None:
    """Replaces, for the whole process, TFF's functions that would start its worker.

    TFF's `set_*` functions call the `create_*` ones, so they follow.
    """

    def replacement(wrap: Callable[..., Any], secure: bool) -> Callable[..., Any]:
        def create(
            default_num_clients: int = 0,
            max_concurrent_computation_calls: int = -1,
            stream_structs: bool = False,
        ) -> Any:
            return wrap(factory.variant(default_num_clients, secure))

        return create

    for mode, wrap in ("sync", contexts.SyncContext), ("async", contexts.async_context):
        for module in tff.backends.native, tff_private.native_contexts:
            name = f"create_{mode}_local_cpp_execution_context"
            setattr(module, name, replacement(wrap, secure=False))
        for module in tff.backends.test, tff_private.test_contexts:
            name = f"create_{mode}_test_cpp_execution_context"
            setattr(module, name, replacement(wrap, secure=True))
    tff.framework.local_cpp_executor_factory = replacement(lambda f: f, secure=False)
