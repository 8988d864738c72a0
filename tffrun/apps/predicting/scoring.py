"""Runs the model on records, and adds up the trainer's metrics for any labels."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.modeling.metrics import Metrics
from tffrun.modeling.predictor import Predictor
from tffrun.modeling.scores import OWN
from tffrun.modeling.values import Batch, is_filled
from tffrun.records import tokens
from tffrun.records.records import Columns

_VALUES_A_BATCH = 1 << 22


class Scorer:
    """Takes raw columns in pieces of any size.

    Attributes:
        sums: Of `metrics`, over the labels so far.
    """

    def __init__(self, predictor: Predictor, asked: Sequence[str]) -> None:
        self.metrics = Metrics(predictor.objective(), asked, is_full=True)
        if not predictor.encoding.target.dtype:  # Or it may have them of its own.
            self.metrics.check()
        self.sums: dict[str, Any] = {}
        self._predictor, self._encoding = predictor, predictor.encoding
        self._steps: dict[str, Any] = {}
        shapes = [self.metrics.objective.shape]
        shapes += [feed.shape for feed in self._encoding.feeds]
        most = 256 if self._encoding.arrays or self._encoding.texts else 8192
        fitting = _VALUES_A_BATCH // max(map(math.prod, shapes))
        self._batch_size = min(max(fitting, 1), most)

    def labels(self, columns: Columns) -> tuple[Columns, np.ndarray]:
        """Encodes the label's columns, and marks labels that the model has not."""
        target = self._encoding.target
        batch = {name: tf.constant(values) for name, values in columns.items()}
        labels = {n: each.numpy() for n, each in self._encoding.labels(batch).items()}
        if not target.classes:
            return labels, np.zeros(columns[target.label].shape, bool)
        if target.one_hot:
            rows = columns[target.label]
            is_one = (rows.max(-1) == 1) & ((rows != 0).sum(-1) == 1)
            labels["y"] = np.where(is_one, labels["y"], -1)
        return labels, (labels["y"] < 0) & target.is_labelled(batch).numpy()

    def predict(self, columns: Columns, labels: Columns | None) -> Iterator[np.ndarray]:
        """A batch at a time: probabilities, or numbers in the label's unit.

        A step that is padding has NaN.
        """
        target = self._encoding.target
        if target.task == "next_token":
            yield from self._next_tokens(columns[target.label])
            return
        count = len(next(iter(columns.values())))
        if target.task == "reconstruction":
            labels = {"y": np.zeros(count, np.float32)}
        for rows in self._batches(count):
            batch, own = _taken(columns, rows), labels and _taken(labels, rows)
            if own and target.dtype:  # The model's own loss knows of no gaps.
                is_there = own["y"] >= 0 if target.classes else ~np.isnan(own["y"])
                if not (counts := is_there.reshape(len(is_there), -1).any(1)).all():
                    if counts.any():
                        self._run(_taken(batch, counts), _taken(own, counts))
                    own = None
            values = self._run(batch, own)
            if (scale := target.label_scale) and not target.heads:
                values = values.astype(float) * scale.deviation + scale.mean
            yield values

    def _next_tokens(self, texts: np.ndarray) -> Iterator[np.ndarray]:
        """Scores all of each text, as training does, and predicts what follows it."""
        name = self._encoding.target.label
        text = self._encoding.texts[name]
        for rows in self._batches(len(texts)):
            pieces, _ = tokens.pieces(texts[rows], text.tokens, text.length)
            for some in self._batches(len(pieces)):
                cut = {name: tf.constant(pieces[some], tf.string)}
                self._run(cut, self._encoding.labels(cut))
            ends, sizes = tokens.endings(texts[rows], text.tokens, text.length)
            last = sizes - 1
            following = self._run({name: ends}, None)[np.arange(len(last)), last]
            yield np.where(last[:, None] < 0, np.float32("nan"), following)

    def _batches(self, count: int) -> list[slice]:
        size = self._batch_size
        return [slice(start, start + size) for start in range(0, count, size)]

    def _run(self, batch: dict[str, Any], labels: Any) -> np.ndarray:
        given = [batch] if labels is None else [batch, labels]
        tensors = tf.nest.map_structure(tf.convert_to_tensor, given)
        specs = tf.nest.map_structure(
            lambda each: tf.TensorSpec([None, *each.shape[1:]], each.dtype), tensors
        )
        if (key := repr(specs)) not in self._steps:
            forward = tf.function(lambda *args: self._forward(*args), autograph=False)
            self._steps[key] = forward.get_concrete_function(*specs)
            if labels is not None:
                own = self._predictor.own.metrics_in(self._steps[key])
                self.metrics = dataclasses.replace(self.metrics, own=own)
        try:
            values, sums = self._steps[key](*tensors)
        except tf.errors.InvalidArgumentError as error:
            cause = error.message.partition("[[{{")[0].strip().splitlines()[-1]
            raise errors.Error(
                f"The model cannot take a record, perhaps for an id that it has no row "
                f"for. TensorFlow says: {cause}"
            ) from None
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0) + np.asarray(value, np.float64)
        self.sums[OWN] = [each.numpy() for each in self.metrics.own.variables]
        return values.numpy()

    def _forward(self, batch: Batch, labels: Any = None) -> Any:
        predictor, objective = self._predictor, self.metrics.objective
        target, wired = objective.target, predictor.wired
        sums: Any = {}
        if labels is None or (target.heads and not predictor.own.loss_owner):
            inputs = wired.inputs_for(self._encoding, batch)
            output = wired.joined(wired.outputs(inputs, False))
        else:
            x = tuple(feed.encode(batch) for feed in self._encoding.feeds)
            _, sums, output = predictor.measure(
                self.metrics, {"x": x, **labels}, training=False
            )
        if target.heads:
            return tf.cast(output, tf.float32), sums
        values = objective.predictions(output)
        if objective.is_binary:
            values = tf.reshape(values, [-1, *target.label_shape])
            if target.task != "tags":
                values = tf.stack([1 - values, values], -1)
        if target.label_shape and target.task in ("classification", "regression"):
            shape = tf.shape(values)[: 1 + len(target.label_shape)]
            is_real = objective.counted(tf.zeros(shape), output) > 0
            if target.padded_by in batch:
                is_real &= is_filled(batch[str(target.padded_by)])
            is_real = is_real[..., None] if target.classes else is_real
            values = tf.where(is_real, values, math.nan)
        return values, sums


def _taken(columns: Columns, rows: Any) -> dict[str, np.ndarray]:
    return {name: values[rows] for name, values in columns.items()}
