"""The four workloads, and their clients' data. It needs only NumPy, as do the peers."""

import dataclasses

import numpy as np

LEARNING_RATE = 0.05


@dataclasses.dataclass(frozen=True)
class Examples:
    """28 by 28 grey images as bytes, and their classes. Leading axes match."""

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | slice) -> "Examples":
        return Examples(self.images[index], self.labels[index])

    def for_training(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns pixels from 0 to 1, and labels."""
        return self.images.astype(np.float32) / 255, self.labels.astype(np.int64)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A round of FedAvg: one epoch of SGD on each of `clients` equal clients."""

    name: str
    clients: int
    examples_per_client: int
    batch_size: int

    def population(self, examples: Examples) -> Examples:
        """Cuts `examples` into as many clients as they fill, along a new first axis."""
        shape = (len(examples) // self.examples_per_client, self.examples_per_client)
        used = examples[: shape[0] * shape[1]]
        return Examples(used.images.reshape(*shape, 28, 28), used.labels.reshape(shape))

    def cohort(self, examples: Examples) -> Examples:
        """Returns the clients that train when every round has the same ones."""
        return self.population(examples)[: self.clients]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("logreg", clients=200, examples_per_client=20, batch_size=10),
        Workload("2nn", clients=10, examples_per_client=600, batch_size=10),
        Workload("cnn", clients=10, examples_per_client=600, batch_size=20),
        Workload("lstm", clients=10, examples_per_client=200, batch_size=20),
    )
}
