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
CLIENTS_PER_ROUND = 10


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
    SAMPLE = 9
    GROUPS = 10

    def rng(self, seed: int, round_: int = 0) -> np.random.Generator:
        return np.random.default_rng([int(self), round_, seed])

    def seed(self, seed: int, round_: int = 0) -> int:
        return int(self.rng(seed, round_).integers(1, 2**31 - 1))


@dataclasses.dataclass(frozen=True)
class Batching:
    """How a client's records become batches."""

    size: int
    epochs: int = 1
    is_shuffled: bool = False
    is_empty: bool = False

    def pipeline(self, largest: int, seed: int | None = None) -> Pipeline:
        """For clients of at most `largest` records."""

        def batches(data: tf.data.Dataset) -> tf.data.Dataset:
            if self.is_empty:
                data = data.take(0)
            if self.is_shuffled:
                data = data.shuffle(largest, seed=seed)
            epoch = data.batch(self.size)
            return epoch.repeat(self.epochs) if self.epochs > 1 else epoch

        return batches


@dataclasses.dataclass(frozen=True)
class Cohort:
    """Those of some clients that have records.

    Attributes:
        sizes: The number of records, by id.
        datasets: In the same order: values that TFF takes as datasets.
    """

    sizes: dict[str, int]
    datasets: list[Any]


@dataclasses.dataclass(frozen=True)
class Clients:
    """Clients whose records are encoded. One thread at a time may fetch them.

    Attributes:
        ids: Sorted, if they are clients and not groups.
        sizes: The number of records by id, or None if only reading them tells.
        fetch: Takes ids, their batching and a seed. Their order follows that seed, or
            else the `tffrun.seeded` block in which they are used.
    """

    ids: Sequence[str]
    sizes: dict[str, int] | None
    fetch: Callable[[Sequence[str], Batching, int | None], Cohort]

    def for_evaluation(self, ids: Sequence[str] | None = None) -> Cohort:
        return self.fetch(self.ids if ids is None else ids, Batching(256), None)


@dataclasses.dataclass(frozen=True)
class Federation:
    """Everything that a job knows about its data.

    Attributes:
        settings: With the choices that depend on the data made.
        specs: Of a raw record.
        batch_spec: Of the datasets, once they are batched.
        held_out: The held-out records to evaluate on, in groups that need not be
            clients.
        held_out_by_client: All held-out records that belong to a client.
        folds: Over the raw "training" records that were surveyed, and the "held-out"
            ones if any.
        digests: By setting, to tell whether a resumed run has the same data.
        checks: What records that were not surveyed go through as they are read, with
            the name of their part. It is None if all were surveyed.
    """

    settings: Settings
    encoding: Encoding
    specs: dict[str, tf.TensorSpec]
    batch_spec: Any
    train: Clients
    held_out: Clients
    held_out_by_client: Clients
    folds: dict[str, Fold]
    digests: dict[str, str]
    checks: list[Callable[[str, Fold], None]] | None = None

    def cohort(self, round_: int) -> list[str]:
        ids = self.train.ids
        wanted = self.settings.clients_per_round or len(ids)
        rng = Draw.COHORT.rng(self.settings.seed, round_)
        if self.settings.dp_noise_multiplier:  # As the privacy accountant assumes.
            chosen = np.flatnonzero(rng.random(len(ids)) < wanted / len(ids))
        else:
            chosen = np.sort(rng.choice(len(ids), wanted, replace=False))
        return [ids[index] for index in chosen]

    def for_training(self, round_: int) -> Cohort:
        """That round's clients, with their records shuffled."""
        settings = self.settings
        batching = Batching(settings.batch_size, settings.epochs, is_shuffled=True)
        seed = Draw.SHUFFLE.seed(settings.seed, round_)
        cohort = self.train.fetch(self.cohort(round_), batching, seed)
        if cohort.datasets:
            return cohort
        # The round still has to add its noise.
        nothing = Batching(1, is_empty=True)
        fetched = (self.train.fetch([id_], nothing, None) for id_ in self.train.ids)
        return Cohort({}, next(each.datasets for each in fetched if each.datasets))


def sample(ids: Sequence[str], count: int | None, seed: int) -> list[str]:
    """That many clients at random, or else all. A larger sample starts the same."""
    order = Draw.SAMPLE.rng(seed).permutation(len(ids))
    return [ids[index] for index in order[: count or None]]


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
        clients=clients,
        clients_per_round=min(CLIENTS_PER_ROUND, clients),
        task=encoding.task,
        survey_clients=0,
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
