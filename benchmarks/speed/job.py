"""What the benchmark asks of an entry's process, and what it gets back."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.speed.workloads import WORKLOADS, Examples, Workload

WAYS = ("same", "fresh", "handles", "ids")


@dataclasses.dataclass(frozen=True)
class Job:
    """One entry's turn. `inputs` is the path of a file from `save_inputs`."""

    entry: str
    inputs: str
    workload_names: Sequence[str]
    ways: Sequence[str]
    rounds: int
    device: str

    @property
    def workloads(self) -> list[Workload]:
        return [WORKLOADS[name] for name in self.workload_names]

    def examples(self) -> Examples:
        with np.load(self.inputs) as arrays:
            return Examples(arrays["images"], arrays["labels"])

    def initial_weights(self, workload: Workload) -> list[np.ndarray]:
        """Returns the weights that every entry starts from, as Keras lays them out."""
        with np.load(self.inputs) as arrays:
            return [arrays[k] for k in arrays if k.startswith(f"{workload.name}/")]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        return cls(**json.loads(text))


@dataclasses.dataclass(frozen=True)
class Round:
    """`loss` is the mean over all the round's examples.

    `making_seconds` went on making the cohort's datasets, and is not in `seconds`.
    """

    seconds: float
    loss: float
    making_seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One training run, from the initial weights."""

    entry: str
    workload: str
    way: str
    rounds: Sequence[Round]


def save_inputs(
    path: Path, examples: Examples, weights: Mapping[str, Sequence[np.ndarray]]
) -> None:
    """Writes the examples, and each workload's initial weights, to an .npz file."""
    named = {
        f"{workload}/{number}": array
        for workload, arrays in weights.items()
        for number, array in enumerate(arrays)
    }
    np.savez(path, images=examples.images, labels=examples.labels, **named)


def save_measurements(path: Path, measurements: Iterable[Measurement]) -> None:
    """Adds to `path`, a line each, so that several processes can share it."""
    for measurement in measurements:
        with path.open("a") as file:
            print(json.dumps(dataclasses.asdict(measurement)), file=file)


def load_measurements(path: Path) -> list[Measurement]:
    return [
        Measurement(**fields | {"rounds": [Round(**r) for r in fields["rounds"]]})
        for fields in map(json.loads, path.read_text().splitlines())
    ]
