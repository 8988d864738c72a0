"""A generated program, as plain data whose `repr` can be pasted into a test."""

import dataclasses
from collections.abc import Iterator

READS = ("reduce", "read_twice", "for_loop", "iterate")
"""The kinds of step that run their own steps on each element of a dataset."""
NESTS = ("loop", "branch", "switch", "call")
"""The other kinds of step that hold steps."""


@dataclasses.dataclass(frozen=True)
class Part:
    """A pass, a step on a client's state, or a stage of a pipeline.

    Attributes:
        kind: The name of its function in `passes`, `steps` or `stages`.
        n: Chooses among its variants, and is the seed of a seeded draw.
        steps: What it runs, for a part that holds others.
        stages: The pipeline that it builds.
    """

    kind: str
    n: int = 0
    steps: tuple["Part", ...] = ()
    stages: tuple["Part", ...] = ()

    def walk(self) -> Iterator["Part"]:
        yield self
        for part in (*self.steps, *self.stages):
            yield from part.walk()

    def __repr__(self) -> str:
        held = [
            f", {name}={parts}"
            for name in ("steps", "stages")
            if (parts := getattr(self, name))
        ]
        return f"Part({self.kind!r}, {self.n}{''.join(held)})"


@dataclasses.dataclass(frozen=True)
class Program:
    """A federated computation and its cohort.

    Attributes:
        sizes: How many records each client has.
        stages: The pipeline that the driver builds on each client's records.
        passes: What the computation does with them.
    """

    sizes: tuple[int, ...]
    stages: tuple[Part, ...]
    passes: tuple[Part, ...]

    def has(self, prefix: str) -> bool:
        parts = Part("", 0, self.passes, self.stages).walk()
        return any(part.kind.startswith(prefix) for part in parts)
