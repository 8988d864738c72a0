"""Lets one compiled step take a batch of any size up to its own.

A step is lowered for the full size and for one row fewer. Where the two modules have
the same instructions, an axis whose size differs is *padded*. The full module then
stands for the shorter one if every array of the shorter is the leading corner of the
full one's. That holds for the batch, and this checks that each instruction keeps it so,
given that the translator masks what is summed and checks what is indexed.

Nothing is assumed of a third size. Its own module must fit the pattern too, and gives
the constants, such as the divisor of a mean, that go with it.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from tffrun.engines.compiled.hlo import (
    Array,
    Computation,
    Instruction,
    Type,
    Unsupported,
)
from tffrun.engines.compiled.rules import elementwise
from tffrun.engines.compiled.rules.convolutions import Window, axes_of
from tffrun.engines.compiled.rules.reductions import combiner, neutral

_MAX_TABLE_BYTES = 2**24
_ALWAYS_KEEP_IT = frozenset(
    {*elementwise.PLAIN, "divide", "remainder", "compare", "convert", "bitcast-convert"}
    | {"sqrt", "reduce-precision"}
    | {"parameter", "constant", "iota", "get-dimension-size", "broadcast", "transpose"}
    | {"tuple", "get-tuple-element", "call", "while", "conditional", "custom-call"}
    | {"slice", "dynamic-slice", "gather", "scatter", "dot", "set-dimension-size"}
    | {"batch-norm-inference", "batch-norm-training", "batch-norm-grad"}
)


class Pattern:
    """Raises `Unsupported` if the step cannot be padded.

    Attributes:
        module: The full one, with its padded axes marked.
        tables: For each constant that depends on the size, its value at each size
            that `admit` has seen.
    """

    def __init__(self, full: Computation, shorter: Computation, size: int) -> None:
        self.size = size
        self.tables: list[np.ndarray] = []
        self.module = self._marked(full, shorter)
        self.admit(full, size)
        self.admit(shorter, size - 1)

    def admit(self, module: Computation, rows: int) -> None:
        """Notes the constants of the module for `rows`, or raises if it is unlike."""
        for ours, theirs in _pairs(self.module, module, deep=True):
            if self._shrunk(ours.type, rows) != theirs.type:
                raise ours.refused("has a size out of proportion to the batch's")
            if theirs.literal is None:
                continue
            corner = tuple(map(slice, theirs.literal.shape))
            if ours.literal is None:
                self.tables[ours.options["number"]][(rows, *corner)] = theirs.literal
            elif not _same(ours.literal[corner], theirs.literal):
                raise ours.refused("depends on the batch's size")

    def _shrunk(self, kind: Type, rows: int) -> Type:
        if not isinstance(kind, Array):
            return [self._shrunk(each, rows) for each in kind]
        dims = list(kind.dims)
        for axis in kind.padded:
            dims[axis] = dims[axis] // self.size * rows
        return Array(kind.dtype, tuple(dims))

    def _marked(self, full: Computation, shorter: Computation) -> Computation:
        marked: list[Instruction] = []
        for ours, theirs in _pairs(full, shorter, deep=False):
            called = map(self._marked, ours.called, theirs.called)
            kind = _marked_type(ours, ours.type, theirs.type)
            ours = dataclasses.replace(ours, type=kind, called=tuple(called))
            if not _keeps_corners(ours, [marked[at].type for at in ours.operands]):
                raise ours.refused("moves the rows of a batch")
            if ours.literal is not None and theirs.literal is not None:
                corner = ours.literal[tuple(map(slice, theirs.literal.shape))]
                if not _same(corner, theirs.literal):
                    ours = self._tabled(ours)
            marked.append(ours)
        return Computation(tuple(marked), full.root)

    def _tabled(self, constant: Instruction) -> Instruction:
        kind = constant.array
        if kind.nbytes * self.size > _MAX_TABLE_BYTES:
            raise constant.refused("is large, and depends on the batch's size")
        options = {"number": len(self.tables)}
        if constant.literal is not None and not kind.dims:  # It may bound a loop.
            options["at_full_size"] = constant.literal.item()
        self.tables.append(np.zeros((self.size + 1, *kind.dims), kind.dtype))
        return Instruction("constant-for-size", kind, options=options)


def _same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.tobytes() == theirs.tobytes()


def _pairs(
    ours: Computation, theirs: Computation, *, deep: bool
) -> Iterator[tuple[Instruction, Instruction]]:
    def outline(each: Instruction) -> object:
        if each.opcode.startswith("constant"):
            return "constant"
        return each.opcode, each.operands, each.options, len(each.called)

    if ours.root != theirs.root and len(ours.instructions) == len(theirs.instructions):
        raise Unsupported("Its result depends on the size of the batch.")
    for one, other in itertools.zip_longest(ours.instructions, theirs.instructions):
        if not (one and other and outline(one) == outline(other)):
            raise (one or other).refused("depends on the batch's size")
        yield one, other
        for called in zip(one.called, other.called, strict=True) if deep else ():
            yield from _pairs(*called, deep=True)


def _marked_type(owner: Instruction, full: Type, shorter: Type) -> Type:
    if isinstance(full, Array) and isinstance(shorter, Array):
        if len(full.dims) == len(shorter.dims):
            axes = range(len(full.dims))
            padded = tuple(at for at in axes if full.dims[at] != shorter.dims[at])
            return full._replace(padded=padded)
    elif (
        isinstance(full, list)
        and isinstance(shorter, list)
        and len(full) == len(shorter)
    ):
        pairs = zip(full, shorter, strict=True)
        return [_marked_type(owner, *pair) for pair in pairs]
    raise owner.refused("has a rank that depends on the batch's size")


def _keeps_corners(instruction: Instruction, operands: list) -> bool:
    if instruction.opcode in _ALWAYS_KEEP_IT:
        return True
    if instruction.opcode == "rng-bit-generator":  # Numbers are drawn row by row.
        return _before_padding(instruction.arrays[1]) in ([], [1])
    if not any(isinstance(each, Array) and each.padded for each in operands):
        return True
    first, options = operands[0], instruction.options
    named = set(options.get("dimensions", ()))
    match instruction.opcode:
        case "reshape":
            return _before_padding(first) == _before_padding(instruction.array)
        case "reverse":
            return not named & set(first.padded)
        case "concatenate":
            return not any(named & set(each.padded) for each in operands)
        case "reduce":
            masked = neutral(combiner(instruction.called[0]), np.dtype(first.dtype))
            return masked is not None or not named & set(first.padded)
        case "pad":
            axes = options["padding_config"]["dimensions"]
            kept = instruction.array
            return all(
                not axes[at] and at in kept.padded and kept.dims[at] == first.dims[at]
                for at in first.padded
            )
        case "dynamic-update-slice":
            update = operands[1]
            return all(
                at in first.padded and update.dims[at] == first.dims[at]
                for at in update.padded
            )
        case "reduce-window" | "select-and-scatter":
            window = list(zip(*Window.of(options["window"]), strict=True))
            return all(window[at] == (1, 1, (0, 0), 1, 1, 0) for at in first.padded)
        case "convolution":
            axes = axes_of(options["convolution_dimension_numbers"])
            groups = (options.get(f"{n}_group_count", 1) for n in ("batch", "feature"))
            free = {a for a, n in zip(axes.lhs_spec, groups, strict=False) if n == 1}
            summed = {axes.rhs_spec[1]} if axes.lhs_spec[1] in free else set()
            return set(first.padded) <= free and set(operands[1].padded) <= summed
    return False


def _before_padding(kind: Array) -> list[int]:
    """Returns how many blocks each padded axis comes in, in row-major order."""
    return [math.prod(kind.dims[:axis]) for axis in kind.padded]
