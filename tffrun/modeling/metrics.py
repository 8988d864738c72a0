"""Metrics over all records: clients add up sums, and the driver works out the rest."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.modeling.losses import Objective
from tffrun.modeling.values import given

Sums = Mapping[str, Any]

_RANKING = ("auc", "pr_auc")
_BY_CLASS = ("precision", "recall", "f1", "balanced_accuracy")
_OF_REGRESSION = ("mae", "rmse", "r2")
_BINS, _FINE_BINS = 1 << 13, 1 << 17  # A training step must stay cheap.
_MOST_TO_RANK = 1000
MOST_TO_CONFUSE = 300


@dataclasses.dataclass(frozen=True)
class Metrics:
    """The loss, the usual score and the metrics in `asked`.

    Attributes:
        is_full: Whether the sums also serve `baseline` and a confusion matrix.
    """

    objective: Objective
    asked: Sequence[str] = ()
    is_full: bool = False

    def __post_init__(self) -> None:
        target = self.objective.target
        for name in self.asked:
            if name != "loss" and (name in _OF_REGRESSION) != (
                target.task == "regression"
            ):
                raise errors.Error(
                    f"This is {target.task}, which has no {name}. See --task."
                )
            if name == "top5" and (self.objective.is_binary or target.outputs <= 5):
                raise errors.Error("top5 needs more than five classes.")
            if name in _RANKING and target.outputs > _MOST_TO_RANK:
                raise errors.Error(f"{name} is for up to {_MOST_TO_RANK} classes.")

    @property
    def score(self) -> str:
        """The metric that goes with the loss."""
        return "accuracy" if self.objective.target.classes else "mae"

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(["loss", self.score, *self.asked]))

    @property
    def positive(self) -> int | None:
        """The place of the class that counts as a find, if there are just two."""
        target = self.objective.target
        if target.task != "classification" or target.outputs != 2:
            return None
        return target.positive

    def measure(
        self,
        y: tf.Tensor,
        output: tf.Tensor,
        penalties: Sequence[tf.Tensor],
        of_records: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, collections.OrderedDict]:
        """Returns a batch's mean loss and all its sums, from the network's output.

        `of_records` weighs each record's loss, as Keras's `sample_weight` does.
        """
        objective = self.objective
        counted = objective.counted(y, output)
        y = tf.where(counted > 0, y, tf.zeros_like(y))
        output = output if output.dtype == tf.float32 else tf.cast(output, tf.float32)
        predictions, labels = objective.predictions(output), tf.reduce_sum(counted)
        weights = counted * objective.weights(y)
        if of_records is not None:
            weights *= tf.reshape(of_records, [-1] + [1] * (y.shape.rank - 1))
        loss = tf.reduce_sum(objective.losses(y, output, predictions) * weights)
        loss /= tf.maximum(labels, 1.0)
        for penalty in penalties:
            loss += tf.reduce_sum(tf.cast(penalty, tf.float32))
        sums = collections.OrderedDict(loss=loss * labels, labels=labels)
        return loss, sums | dict(self.sums(y, predictions, counted))

    def sums(self, y: tf.Tensor, predictions: tf.Tensor, counted: tf.Tensor) -> Sums:
        """Of one batch, but for the loss. `counted` is 1 for each label that counts."""
        if not self.objective.target.classes:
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
        classes, first = self.objective.target.outputs, 0
        if self.objective.target.task == "tags":  # Each tag is two classes.
            classes, first = 2 * classes, 2 * tf.range(classes)
        if self.is_full or set(_BY_CLASS).intersection(self.asked):
            sums["by_class"] = tf.stack(
                [
                    tf.math.unsorted_segment_sum(weights, first + places, classes)
                    for weights, places in [(hits, y), (counted, guess), (counted, y)]
                ]
            )
        if (
            self.is_full
            and self.objective.target.task != "next_token"
            and classes <= MOST_TO_CONFUSE
        ):
            cells = (first + y) * classes + first + guess
            sums["confusion"] = tf.math.unsorted_segment_sum(counted, cells, classes**2)
        if "top5" in self.asked:
            own = tf.reduce_sum(predictions * tf.one_hot(y, classes), -1, keepdims=True)
            rank = tf.reduce_sum(tf.cast(predictions >= own, tf.int32), -1)
            sums["top5"] = tf.reduce_sum(counted * tf.cast(rank <= 5, tf.float32))
        if set(_RANKING).intersection(self.asked):
            sums["ranks"] = self._histogram(y, predictions, counted)
        return sums

    def report(self, sums: Sums, prefix: str) -> dict[str, float]:
        """In the label's unit, and without any metric that is undefined."""
        sums = {name: np.asarray(value, np.float64) for name, value in sums.items()}
        if not sums["labels"]:
            return {}
        with np.errstate(all="ignore"):
            of_classes = self.objective.target.classes
            values = self._scores(sums) if of_classes else self._errors(sums)
        return {
            f"{prefix}_{name}": float(values[name])
            for name in self.names
            if name == "loss" or np.isfinite(values[name])
        }

    def baseline(self, sums: Sums) -> float:
        """The score of always guessing the commonest class, or the training mean."""
        if not self.objective.target.classes:
            return float(np.sum(sums["off_mean"][0] * self._units) / sums["labels"])
        actual = np.asarray(sums["by_class"][2])
        if self.objective.target.task == "tags":
            return float(actual.reshape(-1, 2).max(1).sum() / sums["labels"])
        return float(actual.max() / sums["labels"])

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
        if self.is_full or "r2" in self.asked:
            target, scale = self.objective.target, self.objective.target.label_scale
            assert scale
            mean = scale.mean if target.label_mean is None else target.label_mean
            off = y - scale.apply(
                tf.convert_to_tensor(given(mean, tf.float64), tf.float64)
            )
            sums["off_mean"] = totals(tf.abs(off), off, tf.square(off), 1.0)
        return sums

    def _errors(self, sums: Sums) -> dict[str, Any]:
        count, units, power = sums["labels"], self._units, self.objective.unit_power
        absolute, squared = sums["errors"]
        values = {
            "mae": np.sum(absolute * units) / count,
            "rmse": np.sqrt(np.sum(squared * units**2) / count),
            "loss": sums["loss"] / count,
        }
        if power:  # What the errors leave of the loss are the regularisers' penalties.
            errors_ = (absolute, squared)[power - 1]
            penalties = (sums["loss"] - errors_.sum()) * np.mean(units**power)
            values["loss"] = (np.sum(errors_ * units**power) + penalties) / count
        if "off_mean" in sums:
            _, total, squares, terms = sums["off_mean"]
            values["r2"] = np.mean(1 - squared / (squares - total**2 / terms))
        return values

    def _histogram(
        self, y: tf.Tensor, predictions: tf.Tensor, counted: tf.Tensor
    ) -> tf.Tensor:
        """For each class, how many other labels and its own have each score."""
        target = self.objective.target
        if self.positive is not None:
            second = predictions if self.objective.is_binary else predictions[..., 1]
            positive = given(self.positive, y.dtype)
            predictions = tf.where(positive > 0, second, 1 - second)[..., None]
            own, counted = (
                tf.cast(y == positive, tf.int32)[..., None],
                counted[..., None],
            )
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
        places = tf.cast((1 + odds / (4 + tf.abs(odds))) * (bins / 2), tf.int32)
        cells = (2 * tf.range(classes) + own) * bins + places
        counts = tf.math.unsorted_segment_sum(counted, cells, classes * 2 * bins)
        return tf.reshape(counts, [classes, 2, bins])

    def _scores(self, sums: Sums) -> dict[str, Any]:
        values = {
            name: sums[key] / sums["labels"]
            for name, key in [("loss", "loss"), ("accuracy", "hits"), ("top5", "top5")]
            if key in sums
        }
        if "by_class" in sums:
            hits, guessed, actual = sums["by_class"]
            values["balanced_accuracy"] = np.mean((hits / actual)[actual > 0])
            chosen = guessed + actual > 0 if self.positive is None else self.positive
            if self.objective.target.task == "tags":
                chosen = slice(1, None, 2)
            totals = {
                "precision": guessed,
                "recall": actual,
                "f1": (guessed + actual) / 2,
            }
            for name, total in totals.items():
                values[name] = np.mean(np.nan_to_num(hits / total)[chosen])
        if "ranks" in sums:
            others, own = np.moveaxis(sums["ranks"][..., ::-1], 1, 0)
            beaten = others.sum(1, keepdims=True) - others.cumsum(1) + others / 2
            precision = np.nan_to_num(own.cumsum(1) / (own + others).cumsum(1))
            areas = {
                "auc": (own * beaten).sum(1) / (own.sum(1) * others.sum(1)),
                "pr_auc": (own * precision).sum(1) / own.sum(1),
            }
            for name, each in areas.items():
                values[name] = np.nansum(each) / np.isfinite(each).sum()
        return values
