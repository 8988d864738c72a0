"""What a network's output means, and the loss that training lowers."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from tffrun import errors
from tffrun.modeling import networks, ops
from tffrun.modeling.encoding import Target
from tffrun.modeling.options import COMPILED, DEFAULT
from tffrun.modeling.outputs import Range
from tffrun.modeling.values import given
from tffrun.records.records import listing

_OF_WHOLE_VECTORS = ("cosine_similarity", "kl_divergence")

# These lead to the same predictions on a standardised label. Each has the power of the
# label's unit in which it is reported.
_SCALE_FREE = {
    "mean_squared_error": 2,
    "mean_absolute_error": 1,
    "huber": 0,
    "log_cosh": 0,
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """A loss of Keras's.

    Attributes:
        name: In snake case, which tells how it takes its labels and its predictions.
        function: Gives a value for each record or step.
        is_the_models: Whether it takes the network's output as that is. Only a run that
            is not `as_in_fit` has such a choice, and gives it encoded labels.
    """

    name: str
    function: Callable[[Any, Any], Any]
    is_the_models: bool = False


def choose(loss: str | None, network: networks.Network) -> Choice | None:
    """Takes --loss, unless the model trains with a loss of its own."""
    if loss in (None, DEFAULT):
        return None
    if loss == COMPILED:
        losses = tf.nest.flatten(getattr(network.model, "loss", None))
        if len(losses) != 1 or losses[0] is None:
            raise errors.Error(
                f"--loss={COMPILED} needs a model compiled with one loss."
            )
        found = tf_keras.losses.get(losses[0])
    else:
        found = _named(str(loss))
    if not hasattr(found, "call"):
        return Choice(getattr(found, "__name__", ""), found, loss == COMPILED)
    name = getattr(getattr(found, "fn", None), "__name__", found.name or "")
    return Choice(name, found.call, loss == COMPILED)


def _named(name: str) -> Any:
    for version in (2, 3):
        losses = networks.keras_api(version).losses
        with contextlib.suppress(ValueError):
            return losses.get(name)
    functions = (n for n, f in vars(losses).items() if inspect.isfunction(f))
    names = [n for n in functions if n not in ("get", "serialize", "deserialize")]
    raise errors.Error(
        f"--loss={name} is no loss of Keras's, which has {listing(names, 40)}."
    )


def standardises_label(choice: Choice | None, gives: Range) -> bool:
    """A network that cannot go below 0 could not predict half of such labels."""
    is_free = not choice or (choice.name in _SCALE_FREE and not choice.is_the_models)
    return is_free and gives == Range.ANY


@dataclasses.dataclass(frozen=True)
class Objective:
    """Compares a network's output with encoded labels.

    Attributes:
        gives: The range of the output.
        shape: That of one record's output.
        class_weights: For each class; for tags, a pair for each.
    """

    target: Target
    gives: Range
    shape: tuple[int, ...]
    choice: Choice | None = None
    class_weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        name = self.choice.name if self.choice else ""
        if not self.target.classes and ("categorical" in name or "hinge" in name):
            raise errors.Error(f"The loss {name} needs classes. See --task.")
        if "categorical" in name and self.is_binary:
            raise errors.Error(f"The loss {name} needs an output for each class.")

    @property
    def is_binary(self) -> bool:
        """Whether each output is a yes or a no of its own."""
        target = self.target
        has_each_class = self.shape == (*target.label_shape, target.outputs)
        return target.task == "tags" or bool(target.classes and not has_each_class)

    @property
    def are_logits(self) -> bool:
        return self.gives > Range.UNIT

    @property
    def unit_power(self) -> int:
        """The power of the label's unit that the loss of a regression has."""
        if self.target.dtype:  # The model's own loss is reported as it is.
            return 0
        return _SCALE_FREE.get(self.choice.name, 0) if self.choice else 2

    def predictions(self, output: Any) -> Any:
        """Probabilities, or scaled numbers. It also takes Keras's symbolic tensors."""
        output = ops.cast(output, "float32")
        if not self.target.classes:
            return _shaped(output, self.target.label_shape or [1])
        if self.are_logits:
            activation = "sigmoid" if self.is_binary else "softmax"
            layers = ops.keras_of(output).layers
            return layers.Activation(activation, dtype="float32")(output)
        if self.gives == Range.UNIT and not self.is_binary:
            return output / ops.of(output).sum(output, -1, keepdims=True)
        return output

    def in_labels_unit(self, y: tf.Tensor, output: tf.Tensor) -> tuple[Any, Any]:
        """Returns the labels, and the predictions that the saved model would give."""
        predictions, scale = self.predictions(output), self.target.label_scale
        if not scale:
            return y, predictions
        mean, deviation = (given(x, tf.float32) for x in (scale.mean, scale.deviation))
        return y * deviation + mean, predictions * deviation + mean

    def loss(
        self,
        y: tf.Tensor,
        output: tf.Tensor,
        of_records: tf.Tensor | None,
        penalties: Sequence[tf.Tensor],
    ) -> tf.Tensor:
        """Returns a batch's mean loss. `of_records` is Keras's `sample_weight`."""
        counted = self.counted(y, output)
        y = tf.where(counted > 0, y, tf.zeros_like(y))
        weights = counted * self._class_weights(y)
        if of_records is not None:
            weights *= _spread(of_records, y)
        each = self._losses(y, ops.cast(output, "float32"), self.predictions(output))
        loss = tf.reduce_sum(each * weights) / tf.maximum(tf.reduce_sum(counted), 1.0)
        for penalty in penalties:
            loss += tf.reduce_sum(tf.cast(penalty, tf.float32))
        return loss

    def sample_weights(self, y: tf.Tensor, of_records: tf.Tensor | None) -> Any:
        """Returns those for the model's own loss, with the weights of the classes."""
        if self.class_weights is None:
            return of_records
        if self.target.task == "tags":
            raise errors.Error("--class_weight needs --loss=default for tags.")
        weights = self._class_weights(tf.maximum(y, 0))
        return weights if of_records is None else weights * _spread(of_records, y)

    def counted(self, y: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        """1 for each of the labels that count, and 0 for gaps and padding."""
        counts = y >= 0 if self.target.classes else ~tf.math.is_nan(y)
        mask = getattr(output, "_keras_mask", None)
        if mask is not None and self.target.label_shape and self.target.task != "tags":
            counts &= _spread(mask, y)
        return tf.cast(counts, tf.float32)

    def _losses(
        self, y: tf.Tensor, output: tf.Tensor, predictions: tf.Tensor
    ) -> tf.Tensor:
        """One for each label, whose gaps must be filled."""
        if self.choice:
            return _spread(self._chosen(self.choice, y, output, predictions), y)
        if not self.target.classes:
            return tf.square(predictions - y)
        scores = output if self.are_logits else predictions
        if not self.is_binary:
            return tf_keras.backend.sparse_categorical_crossentropy(
                y, scores, self.are_logits
            )
        truth = _shaped(tf.cast(y, tf.float32), self.shape)
        each = tf_keras.backend.binary_crossentropy(truth, scores, self.are_logits)
        return _shaped(each, y.shape[1:])

    def _class_weights(self, y: tf.Tensor) -> tf.Tensor | float:
        if self.class_weights is None:
            return 1.0
        table = tf.cast(given(self.class_weights, tf.float32), tf.float32)
        if self.target.task == "tags":
            return tf.where(y > 0, table[:, 1], table[:, 0])
        return tf.gather(table, y)

    def _chosen(
        self, choice: Choice, y: tf.Tensor, output: tf.Tensor, predictions: tf.Tensor
    ) -> tf.Tensor:
        takes_output = choice.is_the_models or "hinge" in choice.name
        scores = output if takes_output else predictions
        if self.is_binary or not self.target.classes:
            is_as_given = choice.is_the_models or choice.name in _OF_WHOLE_VECTORS
            if not is_as_given or scores.shape.rank == 1:
                # The loss takes the mean over the last axis, so each label gets one.
                scores = _shaped(scores, (*self.target.label_shape, 1))
            truth = _shaped(tf.cast(y, tf.float32), scores.shape[1:])
        elif "sparse" in choice.name:
            truth = y
        elif choice.is_the_models and not (
            self.target.one_hot or hasattr(tf_keras.losses, choice.name)
        ):
            # As `fit` gives it to a loss of the user's own.
            truth = tf.cast(y, tf.float32)[..., None]
        else:
            truth = tf.one_hot(y, self.target.outputs)
        return choice.function(truth, scores)


def balanced(target: Target) -> np.ndarray:
    """Each class weighs the same in all, as with scikit-learn's "balanced"."""
    if target.task == "tags":
        shares = np.stack([1 - np.array(target.label_mean), target.label_mean], 1)
        return 0.5 / np.where(shares > 0, shares, 0.5)
    if not target.class_counts:
        raise errors.Error(f"--class_weight needs classes, and this is {target.task}.")
    counts = np.array(target.class_counts, float)
    each = counts.sum() / np.count_nonzero(counts)
    return each / np.where(counts > 0, counts, each)


def _shaped(values: Any, shape: Any) -> Any:
    """Reshapes only if needed, as that hides from Keras a probability's logits."""
    has_shape = tuple(values.shape[1:]) == tuple(shape)
    return values if has_shape else ops.of(values).reshape(values, [-1, *shape])


def _spread(values: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Gives what is known for a batch, a record or a step to each of its labels."""
    while values.shape.rank < y.shape.rank:
        values = values[..., None]
    if values.shape.rank > y.shape.rank:
        values = tf.squeeze(values, -1)
    return tf.broadcast_to(values, tf.shape(y))
