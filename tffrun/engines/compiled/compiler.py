"""Lowers and compiles what a script needs, once each."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import os
import platform
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import serialize_executable

from tffrun.engines.compiled import trip_counts
from tffrun.engines.compiled.hlo import Array, Computation, Unsupported
from tffrun.engines.compiled.mapping import Body, Lanes, Outcome
from tffrun.engines.compiled.store import Store
from tffrun.execution import stopwatch
from tffrun.plan.blob import Blob

Lower = Callable[[Blob, Sequence[Array]], Computation]

MAX_VARIANTS = 24  # Of one graph.
# Otherwise XLA skips the rounding to 16 bits between ops, and with it any overflow.
_OPTIONS = {"xla_allow_excess_precision": False}
_OPTIONS_ON_A_CPU = {
    # Each core has a group of its own, so threads within a call only get in the way.
    # The first pass would also drop the rules' barriers, before they have had effect.
    "xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_prefer_vector_width": 512,  # Where the processor has it.
}

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A function to compile for a group.

    Attributes:
        function: One of `mapping`'s, or the fold, with its keywords.
        graph: What one client runs, if the function runs anything.
        types: Of one client's arguments.
        module: Returns the graph's module. It is called only if need be.
        donated: The position of an argument whose memory the results may take.
    """

    function: "functools.partial[Outcome]"
    lanes: Lanes
    graph: Blob | None
    types: tuple[Array, ...]
    module: Callable[[], Computation]
    donated: int | None = None

    @functools.cached_property
    def recipe(self) -> tuple[Hashable, ...]:
        return self.function.func.__name__, *self.function.keywords.items(), self.lanes

    @functools.cached_property
    def key(self) -> Hashable:
        return self.graph and self.graph.digest, self.types, self.recipe


class Compiled(NamedTuple):
    """A job's code. `call` takes a `hidden_zero`, and then the job's arguments.

    Attributes:
        result_bytes: Of the results that take no argument's memory.
        scratch_bytes: What it needs only while it runs.
    """

    call: Any
    result_bytes: int
    scratch_bytes: int


def wide_types() -> contextlib.AbstractContextManager[Any]:
    """Lets this thread's JAX have 64-bit types, which TFF's graphs hold."""
    return jax.enable_x64(True)


def options(*, on_cpu: bool) -> dict[str, Any]:
    """Returns those for XLA's compiler."""
    return _OPTIONS | (_OPTIONS_ON_A_CPU if on_cpu else {})


def lacks_memory(error: Exception) -> bool:
    """JAX has no class for it, and raises both `RuntimeError` and `ValueError`."""
    return "RESOURCE_EXHAUSTED" in str(error)


class Compiler:
    """One computation's. Any thread may use it, and waits only for what it needs.

    What cannot be made raises `Unsupported`, each time and at once.

    Attributes:
        compilations: How many functions it has compiled, and not found on disk.
        variants: The types that it has compiled each graph for, by the graph's digest.
    """

    def __init__(self, lower: Lower, store: Store) -> None:
        self.compilations = 0
        self._lower, self._store = lower, store
        self._made: dict[Hashable, Any] = {}
        self.variants: dict[bytes, set[Hashable]] = collections.defaultdict(set)
        self._locks: dict[Hashable, threading.Lock] = {}

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if (made := self._made.get(key)) is None:
            with stopwatch.COMPILING, self._locks.setdefault(key, threading.Lock()):
                if (made := self._made.get(key)) is None:
                    try:
                        made = make()
                    except Unsupported as error:
                        made = Unsupported(str(error))  # Without its frames.
                    self._made[key] = made
        if isinstance(made, Unsupported):
            raise Unsupported(str(made))
        return made

    def module(self, graph: Blob, types: Sequence[Array]) -> Computation:
        return self._lower(graph, types)

    def function(
        self, job: Job, arguments: Sequence[Any], device: jax.Device
    ) -> Compiled:
        """Returns the job's code, for arguments like these."""
        return self.once((job.key, device), lambda: self._fetch(job, arguments, device))

    def _fetch(
        self, job: Job, arguments: Sequence[Any], device: jax.Device
    ) -> Compiled:
        module = job.module()
        seen = self.variants[job.graph.digest] if job.graph else set()
        if len(seen | {job.types}) > MAX_VARIANTS:
            raise Unsupported(
                f"Its tensors come in over {MAX_VARIANTS} sets of shapes."
            )
        seen.add(job.types)
        place = jax.sharding.SingleDeviceSharding(device)
        specs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
            (np.float32(0), *arguments),
        )

        def make() -> Compiled:
            self.compilations += 1
            return _compile(job, module, specs, place)

        def pack(made: Compiled) -> Compiled:
            return made._replace(call=serialize_executable.serialize(made.call))

        def unpack(kept: Compiled) -> Compiled:
            loaded = serialize_executable.deserialize_and_load(
                *kept.call, device.client, execution_devices=[device]
            )
            return kept._replace(call=loaded)

        shapes = jax.tree.map(lambda x: f"{x.dtype}{x.shape}", specs)
        key = _digest(module), job.recipe, shapes, _precision(), _target(device)
        return self._store.fetch(key, make, pack, unpack)


def _compile(
    job: Job, module: Computation, specs: Sequence[Any], place: jax.sharding.Sharding
) -> Compiled:
    module = trip_counts.with_trip_counts(module)

    def function(hidden_zero: jax.Array, *arguments: Any) -> Outcome:
        return job.function(Body(module, job.lanes, hidden_zero), *arguments)

    donated = () if job.donated is None else 1 + job.donated
    jitted = jax.jit(function, donate_argnums=donated, out_shardings=place)
    try:
        with jax.default_matmul_precision(_precision()):
            call = jitted.lower(*specs).compile(options(on_cpu=job.lanes.on_cpu))
    except (TypeError, ValueError, NotImplementedError) as error:
        if lacks_memory(error):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise Unsupported(f"JAX cannot compile it: {cause}.") from None
    memory = call.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Compiled(call, results, memory.temp_size_in_bytes)


def _precision() -> str | None:
    """NVIDIA's libraries obey this variable, but XLA writes some products itself."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "highest"
    return jax.config.jax_default_matmul_precision


def _digest(module: Computation) -> str:
    found = hashlib.sha256()
    for each in module.walk():
        shape = [(len(called.instructions), called.root) for called in each.called]
        outline = (
            each.opcode,
            each.type,
            each.operands,
            each.options,
            each.origin,
            shape,
        )
        found.update(repr(outline).encode())
        found.update(b"" if each.literal is None else each.literal.tobytes())
    return f"{found.hexdigest()} {module.root}"


@functools.cache
def _target(device: jax.Device) -> tuple[object, ...]:
    """Returns all else that compiled code depends on. Hosts may share a home folder."""
    features = ""
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features = next((x for x in lines if x.startswith(("flags", "Features"))), "")
    return (
        *(jax.__version__, jax.lib.__version__, os.environ.get("XLA_FLAGS")),
        *(device.client.platform_version, device.device_kind, device.id),
        *(platform.machine(), features),
    )
