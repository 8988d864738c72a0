"""Estimates how long a GPU takes over a module, from its operations and bytes.

It is the roofline model. A kernel takes as long as its arithmetic or its memory traffic
needs, whichever is longer, and also the time to launch it.
"""

import collections
import math
from typing import NamedTuple

from tffrun.engines.compiled import trip_counts
from tffrun.engines.compiled.hlo import Array, Computation, Instruction, Type
from tffrun.execution.cards import Speed

LAUNCH_SECONDS = 5e-6  # The usual figure for CUDA. No card says its own.

# XLA fuses the other opcodes into these, or into one kernel between two of them.
_UNFUSED = frozenset(
    {"dot", "convolution", "reduce", "reduce-window", "select-and-scatter", "scatter"}
    | {"batch-norm-training", "batch-norm-grad"}
)
USUAL_TURNS = 20  # Of a loop within a step, such as a recurrent layer's, if not known.


class Kernel(NamedTuple):
    """What one client needs of it."""

    operations: int
    nbytes: int


Kernels = collections.Counter[Kernel]
"""How many times each is launched."""


def kernels_of(module: Computation) -> Kernels:
    found = _within(trip_counts.with_trip_counts(module))
    # The results, such as a step's new weights, are each read and written once more.
    found.update(Kernel(0, 2 * result.nbytes) for result in module.results)
    return found


def seconds(kernels: Kernels, width: int, speed: Speed) -> float:
    """Returns how long they take for `width` clients at once."""

    def one(kernel: Kernel) -> float:
        work = max(kernel.operations / speed.operations, kernel.nbytes / speed.bytes)
        return LAUNCH_SECONDS + width * work

    return sum(count * one(kernel) for kernel, count in kernels.items())


def saved(kernels: Kernels, ops: int, width: int, speed: Speed) -> float:
    """Returns the seconds that one client saves in a group, against TensorFlow.

    TensorFlow takes clients one by one, and launches a kernel for each of its `ops`.
    """
    unfused = max(0, ops - kernels.total()) * LAUNCH_SECONDS
    alone = seconds(kernels, 1, speed) + unfused
    return alone - seconds(kernels, width, speed) / width


def nbytes(kernels: Kernels) -> int:
    return sum(count * kernel.nbytes for kernel, count in kernels.items())


def _within(computation: Computation) -> Kernels:
    found = Kernels()
    for each in computation.instructions:
        operands = [computation.instructions[at].type for at in each.operands]
        if each.opcode in _UNFUSED:
            written = _nbytes(each.type)
            found[Kernel(_operations(each, operands), _nbytes(operands) + written)] += 1
            found[Kernel(0, 2 * written)] += 1  # The fused ops that follow it.
        elif each.opcode in ("call", "conditional", "while"):
            usual = USUAL_TURNS if each.opcode == "while" else 1
            turns = each.options.get("turns", each.options.get("most_turns", usual))
            for called in each.called:
                found.update({k: n * turns for k, n in _within(called).items()})
    return found


def _operations(each: Instruction, operands: list) -> int:
    """Counts only those of products. The time of other kernels goes to memory."""
    if each.opcode == "dot":
        numbers = each.options.get("dot_dimension_numbers", {})
        summed = numbers.get("lhs_contracting_dimensions", ())
        terms = math.prod(operands[0].dims[axis] for axis in summed)
    elif each.opcode == "convolution":
        numbers, dims = each.options["convolution_dimension_numbers"], operands[1].dims
        outputs = dims[numbers.get("kernel_output_feature_dimension", 0)]
        terms = math.prod(dims) // max(1, outputs)
    else:
        return 0
    return 2 * terms * math.prod(each.array.dims)


def _nbytes(kind: Type) -> int:
    return kind.nbytes if isinstance(kind, Array) else sum(map(_nbytes, kind))
