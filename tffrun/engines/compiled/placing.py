"""Sets JAX up in a worker, and finds its device for each of TensorFlow's."""

import functools
import os
import threading
from collections.abc import Sequence

import jax

from tffrun.engines.compiled.hlo import Unsupported

_starting = threading.Lock()


def find(cards: Sequence[int], index: int) -> jax.Device:
    """Returns the GPU `cards[index]`, or the CPU if there are no cards.

    The first call decides which GPUs this process's JAX opens.
    """
    with _starting:
        found = _devices(tuple(cards))
    if isinstance(found, str):
        raise Unsupported(found)
    return found[index if cards else 0]


@functools.cache
def _devices(cards: tuple[int, ...]) -> list[jax.Device] | str:
    # Each slot's thread then runs its own calls, and keeps a core busy.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not cards:
        # Or the `cuda` extra's plug-in would open the GPUs, or print a traceback.
        jax.config.update("jax_platforms", "cpu")
        return jax.local_devices(backend="cpu")
    # TensorFlow has the same GPUs, and both take memory only as they need it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, cards)))
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"JAX cannot use the GPU. That takes tffrun's `cuda` extra. {cause}"


def free_bytes(device: jax.Device) -> int | None:
    """Returns what JAX may still take of a GPU."""
    figures = device.memory_stats() or {}
    if "bytes_limit" not in figures:
        return None
    return figures["bytes_limit"] - figures["bytes_in_use"]
