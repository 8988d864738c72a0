"""What a client does with the model: its steps of training and of evaluation."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tffrun import errors
from tffrun.apps.training import algorithms, own_algorithm, schedules
from tffrun.apps.training.federation import Federation
from tffrun.modeling import digests, loading, metric_names, steps, tff_model, user_code
from tffrun.modeling.detached import Detached
from tffrun.modeling.metrics import Metrics
from tffrun.modeling.predictor import Predictor
from tffrun.modeling.weights import Weights
from tffrun.records.records import listing
from tffrun.runs import code

_log = logging.getLogger(__name__)

ModelFn = Callable[[], tff_model.Model]

_OUTPUTS_A_BATCH = 1 << 22
_MOST_CLASSES_FOR_AUC = 20
_SKEW = 4


class ClientWork:
    """Makes the models that TFF is given, and refuses settings that they rule out.

    Attributes:
        training: The metrics of training. `scoring` has those of held-out records.
    """

    def __init__(
        self, data: Federation, predictor: Predictor, *, is_damped: bool = False
    ) -> None:
        settings, network = data.settings, predictor.wired.network
        self.data, self.predictor, self.settings = data, predictor, settings
        adjust = functools.partial(
            algorithms.clip_and_decay,
            clip_norm=settings.clip_norm,
            weight_decay=settings.weight_decay,
        )
        loss_scale = (
            steps.loss_scale_for(network) if settings.choices.as_in_fit else None
        )
        self._descent = steps.Descent(adjust, is_damped, loss_scale)
        metrics = Metrics(
            predictor.objective(settings.class_weight), settings.metric_names
        )
        self._step = self._traced(predictor, self._in_training(metrics), self._descent)
        own = predictor.own.metrics_in(self._step.traced)
        self._counters = own.variables
        self.training = self._in_training(dataclasses.replace(metrics, own=own))
        # What a site approves must not depend on how common each class is.
        skew = 1 if settings.data == "workers" else _SKEW
        unasked = ["auc"] if _is_skewed(data.encoding.target, skew) else []
        self.scoring = Metrics(
            predictor.objective(),
            [*metrics.asked, *unasked],
            is_full=True,
            own=own,
            is_censored=data.is_censored,
        )

        self.weights = Weights.of(
            self._step, predictor.inference, as_in_fit=settings.choices.as_in_fit
        )
        if not settings.choices.averages_statistics:
            self.weights = dataclasses.replace(self.weights, moving=[])
        self._check()
        if settings.dp_sgd:  # The plain step has shown what the model uses and writes.
            self._counters, self.training = [], Metrics(metrics.objective)
            self._descent = steps.Descent(adjust, record_clip=settings.dp_clip)
            self._step = self._traced(predictor, self.training, self._descent)
        if loss_scale is not None and not settings.is_private:
            self.weights = self.weights.adding(loss_scale)
        if (
            settings.robust
            and settings.choices.guards_statistics
            and self.weights.moving
        ):
            self.weights = self.weights.guarded()
        self.optimizer = algorithms.client_optimizer(settings, self.weights.constrained)

    @functools.cached_property
    def process(self) -> Any:
        """A `LearningProcess`, or a `StatefulProcess`."""
        return self._process_of(self.training_model_fn())

    def code_digests(self) -> dict[str, str]:
        """Returns those of the user's own code in a training step and in a round.

        They are taken without --metrics, which may change when a run goes on.
        """
        settings = self.settings
        is_own_loss = bool(self.predictor.own.loss_owner)
        is_own_round = user_code.is_function(settings.algorithm) or settings.aggregator
        if loading.is_built_in(settings.model) and not (is_own_loss or is_own_round):
            return {}
        step, predictor, metrics = self._step, self.predictor, self.training
        if settings.metrics:
            own = predictor.own.without_given_metrics()
            predictor = dataclasses.replace(predictor, own=own)
            step = self._traced(predictor, Metrics(metrics.objective), self._descent)
            metrics = Metrics(metrics.objective, own=own.metrics_in(step.traced))
        traces = [step]
        if any(self.weights.constraints):
            specs = [tf.TensorSpec(v.shape, v.dtype) for v in self.weights.trainable]
            traces.append(Detached.of(step.network, self.weights.constrained, specs))
        found = {code.VERSIONS: digests.versions(), "step": digests.of_trace(*traces)}
        if is_own_round:
            process = self.process
            if settings.metrics:
                extras = self._extras(predictor, metrics)
                process = self._process_of(
                    self._model_fn(
                        step, metrics.own.variables, self._in_training(metrics), extras
                    )
                )
            found["algorithm"] = own_algorithm.digest(process)
        return found

    @property
    def evaluation_batch(self) -> int:
        outputs = math.prod(self.scoring.objective.shape)
        return min(max(_OUTPUTS_A_BATCH // outputs, 1), 256)

    def rate(self, round_: int) -> float:
        settings = self.settings
        share = schedules.share(
            settings.client_lr_schedule, settings.warmup_rounds, round_
        )
        return settings.client_lr * share

    def training_model_fn(self) -> ModelFn:
        extras = self._extras(self.predictor, self.training)
        return self._model_fn(self._step, self._counters, self.training, extras)

    def scoring_model_fn(self, *, is_full: bool = True) -> ModelFn:
        """Scores that come back from each client should not be full, but small."""
        metrics = dataclasses.replace(self.scoring, is_full=is_full)
        step = self._traced(self.predictor, metrics, None)
        return self._model_fn(step, metrics.own.variables, metrics, None)

    def _in_training(self, metrics: Metrics) -> Metrics:
        """A guarded site tells counts by class only of held-out records."""
        return metrics.without_counts() if self.data.is_censored else metrics

    def _traced(
        self, predictor: Predictor, metrics: Metrics, descent: steps.Descent | None
    ) -> Detached:
        with user_code.explained(
            f"{loading.flag(self.settings.model)} cannot be trained"
        ):
            return steps.trace(predictor, metrics, descent)

    def _model_fn(
        self,
        step: Detached,
        counters: Any,
        reported: Metrics,
        extras: tff_model.Extras | None,
    ) -> ModelFn:
        (spec,), _ = step.traced.structured_input_signature
        spec = tf.nest.map_structure(lambda s: tf.TensorSpec(s.shape, s.dtype), spec)
        return functools.partial(
            tff_model.Model,
            step,
            self.weights,
            counters,
            spec,
            extras,
            reports_counters=bool(reported.own.variables),
        )

    def _extras(
        self, predictor: Predictor, metrics: Metrics
    ) -> tff_model.Extras | None:
        if not user_code.is_function(self.settings.algorithm):
            return None
        first = self.weights.values().trainable
        return tff_model.Extras(
            first, self._traced(predictor, metrics, None), self._predictions
        )

    @functools.cached_property
    def _predictions(self) -> dict[bool, Detached]:
        wired, encoding = self.predictor.wired, self.data.encoding

        def predict(x: Any, training: bool) -> Any:
            return wired.outputs(wired.inputs(encoding, x), training)

        return {
            training: Detached.of(
                wired.network,
                functools.partial(predict, training=training),
                encoding.batch_spec["x"],
            )
            for training in (False, True)
        }

    def _process_of(self, model_fn: ModelFn) -> Any:
        settings = self.settings
        if settings.has_own_algorithm:
            return own_algorithm.build(model_fn, self.optimizer, settings)
        if not settings.aggregator:
            return algorithms.build(model_fn, self.optimizer, settings)
        with user_code.explained("--aggregator cannot be used"):
            return algorithms.build(model_fn, self.optimizer, settings)

    def _check(self) -> None:
        settings, data = self.settings, self.data
        dataclasses.replace(self.scoring, asked=settings.metric_names).check()
        metric_names.say_direction(settings.monitored or "eval_loss")
        if settings.has_own_algorithm:
            own_algorithm.check_flags(settings)
        if str(settings.monitored).startswith("eval_") and not data.held_out.ids:
            raise errors.Error(
                f"Following {settings.monitored} needs held-out records. See "
                "--eval_data and --eval_fraction."
            )
        part, _, name = str(settings.monitor).partition("_")
        if part == "train" and name in {*self.scoring.names} - {*self.training.names}:
            raise errors.Error(
                f"Sites tell {name} only of held-out records. Follow eval_{name}."
            )
        if settings.monitor and name not in self.scoring.names:
            raise errors.Error(
                f"This is {data.encoding.target.task}, which has no "
                f"{settings.monitor}. --monitor can be {listing(self.scoring.names)}."
            )
        if (
            settings.scores_clients
            and data.held_out.ids
            and not data.held_out_by_client.ids
        ):
            cause = (
                "The held-out records belong to no client, and cannot be shared out by "
                "label unless the driver has all labels. Use --eval_fraction."
            )
            if settings.finetune_epochs or settings.algorithm == "local":
                raise errors.Error(cause)
            _log.warning("clients.csv will have no held-out scores. %s", cause)
        if self.weights.moving and settings.is_private:
            name = self.weights.fixed[self.weights.moving[0]].name.removesuffix(":0")
            raise errors.Error(
                f"The model keeps statistics of its records, such as {name!r}, which "
                "differential privacy would not cover. Use GroupNormalization in "
                "place of BatchNormalization, or freeze those layers."
            )


def _is_skewed(target: Any, skew: int) -> bool:
    counts = [count for count in target.class_counts or () if count]
    is_small = (
        target.task == "classification" and target.outputs <= _MOST_CLASSES_FOR_AUC
    )
    return (
        is_small
        and not target.heads
        and bool(counts)
        and max(counts) >= skew * min(counts)
    )
