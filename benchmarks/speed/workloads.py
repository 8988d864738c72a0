"""The workloads, and their clients' data. It needs only NumPy, as do the peers."""

import dataclasses
import itertools

import numpy as np

_MADE_UP_CLIENTS = 1000


@dataclasses.dataclass(frozen=True)
class Examples:
    """Images as bytes, and their classes. Leading axes match."""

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
    """A round of FedAvg: one epoch of SGD on each of `clients`.

    A client has from a half to one and a half times `examples_per_client`, so nearly
    all end with a short batch.
    """

    name: str
    clients: int
    examples_per_client: int
    batch_size: int
    learning_rate: float = 0.05
    image_shape: tuple[int, ...] = (28, 28)

    def population(self, examples: Examples) -> list[Examples]:
        """Cuts `examples` into clients. It makes up images of any other shape."""
        random, mean = np.random.default_rng(0), self.examples_per_client
        if examples.images.shape[1:] != self.image_shape:
            count = _MADE_UP_CLIENTS * mean
            images = random.integers(0, 256, (count, *self.image_shape), np.uint8)
            examples = Examples(images, random.integers(0, 10, count, np.uint8))
        sizes = random.integers(mean - mean // 2, mean + mean // 2 + 1, len(examples))
        ends = np.cumsum(sizes)
        bounds = itertools.pairwise([0, *ends[ends <= len(examples)]])
        return [examples[start:end] for start, end in bounds]

    def cohort(self, examples: Examples) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the pixels and labels of the clients that train in every round."""
        return [c.for_training() for c in self.population(examples)[: self.clients]]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("logreg", clients=200, examples_per_client=20, batch_size=10),
        Workload("2nn", clients=10, examples_per_client=600, batch_size=10),
        Workload("cnn", clients=10, examples_per_client=600, batch_size=20),
        Workload("lstm", clients=10, examples_per_client=200, batch_size=20),
        # The CIFAR-10 recipe of pfl's paper, arXiv 2404.06430.
        Workload("cifar", 50, 50, 10, learning_rate=0.1, image_shape=(32, 32, 3)),
        Workload("resnet20", 10, 50, 16, image_shape=(32, 32, 3)),
        Workload("transformer", clients=10, examples_per_client=100, batch_size=16),
        Workload("tabular", 50, 200, 32, image_shape=(30,)),
        Workload("gru", 40, 40, 8, image_shape=(12, 6)),
    )
}
ON_A_GPU = ("logreg", "2nn", "cnn", "lstm", "cifar", "resnet20", "transformer")
