"""Copies the values that all clients share to each device, once a round."""

import threading
import weakref

import numpy as np
import tensorflow as tf

from tffrun.execution import eager
from tffrun.execution.caller import Operand
from tffrun.execution.devices import Device
from tffrun.plan.clients import Shared
from tffrun.plan.values import Value

_copies: weakref.WeakKeyDictionary[Shared, dict[Device, list[Operand]]]
_copies = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def on(device: Device, shared: Shared) -> list[Operand]:
    """The copies live for as long as `shared` does. Any thread may ask for them."""
    with _lock:
        copies = _copies.setdefault(shared, {})
        if device not in copies:
            copies[device] = [_copy(value, device) for value in shared.values]
        return copies[device]


def _copy(value: Value, device: Device) -> Operand:
    if not isinstance(value, np.ndarray):
        return value
    tensor = eager.to_tensor(value)
    if device.is_host or not tensor.dtype.is_floating:
        return tensor
    with tf.device(device.name):
        return tf.identity(tensor)
