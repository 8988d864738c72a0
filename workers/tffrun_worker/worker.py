"""What a worker process has: its devices, caches and data."""

import contextlib
import hashlib
import platform
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import cachetools
import tensorflow as tf

import tffrun
from tffrun import errors
from tffrun.engines.compiled.engine import CompiledEngine
from tffrun.engines.compiled.store import Store
from tffrun.engines.contract import Engine
from tffrun.engines.fallbacks import Fallbacks
from tffrun.engines.shard_loop import ShardLoop
from tffrun.engines.slots import Slots
from tffrun.engines.tensorflow import engine
from tffrun.execution.cache import Cache
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import Device
from tffrun.execution.residents import Residents
from tffrun.modeling.scores import Sums
from tffrun.plan.clients import Shared
from tffrun.plan.passes import PLAIN, Choice, Options, Pass
from tffrun.plan.values import Value
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport import values
from tffrun.transport.blobs import Blobs
from tffrun.transport.credentials import Credentials
from tffrun_worker.broadcasts import Broadcasts
from tffrun_worker.guard.held_totals import HeldTotals
from tffrun_worker.guard.rules import Rules, state_folder_for
from tffrun_worker.guard.site_budget import SiteBudget

if TYPE_CHECKING:
    from tffrun.records.site import Site
    from tffrun_worker.model_folder import ModelFolder


_EVALUATIONS_KEPT = 8


class TooLarge(errors.Error):
    """A request is over a limit, and would be on an idle worker too."""


class Worker:
    """Shared by the threads of all calls.

    Args:
        devices: Where clients run.
        cache_bytes: The budget for what is kept between calls.
        max_held_bytes: The most that running calls may hold of what they were sent.
        site: The records that live here, if any do.
        store: Where compiled code is kept on disk, if anywhere.
        rules: The site's own.
        state_folder: Where its clients keep state between rounds.
        model_folder: Where a finished run's model goes, if anywhere.
        credentials: By which it signs its keys for masked sums, and checks others'.
        budget: If it holds drivers to one.

    Attributes:
        held_out_sums: Those of the latest evaluations, uncensored, by run and round.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        cache_bytes: int,
        max_held_bytes: int,
        site: "Site | None" = None,
        store: Store | None = None,
        rules: Rules | None = None,
        state_folder: str | None = None,
        model_folder: "ModelFolder | None" = None,
        credentials: Credentials | None = None,
        budget: SiteBudget | None = None,
    ) -> None:
        self.model_folder, self.budget = model_folder, budget
        self.held_out_sums: cachetools.FIFOCache[tuple[str, int], Sums]
        self.held_out_sums = cachetools.FIFOCache(_EVALUATIONS_KEPT)
        self.site, self.rules = site, rules or Rules()
        self.held_totals = HeldTotals(
            credentials or Credentials(), self.rules.min_sites
        )
        self.state_folder = state_folder_for(state_folder)
        self.sizes = site.sizes if site else {}
        self.cache = Cache(cache_bytes)
        self.broadcasts = Broadcasts(self.cache)
        self.slots = Slots(devices)
        self.running_shards = self.held_bytes = 0
        self._residents = (
            Residents(self.cache, site.records) if site else Residents(self.cache)
        )
        self._fallbacks, self._store = Fallbacks(), store or Store()
        self._last_ran = "", ""  # The engine, and why it was not the compiled one.
        self._max_held_bytes = max_held_bytes
        self._shared: tuple[Hashable, Shared] | None = None
        self._lock = threading.Lock()

    @property
    def free_bytes(self) -> int:
        return self._max_held_bytes - self.held_bytes

    def hold(self, nbytes: int, up_to: int | None = None) -> int:
        """Counts bytes that a call takes in, or, if negative, lets go of.

        Returns:
            How many it counted: `nbytes`, or as many as are free `up_to` that.
        """
        limit = f"--max_held_megabytes={self._max_held_bytes >> 20}"
        with self._lock:
            if nbytes > self._max_held_bytes:
                raise TooLarge(f"It needs {nbytes >> 20} MB at once, over {limit}.")
            if nbytes > self.free_bytes:
                raise errors.Full(f"the worker is at its limit of {limit}")
            granted = min(nbytes if up_to is None else up_to, self.free_bytes)
            self.held_bytes += granted
            return granted

    def zero(self, pass_: Pass, shared: Shared, cache: Cache) -> list[Value]:
        """Returns a pass's totals before any client."""
        (plain,) = engine.ladder(cache, self._residents, PLAIN)
        prepared = plain.prepare(pass_, shared, self.slots.devices[0], Cancellation())
        return prepared.export(prepared.zero())

    def open_shard(
        self,
        pass_: Pass,
        options: Options,
        shared: Shared,
        count: int,
        cache: Cache | None = None,
    ) -> ShardLoop:
        """`cache` is a part of the worker's, if the shard may not use it all."""
        cache = cache if cache and cache.scope else self.cache
        engines: list[Engine] = [*engine.ladder(cache, self._residents, options)]
        if options.engine is not Choice.TENSORFLOW:
            compiled = CompiledEngine(
                cache,
                self._residents,
                self._store,
                self.slots.devices,
                options.engine,
                options.outlook,
                count,
            )
            engines.insert(0, compiled)
        return ShardLoop(engines, self.slots, self._fallbacks, pass_, shared, count)

    def note_held_out(self, claims: pb.Claims, sums: Sums) -> None:
        with self._lock:
            self.held_out_sums[claims.run, claims.round] = sums

    def note_engine(self, loop: ShardLoop, options: Options, why: str) -> None:
        """Keeps which engine ran a finished shard, for `describe`."""
        self._last_ran = options.verdict(loop.compiled, loop.finished, why)

    @contextlib.contextmanager
    def running_a_shard(self) -> Iterator[None]:
        with self._lock:
            self.running_shards += 1
        try:
            yield
        finally:
            with self._lock:
                self.running_shards -= 1

    def shared(
        self,
        messages: Sequence[pb.Value],
        blobs: Blobs,
        cache: Cache,
        admit: Callable[[Value], Value],
    ) -> Shared:
        """Returns one object for all shards of a round, so devices get one copy."""
        content = pb.Shard(shared=messages).SerializeToString()
        digest = cache.key(hashlib.sha256(content).digest())
        with self._lock:
            if self._shared and self._shared[0] == digest:
                return self._shared[1]
            shared = Shared([admit(values.decode(each, blobs)) for each in messages])
            fits = sum(map(len, blobs.values())) <= self.cache.budget
            self._shared = (digest, shared) if fits else None
            return shared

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
            engine=self._last_ran[0],
            why=self._last_ran[1],
            is_guarded=self.rules.is_guarded,
            min_count=self.rules.min_count,
            has_budget=self.budget is not None,
            min_sites=self.rules.min_sites,
            takes_models=self.model_folder is not None,
        )
        for client, size in self.sizes.items():
            description.resident_clients.add(id=client, size=size)
        if self.site:
            description.records_digest = self.site.digest
            for name, column in self.site.schema.items():
                dtype = tf.as_dtype(column.dtype or tf.string).as_datatype_enum
                description.columns.add(name=name, dtype=dtype, shape=column.shape)
        return description
