"""Metrics over all records: clients add up sums, and the driver works out the rest."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.modeling.compiled import OwnMetrics
from tffrun.modeling.losses import Objective
from tffrun.modeling.scores import OWN, SQUASH, Scores, Sums
from tffrun.modeling.values import given

_RANKING = ("auc", "pr_auc")
_BY_CLASS = ("precision", "recall", "f1", "balanced_accuracy")
_OF_REGRESSION = ("mae", "rmse", "r2")
_BINS, _FINE_BINS = 1 << 13, 1 << 17  # A training step must stay cheap.
_MOST_TO_RANK = 1000
_MOST_TO_CONFUSE = 300


@dataclasses.dataclass(frozen=True)
class Metrics:
    """The loss, the usual score and the metrics in `asked`.

    Attributes:
        is_full: Whether the sums also serve `baseline` and a confusion matrix.
        own: The model's own. They take the place of any of ours with the same name.
        is_censored: Whether a site may round its counts, and group its scores.
    """

    objective: Objective
    asked: Sequence[str] = ()
    is_full: bool = False
    own: OwnMetrics = dataclasses.field(default_factory=OwnMetrics)
    is_censored: bool = False

    def check(self) -> None:
        """Raises if a metric was asked for that does not suit the task."""
        for name in self.asked:
            if name not in self.names:
                raise errors.Error(self._objection(name))

    @property
    def score(self) -> str:
        """The metric that goes with the loss."""
        if self.objective.target.heads:
            return "loss"
        return "accuracy" if self.objective.target.classes else "mae"

    @functools.cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(["loss", self.score, *self._suited, *self.own.names]))

    @property
    def positive(self) -> int | None:
        """The place of the class that counts as a find, if there are just two."""
        target = self.objective.target
        if target.task != "classification" or target.outputs != 2 or target.heads:
            return None
        return target.positive

    def measure(
        self, y: tf.Tensor, output: tf.Tensor, loss: tf.Tensor
    ) -> collections.OrderedDict:
        """Returns all sums of a batch, from the network's output and the mean loss."""
        objective = self.objective
        if objective.target.heads:
            records = tf.cast(tf.shape(y)[0], tf.float32)
            return collections.OrderedDict(loss=loss * records, labels=records)
        counted = objective.counted(y, output)
        y, labels = tf.where(counted > 0, y, tf.zeros_like(y)), tf.reduce_sum(counted)
        sums = collections.OrderedDict(loss=loss * labels, labels=labels)
        return sums | dict(self.sums(y, objective.predictions(output), counted))

    def sums(self, y: tf.Tensor, predictions: tf.Tensor, counted: tf.Tensor) -> Sums:
        """Of one batch, but for the loss. `counted` is 1 for each label that counts."""
        target = self.objective.target
        if not target.classes:
            return self._of_numbers(y, predictions, counted)
        if self.objective.is_binary:
            predictions = tf.reshape(predictions, [-1, *y.shape[1:]])
            guess = tf.cast(predictions > 0.5, tf.int32)
        else:
            # A NaN must come out as a NaN loss, and not as an index out of range.
            predictions = tf.where(tf.math.is_nan(predictions), 0.0, predictions)
            guess = tf.argmax(predictions, -1, tf.int32)
        hits = counted * tf.cast(guess == y, tf.float32)
        sums = collections.OrderedDict(hits=tf.reduce_sum(hits))
        classes, first = target.outputs, 0
        if target.task == "tags":  # Each tag is two classes.
            classes, first = 2 * classes, 2 * tf.range(classes)
        if self.is_full or set(_BY_CLASS).intersection(self._suited):
            sums["by_class"] = tf.stack(
                [
                    tf.math.unsorted_segment_sum(weights, first + places, classes)
                    for weights, places in [(hits, y), (counted, guess), (counted, y)]
                ]
            )
        if self.is_full and target.task != "next_token" and classes <= _MOST_TO_CONFUSE:
            cells = (first + y) * classes + first + guess
            sums["confusion"] = tf.math.unsorted_segment_sum(counted, cells, classes**2)
        if "top5" in self._suited:
            own = tf.reduce_sum(predictions * tf.one_hot(y, classes), -1, keepdims=True)
            rank = tf.reduce_sum(tf.cast(predictions >= own, tf.int32), -1)
            sums["top5"] = tf.reduce_sum(counted * tf.cast(rank <= 5, tf.float32))
        if set(_RANKING).intersection(self._suited):
            sums["ranks"] = self._histogram(y, predictions, counted)
        if "by_class" in sums and self.is_censored:  # Room for a site to fill in.
            sums["rounding"] = tf.zeros([])
        if "ranks" in sums and self.is_censored:
            sums["rank_variances"] = tf.zeros(sums["ranks"].shape)
            sums["pairs_lost"] = tf.zeros(sums["ranks"].shape[:1])
        return sums

    @property
    def scores(self) -> Scores:
        target, units = self.objective.target, self._units.tolist()
        if target.heads:
            return Scores(self.names, "")
        power = 0 if target.classes else self.objective.unit_power
        return Scores(self.names, target.task, self.positive, units, power)

    def report(self, sums: Sums, prefix: str) -> dict[str, float]:
        """In the label's unit, and without any metric that is undefined."""
        scores = self.scores
        if not (values := scores.of(sums)):
            return {}
        values = scores.defined(values | self.own.results(sums.get(OWN, ())))
        return {f"{prefix}_{name}": value for name, value in values.items()}

    def without_counts(self) -> "Metrics":
        """Leaves out those that count records by class or by score."""
        asked = [name for name in self.asked if name not in (*_RANKING, *_BY_CLASS)]
        has_counts = any(variable.shape.rank for variable in self.own.variables)
        own = OwnMetrics() if has_counts else self.own
        return dataclasses.replace(self, asked=asked, own=own)

    def baseline(self, sums: Sums) -> float | None:
        """The score of always guessing the commonest class, or the training mean."""
        target = self.objective.target
        if target.heads or target.task == "reconstruction":
            return None
        if not target.classes:
            return float(np.sum(sums["off_mean"][0] * self._units) / sums["labels"])
        actual = np.asarray(sums["by_class"][2])
        if target.task == "tags":
            return float(actual.reshape(-1, 2).max(1).sum() / sums["labels"])
        return float(actual.max() / sums["labels"])

    @property
    def _suited(self) -> list[str]:
        return [name for name in self.asked if not self._objection(name)]

    def _objection(self, name: str) -> str:
        target = self.objective.target
        if name == "loss":
            return ""
        if target.heads:
            return (
                f"The model's outputs are not predictions of the label, so it has no "
                f"{name}. Compile it with the metrics that you need."
            )
        if (name in _OF_REGRESSION) == bool(target.classes):
            return f"This is {target.task}, which has no {name}. See --task."
        if name == "top5" and (self.objective.is_binary or target.outputs <= 5):
            return "top5 needs more than five classes."
        if name in _RANKING and target.outputs > _MOST_TO_RANK:
            return f"{name} is for up to {_MOST_TO_RANK} classes."
        return ""

    @property
    def _units(self) -> np.ndarray:
        scale = self.objective.target.label_scale
        return np.asarray(scale.deviation if scale else 1.0)

    def _of_numbers(
        self, y: tf.Tensor, predictions: tf.Tensor, counted: tf.Tensor
    ) -> Sums:
        def totals(*terms: Any) -> tf.Tensor:
            return tf.stack([tf.reduce_sum(counted * term, 0) for term in terms])

        error = predictions - y
        sums = collections.OrderedDict(errors=totals(tf.abs(error), tf.square(error)))
        if self.is_full or "r2" in self._suited:
            target, scale = self.objective.target, self.objective.target.label_scale
            assert scale
            mean = scale.mean if target.label_mean is None else target.label_mean
            mean = tf.convert_to_tensor(given(mean, tf.float64), tf.float64)
            off = y - scale.apply(mean)
            sums["off_mean"] = totals(tf.abs(off), off, tf.square(off), 1.0)
        return sums

    def _histogram(
        self, y: tf.Tensor, predictions: tf.Tensor, counted: tf.Tensor
    ) -> tf.Tensor:
        """For each class, how many other labels and its own have each score."""
        target = self.objective.target
        if self.positive is not None:
            second = predictions if self.objective.is_binary else predictions[..., 1]
            positive = given(self.positive, y.dtype)
            predictions = tf.where(positive > 0, second, 1 - second)[..., None]
            own = tf.cast(y == positive, tf.int32)[..., None]
            counted = counted[..., None]
        elif target.task == "tags":
            own = y
        else:
            own = tf.one_hot(y, target.outputs, dtype=tf.int32)
            counted = counted[..., None] * tf.ones_like(predictions)
        classes = predictions.shape[-1]
        bins = max((_FINE_BINS if self.is_full else _BINS) // classes, 256)
        # Bins of log-odds tell apart the small probabilities that a rare class gets.
        predictions = tf.where(predictions > 1e-12, predictions, 1e-12)
        odds = tf.math.log(predictions) - tf.math.log(tf.maximum(1 - predictions, 1e-8))
        places = tf.cast((1 + odds / (SQUASH + tf.abs(odds))) * (bins / 2), tf.int32)
        cells = (2 * tf.range(classes) + own) * bins + places
        counts = tf.math.unsorted_segment_sum(counted, cells, classes * 2 * bins)
        return tf.reshape(counts, [classes, 2, bins])
