"""The two steps of a client in a shard: its work, and being folded in."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tffrun import errors
from tffrun.engines.devices import Device
from tffrun.engines.slots import Slots
from tffrun.engines.tensorflow import eager
from tffrun.engines.tensorflow.broadcast import Broadcast
from tffrun.engines.tensorflow.caller import Caller, Operand, to_value
from tffrun.plan.clients import Client
from tffrun.plan.passes import Options, Pass, Routine
from tffrun.plan.values import ResidentDataset, Value

Outputs = list[tf.Tensor]


class ClientFailed(Exception):
    """A client's computation raised `cause`."""

    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause


class Steps:
    """Any threads may work, and one at a time may fold. Each raises `ClientFailed`.

    A group of clients in one call gives the same, to the bit, as a call for each. If
    that call fails, they run one by one to learn whom to name.
    """

    def __init__(
        self,
        caller: Caller,
        slots: Slots,
        pass_: Pass,
        options: Options,
        shared: Broadcast,
    ) -> None:
        self.cancel = eager.Cancellation()
        self._caller, self._slots = caller, slots
        self._pass, self._options, self._shared = pass_, options, shared
        self._accumulators: Outputs | None = None
        self._has_resident_client = False

    def work(self, client: Client) -> Outputs:
        work = self._pass.work
        with _blaming(client):
            return self._slots.occupy(
                work.graph.digest, lambda device: self._run(work, device, client.values)
            )

    def work_together(self, group: Sequence[Client]) -> list[Outputs] | None:
        """Returns None, having done nothing, if these clients cannot share a call."""
        work, rows = self._pass.work, [client.values for client in group]
        with _blaming(group[0]):
            try:
                return self._slots.occupy(
                    work.graph.digest,
                    lambda device: self._run_together(work, device, rows),
                    clients=len(group),
                )
            except Exception:
                for client in group:
                    self.work(client)
                raise

    def fold(self, group: Sequence[Client], outputs: Sequence[Outputs]) -> None:
        pass_, device = self._pass, self._slots.devices[0]
        self._has_resident_client |= any(map(_is_resident, group))
        if not (pass_.zero and pass_.fold):
            return
        if self._accumulators is None:
            with _blaming(group[0]):
                self._accumulators = self._run(pass_.zero, device, [])
        if len(group) > 1:
            rows = [self._accumulators + each for each in outputs]
            with contextlib.suppress(Exception):  # The loop below meets it again.
                carried = len(self._accumulators)
                if folded := self._run_together(pass_.fold, device, rows, carried):
                    self._accumulators = folded[-1]
                    return
        for client, each in zip(group, outputs, strict=True):
            with _blaming(client):
                operands = self._accumulators + each
                self._accumulators = self._run(pass_.fold, device, operands)

    def results(self, client: Client, outputs: Outputs) -> list[Value]:
        """Returns what the driver needs of a client that has been folded in."""
        if not self._pass.num_results:
            return []
        with _blaming(client):
            return self._export(outputs[: self._pass.num_results])

    def totals(self) -> list[Value]:
        return self._export(self._accumulators or [])

    def close(self) -> None:
        self.cancel.cancel()
        self._accumulators = None

    def _run(self, routine: Routine, device: Device, own: Sequence[Operand]) -> Outputs:
        operands = routine.select([*self._shared.on(device), *own])
        return self._caller.run(
            routine.graph, operands, self.cancel, device, self._options
        )

    def _run_together(
        self,
        routine: Routine,
        device: Device,
        rows: Sequence[Sequence[Operand]],
        carried: int = 0,
    ) -> list[Outputs] | None:
        """A row's first `carried` values give way to the results of the row before."""
        shared = self._shared.on(device)
        links = tuple(
            (argument, position - len(shared))
            for argument, position in enumerate(routine.inputs)
            if 0 <= position - len(shared) < carried
        )
        rows = [routine.select([*shared, *own]) for own in rows]
        return self._caller.run_together(
            routine.graph, rows, links, self.cancel, device, self._options
        )

    def _export(self, tensors: Outputs) -> list[Value]:
        if self._has_resident_client and any(t.dtype == tf.variant for t in tensors):
            raise errors.Error(
                "A dataset made from a worker's own data cannot leave that worker. "
                "Reduce it to tensors at the client."
            )
        return [to_value(tensor) for tensor in tensors]


def _is_resident(client: Client) -> bool:
    return ResidentDataset in map(type, client.values)


@contextlib.contextmanager
def _blaming(client: Client) -> Iterator[None]:
    try:
        yield
    except ClientFailed:
        raise
    except Exception as error:
        raise ClientFailed(client.index, error) from None
