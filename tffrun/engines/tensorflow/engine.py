"""Meets the engine contract with a TensorFlow call for each client."""

import dataclasses
import logging
from collections.abc import Sequence

import tensorflow as tf

from tffrun import errors
from tffrun.engines.contract import PreparedPass
from tffrun.engines.tensorflow import broadcast
from tffrun.execution import donation
from tffrun.execution.cache import Cache
from tffrun.execution.caller import Caller, Operand, to_value
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST, Device
from tffrun.execution.executable import Executable
from tffrun.execution.failures import in_plain_words
from tffrun.execution.index_flag import IndexOutOfRange
from tffrun.execution.residents import Residents
from tffrun.plan import keys
from tffrun.plan.clients import Client, Shared
from tffrun.plan.passes import PLAIN, Options, Pass, Routine
from tffrun.plan.values import Dataset, ResidentDataset, Value

Outputs = list[tf.Tensor]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TensorFlowEngine:
    cache: Cache
    residents: Residents
    options: Options

    @property
    def name(self) -> str:
        return "the rewrites" if self.options.rewrites else "TensorFlow"

    def prepare(
        self,
        pass_: Pass,
        shared: Shared,
        home: Device,
        cancel: Cancellation,
        first: Sequence[Client] = (),
    ) -> PreparedPass:
        caller = Caller(self.cache, cancel, self.options, self.residents)
        return _Prepared(self, caller, pass_, shared, home)


def ladder(
    cache: Cache, residents: Residents, options: Options
) -> list[TensorFlowEngine]:
    """Returns the engines to try in turn, down to the one that rewrites nothing."""
    steps = dict.fromkeys([Options(options.rewrites), PLAIN])
    return [TensorFlowEngine(cache, residents, each) for each in steps]


class _Prepared:
    def __init__(
        self,
        engine: TensorFlowEngine,
        caller: Caller,
        pass_: Pass,
        shared: Shared,
        home: Device,
    ) -> None:
        self._engine, self._caller = engine, caller
        self._pass, self._shared, self._home = pass_, shared, home
        self._executables: dict[tuple[int, Device], Executable] = {}
        self._has_resident = False
        self._donates = (
            engine.options.rewrites
            and home.is_host
            and shared.nbytes >= donation.MIN_BYTES
        )

    def group_size(self) -> int:
        return 1

    @in_plain_words
    def zero(self) -> Outputs:
        zero = self._pass.zero
        return self._call(zero, self._home, [], keys.random()) if zero else []

    @in_plain_words
    def work(self, group: Sequence[Client], device: Device) -> list[Outputs]:
        return [self._call(self._pass.work, device, c.values, c.key) for c in group]

    @in_plain_words
    def fold(
        self, totals: list[Operand], group: Sequence[Client], work: list[Outputs]
    ) -> tuple[list[Operand], list[list[Value]]]:
        self._has_resident |= any(map(self._resident, group))
        results: list[list[Value]] = [[] for _ in group]
        if self._pass.num_results:
            results = list(map(self._results, group, work))
        if (fold := self._pass.fold) is None:
            return totals, results
        own_keys = [client.key for client in group]
        if self._executable(fold, self._home).draft.effects.all:
            own_keys = [keys.derive(key, "fold") for key in own_keys]
        for outputs, key in zip(work, own_keys, strict=True):
            if self._donates:
                self._donate(outputs, fold, len(self._shared.values) + len(totals))
            totals = self._call(fold, self._home, totals + outputs, key)
        return totals, results

    @in_plain_words
    def export(self, totals: list[Operand]) -> list[Value]:
        if self._has_resident and any(map(_is_dataset, totals)):
            raise _cannot_leave()
        return list(map(to_value, totals))

    def _donate(self, outputs: Outputs, fold: Routine, first: int) -> None:
        """Lets the new totals take their memory. They are at hand from `first` on."""
        for at in range(self._pass.num_results, len(outputs)):
            if fold.inputs.count(first + at) == 1:
                outputs[at] = donation.offer(outputs[at])

    def _results(self, client: Client, outputs: Outputs) -> list[Value]:
        results = []
        for position, output in enumerate(outputs[: self._pass.num_results]):
            resident = self._resident(client) if _is_dataset(output) else None
            if resident and position not in self._pass.kept:
                raise _cannot_leave()
            value = to_value(output)
            if resident and isinstance(value, Dataset):
                value = self._engine.residents.keep(client, resident.client_id, value)
            results.append(value)
        return results

    def _resident(self, client: Client) -> ResidentDataset | None:
        for value in (*client.values, *self._shared.residents):
            if isinstance(value, ResidentDataset):
                return value
        return None

    def _executable(self, routine: Routine, device: Device) -> Executable:
        if (key := (id(routine), device)) not in self._executables:
            found = self._caller.executable(routine.graph, device, keyed=True)
            self._executables[key] = found
        return self._executables[key]

    def _call(
        self, routine: Routine, device: Device, own: Sequence[Operand], key: bytes
    ) -> Outputs:
        executable = self._executable(routine, device)
        try:
            with device.alone():
                operands = routine.select([*broadcast.on(device, self._shared), *own])
                return self._caller.call(executable, operands, key)
        except IndexOutOfRange:
            _log.warning("An index is out of range on %s. Asking the CPU.", device)
        # The CPU raises TensorFlow's own error. If it has none, its result counts.
        on_host = [each if _is_dataset(each) else to_value(each) for each in own]
        return self._call(routine, HOST, on_host, key)


def _is_dataset(operand: Operand) -> bool:
    return isinstance(operand, tf.Tensor) and operand.dtype == tf.variant


def _cannot_leave() -> errors.Error:
    return errors.Error(
        "A dataset made from a worker's own data cannot leave that worker. Reduce it "
        "to tensors at the client."
    )
