"""One shard's pass on the compiled engine."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.engines.compiled import cost_model, placing, roofline, sizing
from tffrun.engines.compiled.compiler import lacks_memory, wide_types
from tffrun.engines.compiled.group import Group, Held, Own, Uneven, Unsound
from tffrun.engines.compiled.hlo import Unsupported, is_number
from tffrun.engines.compiled.launcher import DeviceLauncher, to_host
from tffrun.engines.compiled.program import Program
from tffrun.engines.compiled.rehearsal import Rehearsal
from tffrun.engines.compiled.tensorflow_host import Given, TensorFlowHost
from tffrun.engines.contract import Passed, PreparedPass, Refused
from tffrun.execution import eager
from tffrun.execution.cache import Cache
from tffrun.execution.caller import Caller
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST, Device
from tffrun.execution.failures import in_plain_words
from tffrun.execution.feeding import Use
from tffrun.plan.clients import Client, Shared
from tffrun.plan.passes import Choice, Outlook, Pass, Routine
from tffrun.plan.values import Value

# What a group reads of its datasets at once, and the least that one client does.
_GROUP_BYTES, _CLIENT_BYTES = 2**28, 2**22
_EXPECTED = errors.Error, tf.errors.OpError, MemoryError, Uneven, Unsound, Unsupported


@dataclasses.dataclass(frozen=True)
class _Work:
    group: Group
    device: Device
    outputs: Sequence[Held]


@dataclasses.dataclass(frozen=True)
class ShardConfig:
    """The clients that a pass is prepared for, and where they run.

    Attributes:
        count: How many clients there are.
        first: The first few of them.
        outlook: Of the whole pass, with the batch sizes that the clients' graph names.
        choice: What happens to clients that cannot be compiled.
    """

    count: int
    first: Sequence[Client]
    outlook: Outlook
    choice: Choice
    devices: Sequence[Device]
    cache: Cache
    cancel: Cancellation


class Prepared:
    """Runs groups of a shard's clients through a compiled program.

    Args:
        plain: The same pass on the TensorFlow engine. It computes the zero, and a fold
            that cannot be compiled.

    Raises:
        Unsupported: If JAX cannot use the devices.
    """

    def __init__(
        self,
        shard: ShardConfig,
        program: Program,
        caller: Caller,
        pass_: Pass,
        shared: Shared,
        plain: PreparedPass,
    ) -> None:
        self._shard, self._program = shard, program
        self._caller, self._pass, self._plain = caller, pass_, plain
        self._home = home = shard.devices[0]
        cards = [each.card for each in shard.devices if each.card is not None]
        self._places = {d: placing.find(cards, d.index) for d in shard.devices}
        self._takes_key = caller.executable(
            pass_.work.graph, HOST, keyed=True
        ).draft.takes_key
        self._shared = shared
        self._copies: dict[Device, list[Any]] = {}
        self._lock = threading.Lock()

        self._batch_sizes = frozenset(shard.outlook.batch_sizes)
        self._must_pad = shard.choice is Choice.AUTO
        self._lanes, self._size = None, 0
        if home.is_host:
            nbytes = program.model_bytes(shared)
            self._size, self._lanes = sizing.on_cpu(nbytes, shard.count, home.slots)
        else:
            self._gpus = placing.gpus(list(self._places.values()), home.slots)
            with _on_jax():
                self._rehearsal = self._rehearse()

    def group_size(self) -> int:
        """On GPUs it first compiles a group's jobs, to learn what memory they need."""
        if not self._size:
            clients, nbytes = self._shard.count, self._shared.nbytes
            with self._refusing_faults(), self._home.alone(), _on_jax():
                found = sizing.on_gpus(self._rehearsal, self._gpus, clients, nbytes)
            self._size = found.clients
        return self._size

    def saving(self) -> cost_model.Saving | None:
        """Returns the seconds that a GPU would save, if the first clients tell."""
        if (kernels := self._rehearsal.kernels()) is None:
            return None
        survey, speed = self._program.survey, self._gpus.speed
        clients = self._shard.outlook.clients // self._gpus.count
        width = max(1, min(clients, sizing.useful_width(kernels, speed)))
        return cost_model.Saving(
            on_a_step=roofline.saved(kernels.step, survey.run, width, speed),
            on_a_client=roofline.saved(kernels.rest, survey.around, width, speed),
        )

    def _rehearse(self) -> Rehearsal:
        # The function must not hold this object, which holds the rehearsal.
        first, values = self._shard.first, self._shared.values
        select = functools.partial(_arguments, self._pass.work, self._takes_key, values)
        return Rehearsal(
            self._program.compiler,
            self._host(_CLIENT_BYTES),
            self._places[self._home],
            self._program.script,
            lambda width: (select(first[:width]), len(first[:width])),
            self._must_pad,
        )

    @contextlib.contextmanager
    def _refusing_faults(self) -> Iterator[None]:
        """If the engine was insisted on, a fault of its own must not lead elsewhere."""
        try:
            yield
        except _EXPECTED:
            raise
        except Exception as error:
            if self._shard.choice is Choice.COMPILED:
                raise Refused(f"{errors.describe(error)}.") from error
            raise

    def _host(self, read_bytes: int) -> TensorFlowHost:
        cache, cancel = self._shard.cache, self._shard.cancel
        return TensorFlowHost(
            self._caller, cache, cancel, self._batch_sizes, read_bytes
        )

    def zero(self) -> list[Any]:
        return self._plain.export(self._plain.zero())

    @in_plain_words
    def work(self, group: Sequence[Client], device: Device) -> _Work:
        compiler, place = self._program.compiler, self._places[device]
        on_cpu = place.platform == "cpu"
        lanes = self._lanes or sizing.vectorised_lanes(len(group), on_cpu=on_cpu)
        host = self._host(max(_CLIENT_BYTES, _GROUP_BYTES // lanes.width))
        launcher = DeviceLauncher(compiler, place)
        running = Group(compiler, host, launcher, lanes, len(group), self._must_pad)
        try:
            with self._refusing_faults(), device.alone(), _on_jax():
                shared = self._shared_on(device)
                arguments = _arguments(self._pass.work, self._takes_key, shared, group)
                outputs = running.run(self._program.script, arguments)
                return _Work(running, device, outputs)
        except Unsound as error:
            clients = [group[lane].index for lane in error.lanes]
            raise Passed(error.reason, clients, needs_host=True) from None
        except Unsupported as error:
            if self._shard.choice is Choice.COMPILED:
                raise Refused(str(error)) from None
            # Only these, and nothing is noted for later. Otherwise the engine that a
            # client gets would depend on who ran before it.
            clients = [group[lane].index for lane in error.lanes or range(len(group))]
            raise Passed(str(error), clients) from None

    @in_plain_words
    def fold(
        self, totals: list[Any], group: Sequence[Client], work: _Work
    ) -> tuple[list[Any], list[list[Value]]]:
        with self._home.alone(), _on_jax():
            folded = self._fold_compiled(totals, work) if self._pass.fold else totals
            outputs = work.outputs[: None if folded is None else self._pass.num_results]
            columns = list(map(work.group.each_clients, outputs))
        rows = [[column[lane] for column in columns] for lane in range(len(group))]
        if folded is not None:
            return list(folded), rows
        tensors = [list(map(eager.to_tensor, row)) for row in rows]
        totals, results = self._plain.fold(self.export(totals), group, tensors)
        return self._plain.export(totals), results

    def export(self, totals: list[Any]) -> list[Value]:
        return to_host(totals)

    def _shared_on(self, device: Device) -> list[Any]:
        with self._lock:
            if device not in self._copies:
                self._copies[device] = [
                    jax.device_put(x, self._places[device])
                    if isinstance(x, np.ndarray) and is_number(x.dtype)
                    else x
                    for x in self._shared.values
                ]
            return self._copies[device]

    def _fold_compiled(self, totals: list[Any], work: _Work) -> Sequence[Any] | None:
        """Returns None if that is for TensorFlow to do."""
        if not (self._pass.fold and self._program.fold):
            return None
        (script, call), home = self._program.fold, self._places[self._home]
        outputs = work.outputs
        if work.device != self._home:
            outputs = [_moved(value, home) for value in outputs]
        at_hand = [*self._shared_on(self._home), *range(len(totals)), *outputs]
        named = dict(
            zip(script.parameters, self._pass.fold.select(at_hand), strict=True)
        )
        launcher = DeviceLauncher(self._program.compiler, home)
        at_home = dataclasses.replace(work.group, launcher=launcher)
        try:
            return at_home.fold(call.graph, totals, [named[n] for n in call.inputs])
        except Unsupported:
            return None
        except Unsound:
            if at_home.count > 1:  # So that only the one is folded on TensorFlow.
                raise Uneven from None
            return None


def _arguments(
    work: Routine, takes_key: bool, shared: Sequence[Any], group: Sequence[Client]
) -> list[Held]:
    own = map(list, zip(*(client.values for client in group), strict=True))
    arguments = work.select([*shared, *own])
    for at, value in enumerate(arguments):
        each = value if isinstance(value, list) else [value] * len(group)
        if not isinstance(each[0], np.ndarray | jax.Array):
            pairs = zip(each, group, strict=True)
            arguments[at] = [Given(x, Use(at, client.key)) for x, client in pairs]
    if takes_key:
        arguments.append([np.frombuffer(client.key, "<i8") for client in group])
    return arguments


def _moved(value: Held, device: jax.Device) -> Held:
    return (
        jax.device_put(value, device) if isinstance(value, Own | jax.Array) else value
    )


@contextlib.contextmanager
def _on_jax() -> Iterator[None]:
    try:
        with wide_types():
            yield
    except (RuntimeError, ValueError) as error:
        if lacks_memory(error):
            raise errors.OutOfMemory(errors.describe(error)) from None
        raise
