"""TFF's own runtime, for tests and benchmarks to compare with.

It is a program in the official wheel, which `scripts/test` installs on its own.
"""

import sys
from pathlib import Path
from unittest import mock

import tensorflow_federated as tff
from tensorflow_federated.python.core.impl.executor_stacks import executor_factory


def package() -> Path:
    folder = Path(sys.prefix, "stock", "tensorflow_federated")
    if not folder.exists():
        raise RuntimeError("TFF's own runtime is missing. scripts/test installs it.")
    return folder


def create_context() -> tff.framework.SyncExecutionContext:
    """TFF looks for the program beside a module, where the bundle has a stand-in."""
    official = package() / "python/core/impl/executor_stacks/executor_factory.py"
    with mock.patch.object(executor_factory, "__file__", str(official)):
        return tff.backends.native.create_sync_local_cpp_execution_context()
