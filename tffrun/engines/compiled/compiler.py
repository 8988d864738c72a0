"""Lowers and compiles what a script needs, once each."""

import collections
import contextlib
import functools
import hashlib
import os
import platform
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental import serialize_executable

from tffrun.engines.compiled.hlo import Array, Computation, Unsupported
from tffrun.engines.compiled.mapping import Function
from tffrun.engines.compiled.store import Store
from tffrun.execution import stopwatch
from tffrun.plan.blob import Blob

Lower = Callable[[Blob, Sequence[Array]], Computation]

MAX_VARIANTS = 24  # Of one graph.

_T = TypeVar("_T")


def wide_types() -> contextlib.AbstractContextManager[Any]:
    """Lets this thread's JAX have 64-bit types, which TFF's graphs hold."""
    return jax.enable_x64(True)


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
        self,
        graph: Blob | None,
        types: Hashable,
        module: Computation | None,
        recipe: "functools.partial[Function]",
        arguments: Sequence[Any],
        device: jax.Device,
        donate: Sequence[int] = (),
    ) -> Function:
        """Compiles `recipe(module)` for arguments like these."""
        seen = self.variants[graph.digest] if graph else set()
        if len(seen | {types}) > MAX_VARIANTS:
            raise Unsupported(
                f"Its tensors come in over {MAX_VARIANTS} sets of shapes."
            )
        seen.add(types)
        place = jax.sharding.SingleDeviceSharding(device)
        specs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arguments
        )

        def make() -> Any:
            self.compilations += 1
            function = recipe(module) if module else recipe()
            jitted = jax.jit(function, donate_argnums=donate, out_shardings=place)
            try:
                return jitted.lower(*specs).compile()
            except (TypeError, ValueError, NotImplementedError) as error:
                if lacks_memory(error):
                    raise
                cause = str(error).partition("\n")[0].rstrip(".")
                raise Unsupported(f"JAX cannot compile it: {cause}.") from None

        key = (
            module and _digest(module),
            recipe.func.__name__,
            recipe.keywords,
            jax.tree.map(lambda x: f"{x.dtype}{x.shape}", specs),
            jax.config.jax_default_matmul_precision,
            _target(device),
        )
        load = functools.partial(_load, device=device)
        return self._store.fetch(key, make, serialize_executable.serialize, load)


def _load(kept: Any, device: jax.Device) -> Function:
    return serialize_executable.deserialize_and_load(
        *kept, device.client, execution_devices=[device]
    )


def _digest(module: Computation) -> str:
    found = hashlib.sha256()
    for each in module.walk():
        shape = [(len(called.instructions), called.root) for called in each.called]
        outline = each.opcode, each.type, each.operands, each.options, shape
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
