"""A job's clients: their ids, sizes and encoded datasets."""

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.encoding.labels import Surveyed
from tffrun.apps.training.encoding.survey import Fold
from tffrun.apps.training.settings import Settings

Pipeline = Callable[[tf.data.Dataset], tf.data.Dataset]

EVAL_FRACTION = 0.2
CLIENTS_PER_ROUND = 10
_LARGE_BATCH = 4096


class Draw(enum.IntEnum):
    """What is drawn from --seed. Each has its own stream, so none shifts another."""

    PARTITION = 1
    HOLD_OUT = 2
    WEIGHTS = 3
    COHORT = 4
    SHUFFLE = 5
    TRAINING = 7
    EVALUATION = 8
    SAMPLE = 9
    GROUPS = 10
    TEST_OWNERS = 11
    FINE_TUNING = 12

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
    most_steps: int | None = None

    def seen(self, records: int) -> int:
        """How many records a client of that size goes through, repeats included."""
        steps = -(-records // self.size)
        epochs, rest = divmod(self.most_steps or steps * self.epochs, steps)
        return min(epochs * records + rest * self.size, records * self.epochs)

    def pipeline(
        self, largest: int, seed: Any = None, varying: Callable[[int], Any] = int
    ) -> Pipeline:
        """For clients of at most `largest` records. `varying` wraps sizes from it."""

        def batches(data: tf.data.Dataset) -> tf.data.Dataset:
            if self.is_empty:
                data = data.take(0)
            if self.is_shuffled:
                data = data.shuffle(varying(largest), seed=seed)
            # TensorFlow sets aside room for a whole batch.
            size = min(self.size, max(largest, _LARGE_BATCH))
            data = data.batch(varying(size) if self.size > _LARGE_BATCH else size)
            data = data.repeat(self.epochs) if self.epochs > 1 else data
            return data.take(self.most_steps) if self.most_steps else data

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

    def for_evaluation(
        self, ids: Sequence[str] | None = None, size: int = 256
    ) -> Cohort:
        return self.fetch(self.ids if ids is None else ids, Batching(size), None)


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
        checks: What records that were not surveyed go through as they are read, with
            the name of their part. It is None if all were surveyed.
        pooled: All training records as one client, where the driver has them.
    """

    settings: Settings
    encoding: Encoding
    specs: dict[str, tf.TensorSpec]
    batch_spec: Any
    train: Clients
    held_out: Clients
    held_out_by_client: Clients
    folds: dict[str, Fold]
    checks: list[Callable[[str, Fold], None]] | None = None
    pooled: Clients | None = None

    @property
    def batching(self) -> Batching:
        """That of training."""
        settings = self.settings
        return Batching(
            settings.batch_size, settings.epochs, True, most_steps=settings.max_steps
        )

    def cohort(self, round_: int) -> list[str]:
        ids = self.train.ids
        wanted = self.settings.clients_per_round or len(ids)
        rng = Draw.COHORT.rng(self.settings.seed, round_)
        if self.settings.dp_noise_multiplier:  # As the privacy accountant assumes.
            chosen = np.flatnonzero(rng.random(len(ids)) < wanted / len(ids))
        else:
            chosen = np.sort(rng.choice(len(ids), wanted, replace=False))
        return [ids[index] for index in chosen.tolist()]

    def for_training(self, round_: int) -> Cohort:
        """That round's clients, with their records shuffled."""
        seed = Draw.SHUFFLE.seed(self.settings.seed, round_)
        if self.pooled and self.settings.algorithm == "pooled":
            return self.pooled.fetch(self.pooled.ids, self.batching, seed)
        cohort = self.train.fetch(self.cohort(round_), self.batching, seed)
        if cohort.datasets:
            return cohort
        # The round still has to add its noise.
        nothing = dataclasses.replace(self.batching, is_empty=True)
        fetched = (self.train.fetch([id_], nothing, seed) for id_ in self.train.ids)
        return Cohort({}, next(each.datasets for each in fetched if each.datasets))


@dataclasses.dataclass(frozen=True)
class Found:
    """A job's records, dealt to clients but not yet encoded.

    Attributes:
        clients: How many there are.
        digests: By setting, to tell whether a resumed run has the same data. It takes
            the encoding that was just fitted.
        federate: Takes the last settings, and the encoding to train with.
    """

    settings: Settings
    surveyed: Surveyed
    clients: int
    digests: Callable[[Encoding], dict[str, str]]
    federate: Callable[[Settings, Encoding], Federation]


def folds(surveyed: Surveyed) -> dict[str, Fold]:
    parts = {"training": surveyed.train, "held-out": surveyed.held_out}
    return {part: fold for part, fold in parts.items() if fold}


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
    if not settings.label_columns:
        settings = dataclasses.replace(settings, label_column=encoding.target.label)
    most = clients if settings.algorithm == "local" else CLIENTS_PER_ROUND
    return settings.filled(
        clients=clients,
        clients_per_round=min(most, clients),
        task=encoding.target.task,
        survey_clients=0,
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
