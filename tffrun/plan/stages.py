"""A client's graph, cut at its loops over datasets.

What lies between the cuts is pure: a variable's value goes in as an argument and comes
out as a result. Values have names, which hold within one script.
"""

import dataclasses
import enum

from tffrun.plan.blob import Blob

Names = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """Calls a closed graph once. `obstacle` says why that must be on TensorFlow."""

    graph: Blob
    inputs: Names
    outputs: Names
    obstacle: str = ""


class Reading(enum.Enum):
    """How a loop reads. It decides which seeded shuffles start over."""

    ONLY = enum.auto()  # Nothing else touches the dataset, which is an argument.
    REDUCE = enum.auto()
    ITERATOR = enum.auto()


@dataclasses.dataclass(frozen=True)
class Component:
    """One tensor of a dataset's elements. `shape` has None for what is not known."""

    position: int
    shape: tuple[int | None, ...] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Takes a step for each element of a dataset.

    Attributes:
        step: Takes the state, the `components` and what is `fixed`. Gives the state.
        dtypes: Of all the tensors of an element, as TensorFlow numbers them.
        components: Those that the step reads.
        outputs: The state after the last step.
    """

    step: Blob
    dataset: str
    reading: Reading
    dtypes: tuple[int, ...]
    components: tuple[Component, ...]
    state: Names
    fixed: Names
    outputs: Names


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat:
    """A loop around loops over datasets, such as one over epochs.

    Both scripts take the state and then what is `fixed`. The body gives the state.
    """

    test: "Script"
    body: "Script"
    state: Names
    fixed: Names
    outputs: Names


Stage = Call | Loop | Repeat


@dataclasses.dataclass(frozen=True, eq=False)
class Script:
    parameters: Names
    stages: tuple[Stage, ...]
    results: Names

    def loops(self) -> list[Loop]:
        found = []
        for stage in self.stages:
            if isinstance(stage, Loop):
                found.append(stage)
            elif isinstance(stage, Repeat):
                found += stage.test.loops() + stage.body.loops()
        return found
