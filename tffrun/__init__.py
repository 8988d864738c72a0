"""Runs TensorFlow Federated programs on GPUs and on many hosts.

    with tffrun.local():  # or tffrun.connect(["gpu1:8000", "gpu2:8000"])
        state = process.next(process.initialize(), client_datasets).state

The names in `__all__` are the public interface. Importing them loads no TensorFlow.
It does hide the GPUs from this process's TensorFlow, which would take all their memory
with its first tensor and leave none to workers. It also makes `tf.keras` Keras 2.
"""

import importlib
from typing import Any

from tffrun.driver.cluster import Cluster
from tffrun.driver.seeds import seeded
from tffrun.errors import Error
from tffrun.launch import import_hook, keras_2, startup
from tffrun.launch.connect import channel, connect
from tffrun.launch.listen import listen
from tffrun.launch.local import local
from tffrun.launch.on_ray import on_ray
from tffrun.transport.credential_files import Certificates

__version__ = "0.2.0"
__all__ = [
    "Certificates",
    "Cluster",
    "Error",
    "StatefulProcess",
    "Tuner",
    "channel",
    "compare",
    "connect",
    "listen",
    "local",
    "on_ray",
    "predict",
    "seeded",
    "train",
]

_LAZY = {
    "StatefulProcess": "tffrun.apps.training.stateful",
    "Tuner": "tffrun.apps.tuning.api",
    "compare": "tffrun.apps.comparing.job",
    "predict": "tffrun.apps.predicting.job",
    "train": "tffrun.apps.training.job",
}

startup.finish_installing()
keras_2.choose()
import_hook.after_import("tensorflow", startup.hide_gpus)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tffrun' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
