"""The table of what a kind of device can run."""

import dataclasses
import functools

import tensorflow as tf
from tensorflow.core.framework.kernel_def_pb2 import KernelDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import kernels

from tffrun.graphs import effects
from tffrun.graphs.ir import nodes


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The kernels that this TensorFlow has for a device type, such as `GPU`."""

    device_type: str

    def can_hold(self, dtype: int) -> bool:
        """Whether tensors of this dtype belong on the device."""
        if dtype == tf.variant:
            return self.device_type == "GPU"  # XLA devices hold no tensor lists.
        return dtype != tf.string

    def can_run(self, node: NodeDef) -> bool:
        if self.device_type.startswith("XLA") and _draws(node.op):
            return False  # XLA draws other numbers, the same in every process.
        return bool(self._matching(node))

    def reads_on_device(self, node: NodeDef, name: str) -> bool:
        """Whether its kernel takes the input `name` in the device's own memory."""
        return any(name not in each.host_memory_arg for each in self._matching(node))

    def _matching(self, node: NodeDef) -> list[KernelDef]:
        return [
            kernel
            for kernel in _registered(node.op, self.device_type)
            if all(_meets(node, constraint) for constraint in kernel.constraint)
        ]


def _draws(op: str) -> bool:
    is_stateless = op.startswith("Stateless") and not nodes.function_attributes(op)
    return is_stateless or effects.is_sampler(op)


@functools.cache
def _registered(op: str, device_type: str) -> list[KernelDef]:
    return [
        kernel
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
        if kernel.device_type in (device_type, "DEFAULT") and not kernel.label
    ]


def _meets(node: NodeDef, constraint: KernelDef.AttrConstraint) -> bool:
    value = nodes.attribute(node, constraint.name)
    if constraint.allowed_values.list.s:
        return value.s in constraint.allowed_values.list.s
    dtypes = value.list.type if value.HasField("list") else [value.type]
    return set(dtypes) <= set(constraint.allowed_values.list.type)
