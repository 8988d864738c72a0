"""Shares a worker's devices among the clients that run at once."""

import concurrent.futures
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import cachetools
import tensorflow as tf

from tffrun.engines.devices import Device

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class Slots:
    """A thread for each slot of each device. Any thread may submit to it."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = tuple(devices)
        self.count = sum(device.slots for device in devices)
        self.finished = 0
        self._running = dict.fromkeys(devices, 0)
        # For the computations that ran out of memory, how many fit on one device.
        self._limits: cachetools.LRUCache[Hashable, int] = cachetools.LRUCache(64)
        self._changed = threading.Condition()
        self._pool = concurrent.futures.ThreadPoolExecutor(self.count, "tffrun-slot")

    @property
    def running(self) -> int:
        return sum(self._running.values())

    def submit(self, task: Callable[..., None], *arguments: object) -> None:
        self._pool.submit(task, *arguments)

    def occupy(
        self, computation: Hashable, job: Callable[[Device], _T], clients: int = 1
    ) -> _T:
        """Runs `job` on the least busy device, among fewer if memory runs out.

        Its `clients` count as finished, unless it returns None.
        """
        while True:
            device, limit = self._acquire(computation)
            try:
                result = job(device)
            except tf.errors.ResourceExhaustedError as error:
                with self._changed:
                    if limit == 1:
                        self._limits.pop(computation, None)
                        raise tf.errors.ResourceExhaustedError(
                            None,
                            None,
                            f"It does not fit in the memory of {device} even alone. "
                            f"Use a smaller batch or model. {error.message}",
                        ) from None
                    self._lower(computation, limit // 2, device)
            else:
                with self._changed:
                    self.finished += 0 if result is None else clients
                return result
            finally:
                with self._changed:
                    self._running[device] -= 1
                    self._changed.notify_all()

    def _acquire(self, computation: Hashable) -> tuple[Device, int]:
        with self._changed:
            while True:
                device = min(self.devices, key=self._running.__getitem__)
                limit = self._limits.get(computation, device.slots)
                if self._running[device] < limit:
                    self._running[device] += 1
                    return device, limit
                self._changed.wait()

    def _lower(self, computation: Hashable, limit: int, device: Device) -> None:
        if limit < self._limits.get(computation, device.slots):
            self._limits[computation] = limit
            _log.warning("%s ran out of memory: now %d at once.", device, limit)
