"""Sets JAX up in a worker, and finds its device for each of TensorFlow's."""

import functools
import os
import sys
import threading
from collections.abc import Sequence

import jax

from tffrun.engines.compiled.hlo import Unsupported
from tffrun.engines.compiled.sizing import Gpus
from tffrun.execution import cards

_STAND_IN_BYTES = 2**28  # For a CPU that stands in for a GPU.

_starting = threading.Lock()


def find(numbers: Sequence[int], index: int) -> jax.Device:
    """Returns the GPU `numbers[index]`, or the CPU if there are no numbers.

    The first call decides which GPUs this process's JAX opens.
    """
    with _starting:
        found = _devices(tuple(numbers))
    if isinstance(found, str):
        raise Unsupported(found)
    return found[index]


@functools.cache
def _devices(numbers: tuple[int, ...]) -> list[jax.Device] | str:
    # Each slot's thread then runs its own calls, and keeps a core busy.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not numbers:
        # Or the `cuda` extra's plug-in would open the GPUs, or print a traceback.
        jax.config.update("jax_platforms", "cpu")
        return jax.local_devices(backend="cpu")
    # TensorFlow has the same GPUs, and both take memory only as they need it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    ask_for_exact_arithmetic()
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, numbers)))
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"JAX cannot use the GPU. That takes tffrun's `cuda` extra. {cause}"


def ask_for_exact_arithmetic() -> None:
    """Call it before JAX starts. A GPU's quotients are rough otherwise."""
    flag = "--xla_backend_extra_options=-nvptx-prec-divf32=2"
    os.environ["XLA_FLAGS"] = f"{flag} {os.environ.get('XLA_FLAGS', '')}".strip()


def gpus(devices: Sequence[jax.Device], slots: int) -> Gpus:
    """Describes a worker's GPUs. They all get groups of one size."""
    first = devices[0]
    if first.platform == "cpu":
        return Gpus(len(devices), slots, _STAND_IN_BYTES, cards.H100)
    # The limit, and not what is free now, or a group's size would depend on timing.
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in devices]
    memory = min(filter(None, limits), default=sys.maxsize)  # Not all have one.
    return Gpus(len(devices), slots, memory, cards.speed(first.local_hardware_id))
