"""Finds a small program that fails as a large one does."""

import dataclasses
from collections.abc import Callable, Iterator

from tests.generated.programs import NESTS, READS, Part, Program


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    """Returns a program that `fails`, and from which no one thing can be taken."""
    while smaller := next(filter(fails, _smaller(program)), None):
        program = smaller
    return program


def _smaller(program: Program) -> Iterator[Program]:
    half = len(program.sizes) // 2
    for sizes in (program.sizes[:half], program.sizes[half:]) if half else ():
        yield dataclasses.replace(program, sizes=sizes)
    for passes in _fewer(program.passes):
        yield dataclasses.replace(program, passes=passes)
    for stages in _fewer(program.stages):
        yield dataclasses.replace(program, stages=stages)


def _fewer(parts: tuple[Part, ...]) -> Iterator[tuple[Part, ...]]:
    for at in range(len(parts)):
        yield *parts[:at], *parts[at + 1 :]
    for at, part in enumerate(parts):
        for others in _in_place_of(part):
            yield *parts[:at], *others, *parts[at + 1 :]


def _in_place_of(part: Part) -> Iterator[tuple[Part, ...]]:
    if part.kind in READS + NESTS and part.steps:
        yield part.steps
    for steps in _fewer(part.steps):
        yield (dataclasses.replace(part, steps=steps),)
    for stages in _fewer(part.stages):
        yield (dataclasses.replace(part, stages=stages),)
