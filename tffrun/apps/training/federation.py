"""A job's clients: their ids, sizes and encoded datasets."""

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.apps.training.encoding import Encoding
from tffrun.apps.training.settings import Settings
from tffrun.apps.training.survey import Fold

Pipeline = Callable[[tf.data.Dataset], tf.data.Dataset]

EVAL_FRACTION = 0.2
_EVAL_BATCH = 256


class Draw(enum.IntEnum):
    """What is drawn from --seed. Each has its own stream, so none shifts another."""

    PARTITION = 1
    HOLD_OUT = 2
    WEIGHTS = 3
    COHORT = 4
    SHUFFLE = 5
    LAYERS = 6
    TRAINING = 7
    EVALUATION = 8

    def rng(self, seed: int, round_: int = 0) -> np.random.Generator:
        return np.random.default_rng([int(self), round_, seed])

    def seed(self, seed: int, round_: int = 0) -> int:
        return int(self.rng(seed, round_).integers(1, 2**31 - 1))


@dataclasses.dataclass(frozen=True)
class Clients:
    """Clients whose records are encoded.

    Attributes:
        sizes: The number of records, never 0, by id.
        datasets: Takes ids and a pipeline to put each client's records through.
            Returns values that TFF takes as datasets.
    """

    sizes: dict[str, int]
    datasets: Callable[[Sequence[str], Pipeline], list[Any]]

    def for_evaluation(self) -> list[Any]:
        return self.datasets(list(self.sizes), lambda data: data.batch(_EVAL_BATCH))


@dataclasses.dataclass(frozen=True)
class Federation:
    """Everything that a job knows about its data.

    Attributes:
        settings: With the choices that depend on the data made.
        batch_spec: Of the datasets, once they are batched.
        held_out: All held-out records, in groups that need not be clients.
        held_out_by_client: Those that belong to a client.
        folds: Over the raw "training" records, and the "held-out" ones if any.
        digests: By setting, to tell whether a resumed run has the same data.
    """

    settings: Settings
    encoding: Encoding
    batch_spec: Any
    train: Clients
    held_out: Clients
    held_out_by_client: Clients
    folds: dict[str, Fold]
    digests: dict[str, str]

    def cohort(self, round_: int) -> list[str]:
        ids = list(self.train.sizes)
        wanted = self.settings.clients_per_round or len(ids)
        rng = Draw.COHORT.rng(self.settings.seed, round_)
        if self.settings.dp_noise_multiplier:  # As the privacy accountant assumes.
            chosen = np.flatnonzero(rng.random(len(ids)) < wanted / len(ids))
        else:
            chosen = np.sort(rng.choice(len(ids), wanted, replace=False))
        return [ids[index] for index in chosen]

    def datasets(self, cohort: list[str], round_: int) -> list[Any]:
        """The cohort's batches, in an order that depends on the seed and round."""
        settings = self.settings
        if not cohort:  # The round still has to add its noise.
            anyone = list(self.train.sizes)[:1]
            return self.train.datasets(anyone, lambda data: data.take(0).batch(1))
        seed = Draw.SHUFFLE.seed(settings.seed, round_)
        largest = max(self.train.sizes[client] for client in cohort)

        def batches(data: tf.data.Dataset) -> tf.data.Dataset:
            epoch = data.shuffle(largest, seed=seed).batch(settings.batch_size)
            return epoch.repeat(settings.epochs) if settings.epochs > 1 else epoch

        return self.train.datasets(cohort, batches)


def settle(settings: Settings, encoding: Encoding, clients: int) -> Settings:
    """Makes the last choices, and checks the settings against the clients."""
    if settings.clients not in (None, clients):
        raise errors.Error(
            f"--clients={settings.clients}, but the data has {clients} of its own. "
            "Leave the flag out, or deal the records anew with --partition."
        )
    if (settings.clients_per_round or 0) > clients:
        raise errors.Error(
            f"--clients_per_round={settings.clients_per_round}, but there are only "
            f"{clients} clients."
        )
    return dataclasses.replace(settings, label_column=encoding.label).filled(
        clients=clients, clients_per_round=min(10, clients), task=encoding.task
    )


def batch_spec(encoding: Encoding, specs: dict[str, tf.TensorSpec]) -> Any:
    one = {name: tf.zeros([1, *s.shape], s.dtype) for name, s in specs.items()}
    return tf.nest.map_structure(
        lambda tensor: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype),
        encoding.encode(one),
    )


def digest(parts: Iterable[Any]) -> str:
    """Of numeric arrays, and of other values by their `repr`."""
    sha = hashlib.sha256()
    for part in parts:
        if not isinstance(part, np.ndarray):
            with np.printoptions(legacy="1.21"):  # NumPy 2 writes scalars otherwise.
                sha.update(repr(part).encode())
        elif part.dtype == object:
            sha.update(repr(part.tolist()).encode())
        else:
            sha.update(np.ascontiguousarray(part).data)
    return sha.hexdigest()
