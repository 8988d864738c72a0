"""What `tff.learning.models.from_keras_model` returns for Keras 3, in a TFF script.

TFF calls a script's `model_fn` anew in each graph that it builds, so the model's
variables here belong to that graph.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.modeling import metric_names, networks


class KerasModel(tff.learning.models.VariableModel):
    """Takes the arguments of `from_keras_model`, and reports the same metrics."""

    def __init__(
        self,
        model: Any,
        loss: Any,
        input_spec: Any,
        loss_weights: Sequence[float] | None,
        metrics: Sequence[Any] | None,
    ) -> None:
        if not isinstance(model, keras.Model):
            raise errors.Error(
                "This is a Keras 2 model with a Keras 3 loss or metric. Take all three "
                "from `keras`, or all three from `tf_keras`."
            )
        if isinstance(input_spec, tff.Type):
            input_spec = tff.types.type_to_tf_tensor_specs(input_spec)
        self._model, self._input_spec = model, input_spec
        self._losses = loss if isinstance(loss, list) else [loss]
        self._loss_weights = loss_weights or [1.0] * len(self._losses)
        if len(self._loss_weights) != len(self._losses):
            raise ValueError("`loss_weights` needs a number for each loss.")

        self._makers = _makers(metrics or ())
        self._totals = [tf.Variable(0.0, trainable=False) for _ in range(2)]
        self._counts = {
            name: tf.Variable(0, trainable=False, dtype=tf.int64)
            for name in ("num_examples", "num_batches")
            if name not in self._makers
        }
        # A first trace creates the variables that wait for the shape of a batch.
        x, y = _x_and_y(input_spec)
        outputs = tf.function(lambda x: model(x, training=False), autograph=False)
        self._shapes = y, _specs(outputs.get_concrete_function(x).structured_outputs)
        self._metrics = {name: self._built(make) for name, make in self._makers.items()}
        self._seeds = [v for v in model.variables if v.name == "seed_generator_state"]
        # Every call of a computation draws this anew. So dropout differs by client and
        # round, and layers that were given one seed still agree.
        self._offset = tf.Variable(
            lambda: tf.random.uniform([], 0, 1 << 29, tf.int32), trainable=False
        )

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        return [weight.value for weight in self._model.trainable_weights]

    @property
    def non_trainable_variables(self) -> list[tf.Variable]:
        return [weight.value for weight in self._model.non_trainable_weights]

    @property
    def local_variables(self) -> list[tf.Variable]:
        return tf.nest.flatten(self._sums())

    @property
    def input_spec(self) -> Any:
        return self._input_spec

    def predict_on_batch(self, batch_input: Any, training: bool = True) -> Any:
        if self._seeds:
            for seed in self._seeds:
                seed.assign_add(tf.cast([self._offset, 0], seed.dtype))
            self._offset.assign(0)
        return self._model(batch_input, training=training)

    @tf.function(autograph=False)
    def forward_pass(self, batch_input: Any, training: bool = True) -> Any:
        x, y = _x_and_y(batch_input)
        outputs = self.predict_on_batch(x, training)
        pairs = [(y, outputs)]
        if len(self._losses) > 1:
            pairs = [(y[at], outputs[at]) for at in range(len(self._losses))]
        terms = zip(self._loss_weights, self._losses, pairs, strict=True)
        loss = tf.add_n([w * tf.cast(f(*pair), tf.float32) for w, f, pair in terms])

        size = tf.shape(tf.nest.flatten(outputs)[0])[0]
        self._totals[0].assign_add(loss * tf.cast(size, tf.float32))
        self._totals[1].assign_add(tf.cast(size, tf.float32))
        for name, count in self._counts.items():
            count.assign_add(tf.cast(size if name == "num_examples" else 1, tf.int64))
        for metric in self._metrics.values():
            metric.update_state(y, outputs)
        for penalty in self._model.losses:
            loss += tf.reduce_sum(tf.cast(penalty, tf.float32))
        return tff.learning.models.BatchOutput(loss, outputs, size)

    @tf.function(autograph=False)
    def report_local_unfinalized_metrics(self) -> collections.OrderedDict:
        return tf.nest.map_structure(lambda v: v.read_value(), self._sums())

    def metric_finalizers(self) -> collections.OrderedDict:
        finalizers = collections.OrderedDict[str, Callable](
            (name, self._finalizer(make)) for name, make in self._makers.items()
        )
        finalizers["loss"] = lambda totals: tf.math.divide_no_nan(*totals)
        return finalizers | dict.fromkeys(self._counts, lambda counts: counts[0])

    @tf.function(autograph=False)
    def reset_metrics(self) -> None:
        for variable in self.local_variables:
            variable.assign(tf.zeros_like(variable))

    def _sums(self) -> collections.OrderedDict:
        sums = collections.OrderedDict(
            (name, _variables(metric)) for name, metric in self._metrics.items()
        )
        return sums | {"loss": self._totals} | {n: [v] for n, v in self._counts.items()}

    def _built(self, make: Callable[[], Any]) -> Any:
        metric = make()
        update = tf.function(lambda *pair: metric.update_state(*pair), autograph=False)
        update.get_concrete_function(*self._shapes)
        return metric

    def _finalizer(self, make: Callable[[], Any]) -> Callable[[Sequence], Any]:
        def finalize(totals: Sequence[tf.Tensor]) -> Any:
            with tf.init_scope():
                metric = self._built(make)

            @tf.function(autograph=False)
            def result(totals: Sequence[tf.Tensor]) -> Any:
                for variable, total in zip(_variables(metric), totals, strict=True):
                    variable.assign(total)
                return metric.result()

            return result(totals)

        return finalize


def refuse_as_functional() -> NoReturn:
    raise errors.Error(
        "functional_model_from_keras needs a Keras 2 model, and this is Keras 3. Use "
        "tff.learning.models.from_keras_model, or build the model with `tf_keras`."
    )


def _makers(metrics: Sequence[Any]) -> dict[str, Callable[[], Any]]:
    """Takes metrics or their constructors. TFF needs one name in all of its graphs."""
    made = [each if networks.version_of(each) else each() for each in metrics]
    names = metric_names.unnumbered(
        [each.name for each in made], [type(each).__name__ for each in made]
    )
    return {
        name: functools.partial(type(one).from_config, one.get_config())
        if one is given
        else given
        for name, one, given in zip(names, made, metrics, strict=True)
    }


def _variables(metric: Any) -> list[tf.Variable]:
    return [v.value if isinstance(v, keras.Variable) else v for v in metric.variables]


def _x_and_y(batch: Any) -> tuple[Any, Any]:
    return (batch["x"], batch["y"]) if isinstance(batch, Mapping) else tuple(batch)


def _specs(tensors: Any) -> Any:
    return tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), tensors)
