"""Works out how many turns a module's loops take, by running only their counters.

A GPU must report back to the host after each turn of a loop, unless the count is known
when it is compiled. XLA finds the count of a plain loop. It misses that of a recurrent
layer's gradient, whose limit is the counter that the forward loop ended with.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tffrun.engines.compiled.hlo import Array, Computation, Instruction

_TURNS_TO_TRY = 2**13  # For a whole module.
# A loop that may stop sooner still takes all its turns, so a high limit is no use.
_MOST_IDLE_TURNS = 256

Known = Any
"""An integer or a boolean scalar, None for any other value, or a tuple of these."""

_ARITHMETIC: dict[str, Callable[..., Known]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negate": np.negative,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "select": np.where,
    **dict.fromkeys(["convert", "reshape", "copy", "broadcast"], lambda x: x),
}
_COMPARISONS = {
    name: getattr(operator, name.lower())
    for name in ("EQ", "NE", "LT", "LE", "GT", "GE")
}


def with_trip_counts(module: Computation) -> Computation:
    """Gives each loop that it can one of two options.

    `turns` says that the loop takes just so many. `most_turns` is for one that may stop
    sooner, because of the data or a short batch. It is likely, and must be checked.
    """
    options = {}
    for name, is_full in [("most_turns", True), ("turns", False)]:
        counter = _Counter(at_full_size=is_full)
        counter.run(module, collections.defaultdict(lambda: None))
        for loop, counts in counter.counts.items():
            if None not in counts and (is_full or len(counts) == 1):
                options[loop] = {name: max(filter(None, counts), default=0)}
    return _marked(module, options) if options else module


def _marked(computation: Computation, options: dict[int, Any]) -> Computation:
    instructions = tuple(
        dataclasses.replace(
            each,
            options=options.get(id(each), each.options),
            called=tuple(_marked(called, options) for called in each.called),
        )
        if each.called
        else each
        for each in computation.instructions
    )
    return Computation(instructions, computation.root)


class _Counter:
    """Runs the integer scalars of a module, with all its arguments unknown.

    Attributes:
        counts: By each loop's `id`, its turns each time it ran, or None if unknown.
    """

    def __init__(self, *, at_full_size: bool) -> None:
        self.counts: dict[int, set[int | None]] = collections.defaultdict(set)
        self._at_full_size, self._turns_left = at_full_size, _TURNS_TO_TRY
        self._relevant: dict[int, list[tuple[int, Instruction]]] = {}

    def run(self, computation: Computation, arguments: Any) -> Known:
        if id(computation) not in self._relevant:
            self._relevant[id(computation)] = [
                (at, each)
                for at, each in enumerate(computation.instructions)
                if each.opcode in ("call", "while", "conditional")
                or _may_be_known(each)
            ]
        values: dict[int, Known] = {}
        for at, each in self._relevant[id(computation)]:
            operands = list(map(values.get, each.operands))
            value = self._value(each, operands, arguments, computation)
            if value is not None and isinstance(each.type, Array):
                value = np.asarray(value).astype(each.type.dtype)
            values[at] = value
        return values.get(computation.root)

    def _value(
        self,
        each: Instruction,
        operands: list[Known],
        arguments: Any,
        scope: Computation,
    ) -> Known:
        options = each.options
        match each.opcode:
            case "parameter":
                return arguments[options.get("parameter_number", 0)]
            case "constant":
                return each.literal
            case "constant-for-size":
                return options.get("at_full_size") if self._at_full_size else None
            case "get-dimension-size":
                kind = scope.instructions[each.operands[0]].array
                (axis,) = options["dimensions"]
                is_known = self._at_full_size or axis not in kind.padded
                return kind.dims[axis] if is_known else None
            case "tuple":
                return tuple(operands)
            case "get-tuple-element":
                return operands[0] and operands[0][options.get("tuple_index", 0)]
            case "call":
                return self.run(each.called[0], operands)
            case "conditional":
                for branch, operand in zip(each.called, operands[1:], strict=True):
                    self.run(branch, [operand])
                return None
            case "while":
                return self._loop(each, operands[0])
        return _computed(each, operands)

    def _loop(self, loop: Instruction, state: Known) -> Known:
        body, test = loop.called
        turns, is_certain = 0, True
        while self._turns_left:
            goes_on = self.run(test, [state])
            if goes_on is not None and not goes_on:
                self.counts[id(loop)].add(turns)
                return state if is_certain else None
            # `i < 10 and error > 0.1` is unknown for ten turns, and then false.
            is_certain &= goes_on is not None
            if not is_certain and not (self._at_full_size and turns < _MOST_IDLE_TURNS):
                break
            state = self.run(body, [state])
            turns, self._turns_left = turns + 1, self._turns_left - 1
        self.counts[id(loop)].add(None)
        for called in loop.called:  # An inner loop may have a count of its own.
            self.run(called, [None])
        return None


def _may_be_known(each: Instruction) -> bool:
    kind = each.type
    if not isinstance(kind, Array):
        return True
    return not kind.dims and np.dtype(kind.dtype).kind in "biu"


def _computed(each: Instruction, operands: Sequence[Known]) -> Known:
    known = [x for x in operands if x is not None]
    if each.opcode == "and" and not all(known):
        return 0
    if len(known) < len(operands):
        return None
    if each.opcode == "compare":
        return _COMPARISONS[each.options["comparison_direction"]](*operands)
    return _ARITHMETIC[each.opcode](*operands) if each.opcode in _ARITHMETIC else None
