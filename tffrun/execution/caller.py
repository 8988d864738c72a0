"""Calls a graph on values."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tffrun.execution import datasets, eager, feeding
from tffrun.execution.cache import Cache
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import Device
from tffrun.execution.donation import Donation
from tffrun.execution.executable import Executable, Executables
from tffrun.execution.feeding import Batches, Feeder, Use
from tffrun.execution.residents import Residents
from tffrun.graphs.pipeline import Draft, Form, Keying, Target
from tffrun.plan.blob import Blob
from tffrun.plan.passes import PLAIN, Options
from tffrun.plan.values import Dataset, ResidentDataset, Value

Operand: TypeAlias = Value | tf.Tensor | Donation

_DATASETS = (Dataset, ResidentDataset)


class Caller:
    """Makes the calls of one shard, or of one computation. Any thread may use it.

    A call's unseeded draws follow from its `key`. Without one they are drawn afresh.

    Args:
        cache: Where loaded graphs and ready batches outlive this object.
        cancel: Stops every call.
    """

    def __init__(
        self,
        cache: Cache,
        cancel: Cancellation,
        options: Options = PLAIN,
        residents: Residents | None = None,
    ) -> None:
        self._cancel, self._options = cancel, options
        self._executables = Executables(cache)
        self.feeder = Feeder(
            self._executables,
            cache,
            residents or Residents(cache),
            options.rewrites,
        )

    def executable(self, graph: Blob, device: Device, *, keyed: bool) -> Executable:
        keying = Keying.OWN if keyed else Keying.NONE
        target = Target(device.name, device.type, self._options.rewrites, keying)
        return self._executables.get(graph, target)

    def call(
        self,
        executable: Executable,
        operands: Sequence[Operand],
        key: bytes | None = None,
    ) -> list[tf.Tensor]:
        """Returns the graph's results, where they were made.

        Raises:
            IndexOutOfRange: If a device other than the host has met one.
        """
        draft = executable.draft
        ready = self._ready(draft, operands, key)
        inputs = self._inputs(draft, operands, key, ready)
        form = Form.BATCHES if ready else Form.DATASETS
        donated = tuple(at for at, x in enumerate(operands) if type(x) is Donation)
        outputs = executable.load(form, donated)(inputs, self._cancel)
        return eager.keep_alive(inputs, outputs) if draft.gives_datasets else outputs

    def dataset(self, value: Dataset) -> tf.Tensor:
        return self.feeder.dataset(value, Use(), self._cancel)[0]

    def _ready(
        self, draft: Draft, operands: Sequence[Operand], key: bytes | None
    ) -> dict[int, Batches]:
        """Returns the batches of every batchable operand, by position, or of none."""
        ready = {}
        for at, dtypes in draft.batchable.items():
            batches = None
            if isinstance(value := operands[at], _DATASETS):
                batches = self.feeder.batches(
                    value, dtypes, Use(at, key), self._cancel, draft.effects.all
                )
            if batches is None:
                return {}
            ready[at] = batches
        return ready

    def _inputs(
        self,
        draft: Draft,
        operands: Sequence[Operand],
        key: bytes | None,
        ready: Mapping[int, Batches],
    ) -> list[tf.Tensor]:
        inputs = []
        for at, value in enumerate(operands):
            if at in ready:
                value = ready[at].count
            elif isinstance(value, np.ndarray):
                value = eager.to_tensor(value)
            elif isinstance(value, _DATASETS):
                use = Use(at, key, at in draft.returned)
                value, _ = self.feeder.dataset(value, use, self._cancel)
            elif isinstance(value, Donation):
                value = value.variable
            inputs.append(value)
        if draft.takes_key and key is not None:
            inputs.append(feeding.to_key(key))
        return inputs + [items for batches in ready.values() for items in batches.lists]


def to_value(operand: Operand) -> Value:
    """Returns a graph's result as a value that can be sent or used again."""
    assert not isinstance(operand, Donation)
    if not isinstance(operand, tf.Tensor):
        return operand
    if operand.dtype == tf.variant:
        return datasets.capture(operand)[0]
    return eager.to_array(operand)
