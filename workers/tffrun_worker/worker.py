"""What a worker process has: its devices, caches and data."""

import contextlib
import hashlib
import platform
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

import tffrun
from tffrun import errors
from tffrun.engines.cache import Cache
from tffrun.engines.devices import Device
from tffrun.engines.slots import Slots
from tffrun.engines.tensorflow.broadcast import Broadcast
from tffrun.engines.tensorflow.caller import Caller
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport import values
from tffrun.transport.blobs import Blobs

Residents = Mapping[str, Mapping[str, np.ndarray]]


class TooLarge(errors.Error):
    """A request is over a limit, and would be on an idle worker too."""


class Busy(errors.Error):
    """A request does not fit beside the others."""


class Worker:
    """Shared by the threads of all calls.

    Args:
        devices: Where clients run.
        cache_bytes: The budget for what is kept between calls.
        max_held_bytes: The most that running calls may hold of what they were sent.
        residents: The columns of each client whose data lives here.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        cache_bytes: int,
        max_held_bytes: int,
        residents: Residents,
    ) -> None:
        self.cache = Cache(cache_bytes)
        self.slots = Slots(devices)
        self.caller = Caller(self.cache, residents, in_one_thread=True)
        self.running_shards = self.held_bytes = 0
        self._residents = residents
        self._max_held_bytes = max_held_bytes
        self._broadcast: tuple[bytes, Broadcast] | None = None
        self._lock = threading.Lock()

    def hold(self, nbytes: int) -> None:
        """Counts bytes that a call takes in, or, if negative, lets go of."""
        limit = f"--max_held_megabytes={self._max_held_bytes >> 20}"
        with self._lock:
            if nbytes > self._max_held_bytes:
                raise TooLarge(f"It needs {nbytes >> 20} MB at once, over {limit}.")
            if self.held_bytes + nbytes > self._max_held_bytes:
                raise Busy(f"the worker is at its limit of {limit}")
            self.held_bytes += nbytes

    @contextlib.contextmanager
    def running_a_shard(self) -> Iterator[None]:
        with self._lock:
            self.running_shards += 1
        try:
            yield
        finally:
            with self._lock:
                self.running_shards -= 1

    def broadcast(self, shared: Sequence[pb.Value], blobs: Blobs) -> Broadcast:
        """Returns one object for all shards of a round, so devices get one copy."""
        key = hashlib.sha256(pb.Shard(shared=shared).SerializeToString()).digest()
        with self._lock:
            if self._broadcast and self._broadcast[0] == key:
                return self._broadcast[1]
            broadcast = Broadcast([values.decode(value, blobs) for value in shared])
            fits = sum(map(len, blobs.values())) <= self.cache.budget
            self._broadcast = (key, broadcast) if fits else None
            return broadcast

    def describe(self) -> pb.Description:
        description = pb.Description(
            tffrun_version=tffrun.__version__,
            tensorflow_version=tf.__version__,
            python_version=platform.python_version(),
            devices=map(str, self.slots.devices),
            slots=self.slots.count,
            running_shards=self.running_shards,
            running_clients=self.slots.running,
            finished_clients=self.slots.finished,
            cache_bytes=self.cache.nbytes,
            cache_budget=self.cache.budget,
        )
        for client, columns in self._residents.items():
            size = len(next(iter(columns.values())))
            description.resident_clients.add(id=client, size=size)
        for name, column in sorted(next(iter(self._residents.values()), {}).items()):
            dtype = tf.as_dtype(column.dtype).as_datatype_enum
            description.columns.add(name=name, dtype=dtype, shape=column.shape[1:])
        return description
