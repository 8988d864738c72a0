"""A job's clients: their ids, sizes and encoded datasets."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tffrun.apps.training.settings import Settings
from tffrun.modeling import poisson
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.scores import Scores
from tffrun.privacy import randomness
from tffrun.privacy.releases import DpSgd
from tffrun.runs.checkpoints import Row
from tffrun.runs.run_folder import RunFolder
from tffrun.runs.seeds import Draw

T = TypeVar("T")
Pipeline = Callable[[tf.data.Dataset], tf.data.Dataset]

CLIENTS_PER_ROUND = 10
_LARGE_BATCH = 4096


@dataclasses.dataclass(frozen=True)
class Batching:
    """How a client's records become batches. With `dp_sgd`, they are drawn."""

    size: int
    epochs: int = 1
    is_shuffled: bool = False
    is_empty: bool = False
    most_steps: int | None = None
    dp_sgd: DpSgd | None = None

    def seen(self, records: int) -> int:
        """How many records a client of that size goes through, repeats included."""
        if self.dp_sgd:
            return self.dp_sgd.release(records).steps * min(self.size, records)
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
            if plan := self.dp_sgd:
                whole = data.batch(largest)
                return whole.flat_map(
                    lambda all_: poisson.batches(all_, plan, plan.noise)
                )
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
        sizes: The number of records by id, which may be 0, or None if only reading
            them tells.
        fetch: Takes ids, their batching and a seed. Their order follows that seed, or
            else the `tffrun.seeded` block in which they are used.
    """

    ids: Sequence[str]
    sizes: dict[str, int] | None
    fetch: Callable[[Sequence[str], Batching, int | None], Cohort]

    @classmethod
    def none(cls) -> "Clients":
        return cls([], {}, lambda *_: Cohort({}, []))

    def for_evaluation(
        self, ids: Sequence[str] | None = None, size: int = 256
    ) -> Cohort:
        return self.fetch(self.ids if ids is None else ids, Batching(size), None)


@dataclasses.dataclass(frozen=True)
class Federation:
    """Everything that a job knows about its data.

    Attributes:
        settings: With the choices that depend on the data made.
        held_out: The held-out records to evaluate on, in groups that need not be
            clients.
        held_out_by_client: All held-out records that belong to a client.
        pooled: All training records as one client, for --algorithm=pooled.
        most_clients: In a round, if that is not --clients_per_round.
        is_censored: Whether any records are at a site that censors small counts.
    """

    settings: Settings
    encoding: Encoding
    train: Clients
    held_out: Clients
    held_out_by_client: Clients
    pooled: Clients | None = None
    most_clients: int | None = None
    is_censored: bool = False

    @property
    def batching(self) -> Batching:
        """That of training."""
        settings = self.settings
        return Batching(
            settings.batch_size,
            settings.epochs,
            True,
            most_steps=settings.max_steps,
            dp_sgd=settings.dp_sgd,
        )

    @property
    def columns(self) -> Sequence[str]:
        """Those of metrics.csv that say who took part."""
        return ()

    @property
    def may_score_again(self) -> bool:
        """Whether weights that have been evaluated may be so a second time."""
        return True

    def check_affords(self, rounds: range) -> None:
        """Raises if a site's privacy budget would run out within these rounds."""

    def cohort(self, round_: int) -> list[str]:
        ids, settings = self.train.ids, self.settings
        wanted = settings.clients_per_round or len(ids)
        if settings.samples_in_secret:
            rate = wanted / (settings.clients or len(ids))
            chosen = randomness.poisson_sample(len(ids), rate)
        else:
            wanted = min(self.most_clients or wanted, len(ids))
            chosen = drawn(len(ids), wanted, settings.seed, round_)
        return [ids[index] for index in chosen.tolist()]

    def for_training(self, round_: int, ids: Sequence[str] | None = None) -> Cohort:
        """That round's clients, or those in `ids`, with their records shuffled."""
        seed = Draw.SHUFFLE.seed(self.settings.seed, round_)
        if self.pooled:
            return self.pooled.fetch(self.pooled.ids, self.batching, seed)
        cohort = self.train.fetch(
            self.cohort(round_) if ids is None else ids, self.batching, seed
        )
        if cohort.datasets:
            return cohort
        # The round still has to add its noise.
        nothing = dataclasses.replace(self.batching, is_empty=True)
        fetched = (self.train.fetch([id_], nothing, seed) for id_ in self.train.ids)
        return Cohort(
            {}, next((each.datasets for each in fetched if each.datasets), [])
        )

    def train_round(
        self, round_: int, planned: Cohort, train: Callable[[Cohort], T]
    ) -> tuple[T, Row]:
        """Returns what `train` does, and any columns that say who took part.

        `planned` is from `for_training`. With sites, others may have to stand in.
        """
        return train(planned), {}

    def evaluate_round(
        self, round_: int, evaluate: Callable[["Federation"], T]
    ) -> tuple[T, Row]:
        """Likewise. `evaluate` gets the clients that are there."""
        return evaluate(self), {}

    def to_score(self, sums: Sequence[str]) -> Clients:
        """Returns `held_out`, for a pass that returns totals with these names."""
        return self.held_out

    def deliver(self, folder: RunFolder, scores: Scores, round_: int) -> list[str]:
        """Sends a finished run to any sites. Returns lines for the summary."""
        return []


def drawn(clients: int, wanted: int, seed: int, round_: int) -> np.ndarray:
    """Returns the places of a round's clients."""
    return np.sort(Draw.COHORT.rng(seed, round_).choice(clients, wanted, replace=False))


def sample(ids: Sequence[str], count: int | None, seed: int) -> list[str]:
    """That many clients at random, or else all. A larger sample starts the same."""
    order = Draw.SAMPLE.rng(seed).permutation(len(ids))
    return [ids[index] for index in order[: count or None]]
