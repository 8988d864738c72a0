"""The values that all clients share."""

import threading
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tffrun.engines.devices import Device
from tffrun.engines.tensorflow import eager
from tffrun.engines.tensorflow.caller import Operand
from tffrun.plan.values import Value


class Broadcast:
    """Shared values, copied once to each device that asks. Any thread may use it."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.nbytes = sum(v.nbytes for v in values if isinstance(v, np.ndarray))
        self._values = values
        self._copies: dict[Device, list[Operand]] = {}
        self._lock = threading.Lock()

    def on(self, device: Device) -> list[Operand]:
        with self._lock:
            if device not in self._copies:
                self._copies[device] = [_copy(value, device) for value in self._values]
            return self._copies[device]


def _copy(value: Value, device: Device) -> Operand:
    if not isinstance(value, np.ndarray):
        return value
    tensor = eager.to_tensor(value)
    if device.is_host or not tensor.dtype.is_floating:
        return tensor
    with tf.device(device.name):
        return tf.identity(tensor)
