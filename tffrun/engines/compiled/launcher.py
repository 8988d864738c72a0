"""Enqueues a group's compiled calls on a device, and waits for them."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from tffrun.engines.compiled.compiler import Compiler, Job

_T = TypeVar("_T")


class Launcher(Protocol):
    """One group's. A rehearsal has a launcher that runs nothing."""

    def put(self, arrays: _T) -> _T:
        """Starts to copy arrays to the device."""

    def launch(self, job: Job, *arguments: Any) -> Sequence[Any]:
        """Returns a call's results, which may not be ready yet."""

    def wait(self, leave: int = 0) -> list[np.ndarray]:
        """Waits for all calls but the last `leave`. Returns whether each was sound."""


class DeviceLauncher:
    def __init__(self, compiler: Compiler, device: jax.Device) -> None:
        self._compiler, self._device = compiler, device
        self._flags: list[jax.Array] = []

    def put(self, arrays: _T) -> _T:
        return jax.device_put(arrays, self._device)

    def launch(self, job: Job, *arguments: Any) -> Sequence[Any]:
        compiled = self._compiler.function(job, arguments, self._device)
        results, sound = compiled.call(_hidden_zero(self._device), *arguments)
        self._flags.append(sound)
        return results

    def wait(self, leave: int = 0) -> list[np.ndarray]:
        count = max(0, len(self._flags) - leave)
        due, self._flags = self._flags[:count], self._flags[count:]
        return to_host(due)


def to_host(values: Sequence[Any]) -> list[Any]:
    """Copies those that are on a device, and waits once for them all."""
    for value in values:
        if isinstance(value, jax.Array):
            value.copy_to_host_async()
    return [np.asarray(x) if isinstance(x, jax.Array) else x for x in values]


@functools.cache
def _hidden_zero(device: jax.Device) -> jax.Array:
    return jax.device_put(np.float32(0), device)
