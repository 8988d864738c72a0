"""Takes further values into a node's functions, and through its loop."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import to_graph


def add_input(builder: Builder, node: NodeDef, tensor: str) -> None:
    """Gives a call, a branch or a reduce one more input. Its functions need one too."""
    node.input.insert(len(nodes.data_inputs(node)), tensor)
    dtypes = "Targuments" if node.op == "ReduceDataset" else "Tin"
    node.attr[dtypes].list.type.append(builder.dtype(tensor))


def add_output(node: NodeDef, dtypes: str, dtype: tf.DType | int) -> str:
    """Lengthens the attribute `dtypes`, which lists a node's outputs."""
    listed = node.attr[dtypes].list.type
    if "output_shapes" in node.attr:
        shapes = node.attr["output_shapes"].list.shape
        if len(shapes) == len(listed):
            shapes.add(unknown_rank=True)
    listed.append(tf.as_dtype(dtype).as_datatype_enum)
    return f"{node.name}:{len(listed) - 1}"


@dataclasses.dataclass(frozen=True)
class Carried:
    """The names of one carried value: in the step, in any condition, and after."""

    in_step: str
    in_condition: str
    after: str


class Loop:
    """A `While` or a `ReduceDataset` that is being given more state.

    Attributes:
        step: The function that it repeats.
        condition: None for a reduce.
    """

    def __init__(self, builder: Builder, node: NodeDef) -> None:
        self._builder, self._node = builder, node
        is_while = node.op in nodes.LOOPS
        self._step = node.attr["body" if is_while else "f"].func
        self.step = self._edit(self._step.name)
        self.condition = self._edit(node.attr["cond"].func.name) if is_while else None

    def carry(self, first: str) -> Carried:
        node, dtype = self._node, self._builder.dtype(first)
        if self.condition:
            node.input.insert(len(nodes.data_inputs(node)), first)
            return Carried(
                self.step.add_argument(dtype),
                self.condition.add_argument(dtype),
                add_output(node, "T", dtype),
            )
        state = node.attr["Tstate"].list.type
        node.input.insert(1 + len(state), first)
        argument = self.step.add_argument(dtype, len(state))
        state.append(dtype)
        return Carried(argument, "", add_output(node, "output_types", dtype))

    def finish(self, following: Sequence[str]) -> None:
        """Takes the step's next value for each that is carried, in their order."""
        for tensor in following:
            self.step.add_result(tensor)
        self._builder.library.replace(self._step, self.step.graph)
        if self.condition:
            condition = self._node.attr["cond"].func
            self._builder.library.replace(condition, self.condition.graph)

    def _edit(self, name: str) -> Builder:
        library = self._builder.library
        return Builder.editing(to_graph(library[name]), library)
