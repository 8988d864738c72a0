"""Shares a worker's devices among the clients that run at once."""

import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence

import cachetools

from tffrun.engines import host
from tffrun.execution.devices import Device

_COPIES = 3  # Of a model, that a client holds: weights, gradients and update.
_FEW_CLIENTS, _LIGHT_BYTES = 16, 2**24  # For each slot.
_NARROWED_SECONDS = 1800  # What took the memory may be gone by then.

_log = logging.getLogger(__name__)


class Slots:
    """A thread for each slot of each device. Any thread may use it.

    A client is *under way* from its start until it is folded in, and holds memory all
    that time. A shard's *window* is how many may be under way.

    Attributes:
        finished: How many clients have been folded in.
        shards: How many shards are open.
    """

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = tuple(devices)
        self.count = sum(device.slots for device in devices)
        self.finished = self.shards = 0
        self._running = dict.fromkeys(devices, 0)
        # The windows of the computations that ran out of memory.
        self._narrowed: cachetools.TTLCache[Hashable, int]
        self._narrowed = cachetools.TTLCache(64, _NARROWED_SECONDS)
        self._halved: cachetools.TTLCache[Hashable, int]  # Their largest groups.
        self._halved = cachetools.TTLCache(64, _NARROWED_SECONDS)
        self._ever_narrowed = False  # Spares quick clients the look-ups.
        self._computations: list[Hashable] = []  # One for each running client.
        self._changed = threading.Condition()
        self._pool = concurrent.futures.ThreadPoolExecutor(self.count, "tffrun-slot")

    @property
    def running(self) -> int:
        return sum(self._running.values())

    def tally(self, *, finished: int = 0, shards: int = 0) -> None:
        with self._changed:
            self.finished += finished
            self.shards += shards

    def submit(self, task: Callable[..., None], *arguments: object) -> None:
        self._pool.submit(task, *arguments)

    def window(self, model_bytes: int, clients: int) -> int:
        """Returns the widest window that the devices' memory is likely to allow.

        A few clients with a small model may all be under way, to be taken in any order.
        """
        share = _COPIES * model_bytes + 1
        rooms = [device.memory for device in self.devices if device.memory]
        rooms = rooms or [host.available_memory()]
        affordable = sum(room // share for room in rooms) - 1  # One is for the totals.
        is_few = clients <= _FEW_CLIENTS * self.count and self.devices[0].is_host
        is_light = is_few and clients * model_bytes <= _LIGHT_BYTES * self.count
        return max(1, min(max(2 * self.count, clients if is_light else 0), affordable))

    def narrowed(self, computation: Hashable) -> int | None:
        """Returns the window of a computation that has run out of memory."""
        if not self._ever_narrowed:
            return None
        with self._changed:
            return self._narrowed.get(computation)

    def narrow(self, computation: Hashable, too_wide: int, device: Device) -> None:
        """Halves a computation's window, unless another thread just has."""
        window = max(1, min(too_wide, self.count) // 2)
        with self._changed:
            if window < self._narrowed.get(computation, too_wide):
                self._narrowed[computation], self._ever_narrowed = window, True
                _log.warning("%s ran out of memory: now %d at once.", device, window)

    def largest_group(self, computation: Hashable, wanted: int) -> int:
        """Returns `wanted`, or less if larger groups have run out of memory."""
        with self._changed:
            return min(wanted, self._halved.get(computation, wanted))

    def halve_groups(
        self, computation: Hashable, too_many: int, device: Device
    ) -> None:
        size = (too_many + 1) // 2
        with self._changed:
            if size < self._halved.get(computation, too_many):
                self._halved[computation] = size
                _log.warning("%s ran out of memory: now groups of %d.", device, size)

    def forget(self, computation: Hashable) -> None:
        """For when a client did not fit alone, which says nothing of the others."""
        with self._changed:
            self._narrowed.pop(computation, None)
            self._halved.pop(computation, None)
            self._changed.notify_all()

    @contextlib.contextmanager
    def occupy(self, computation: Hashable) -> Iterator[Device]:
        """Waits for a slot on the least busy device."""
        with self._changed:
            while (window := self.narrowed(computation)) and (
                self._computations.count(computation) >= window
            ):
                self._changed.wait()
            device = min(self.devices, key=self._running.__getitem__)
            self._running[device] += 1
            self._computations.append(computation)
        try:
            yield device
        finally:
            with self._changed:
                self._running[device] -= 1
                self._computations.remove(computation)
                self._changed.notify_all()
