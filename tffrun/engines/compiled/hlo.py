"""A module of XLA's operations (HLO), as plain data."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import ml_dtypes
import numpy as np

_FLOATS = frozenset(map(np.dtype, (ml_dtypes.bfloat16, "f2", "f4", "f8")))


def is_float(dtype: np.dtype | str) -> bool:
    """Unlike NumPy, it counts bfloat16 as one."""
    return np.dtype(dtype) in _FLOATS


def is_number(dtype: np.dtype) -> bool:
    """Whether compiled code can hold an array of this dtype."""
    return dtype.kind in "biu" or dtype in _FLOATS


class Unsupported(Exception):
    """A graph or a module cannot be compiled. The message says what is in the way.

    Attributes:
        lanes: The clients of a group that it concerns, unless it concerns them all.
    """

    def __init__(self, message: str, lanes: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.lanes = lanes


class Array(NamedTuple):
    """The type of an array. On a `padded` axis, only a batch's own rows count."""

    dtype: str
    dims: tuple[int, ...]
    padded: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.dims)


Type: TypeAlias = Array | list["Type"]


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One operation.

    Attributes:
        operands: The positions of earlier instructions in its computation.
        options: Its attributes, without any that its type and operands imply.
        literal: The value of a constant.
        origin: The TensorFlow op that it came from, for messages.
    """

    opcode: str
    type: Type
    operands: tuple[int, ...] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    called: tuple["Computation", ...] = ()
    literal: np.ndarray | None = None
    origin: str = ""

    @property
    def array(self) -> Array:
        assert isinstance(self.type, Array), f"{self.opcode} gives a tuple."
        return self.type

    @property
    def arrays(self) -> list[Array]:
        """The type of a tuple of arrays."""
        return cast(list[Array], self.type)

    def refused(self, problem: str) -> Unsupported:
        origin = f", for the op {self.origin}," if self.origin else ""
        return Unsupported(f"XLA's {self.opcode}{origin} {problem}.")


@dataclasses.dataclass(frozen=True)
class Computation:
    instructions: tuple[Instruction, ...]
    root: int

    @classmethod
    def identity(cls, types: Sequence[Array]) -> "Computation":
        """Returns the module that gives back its arguments."""
        parameters = (
            Instruction("parameter", kind, options={"parameter_number": number})
            for number, kind in enumerate(types)
        )
        root = Instruction("tuple", list(types), tuple(range(len(types))))
        return cls((*parameters, root), len(types))

    @property
    def results(self) -> list[Array]:
        """Of a module, whose root is a tuple of arrays."""
        return self.instructions[self.root].arrays

    def walk(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for called in instruction.called:
                yield from called.walk()
