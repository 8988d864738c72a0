"""What a client does with the model: its steps of training and of evaluation."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

from tffrun import errors
from tffrun.apps.training import algorithms, schedules
from tffrun.apps.training.federation import Federation
from tffrun.modeling import steps
from tffrun.modeling.detached import Detached
from tffrun.modeling.metrics import Metrics
from tffrun.modeling.predictor import Predictor

_log = logging.getLogger(__name__)

ModelFn = Callable[[], steps.Model]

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
        settings = data.settings
        self.data, self.predictor, self.settings = data, predictor, settings
        self.training = Metrics(
            predictor.objective(settings.class_weight), settings.metrics
        )
        # What a site approves must not depend on how common each class is.
        skew = 1 if settings.data == "workers" else _SKEW
        unasked = ["auc"] if _is_skewed(data.encoding.target, skew) else []
        self.scoring = Metrics(
            predictor.objective(), [*settings.metrics, *unasked], is_full=True
        )
        adjust = functools.partial(
            algorithms.clip_and_decay,
            clip_norm=settings.clip_norm,
            weight_decay=settings.weight_decay,
        )
        self._step = steps.trace(
            predictor.wired, data.encoding, self.training, adjust, is_damped
        )
        self.weights = steps.Weights.of(self._step, predictor.inference)
        if not settings.choices.averages_statistics:
            self.weights = dataclasses.replace(self.weights, moving=[])
        self.optimizer = algorithms.client_optimizer(settings, self.weights.constrained)
        self._check()

    @property
    def evaluation_batch(self) -> int:
        target = self.data.encoding.target
        outputs = math.prod(target.label_shape) * target.outputs
        return min(max(_OUTPUTS_A_BATCH // outputs, 1), 256)

    def rate(self, round_: int) -> float:
        settings = self.settings
        share = schedules.share(
            settings.client_lr_schedule, settings.warmup_rounds, round_
        )
        return settings.client_lr * share

    def training_model_fn(self) -> ModelFn:
        return self._model_fn(self._step)

    def scoring_model_fn(self, *, is_full: bool = True) -> ModelFn:
        """Scores that come back from each client should not be full, but small."""
        metrics = dataclasses.replace(self.scoring, is_full=is_full)
        step = steps.trace(self.predictor.wired, self.data.encoding, metrics, None)
        return self._model_fn(step)

    def _model_fn(self, step: Detached) -> ModelFn:
        return functools.partial(
            steps.Model, step, self.weights, self.data.encoding.batch_spec
        )

    def _check(self) -> None:
        settings, data = self.settings, self.data
        if str(settings.monitored).startswith("eval_") and not data.held_out.ids:
            raise errors.Error(
                f"Following {settings.monitored} needs held-out records."
            )
        if (
            settings.monitor
            and settings.monitor.split("_", 1)[1] not in self.scoring.names
        ):
            raise errors.Error(
                f"This is {data.encoding.target.task}, which has no {settings.monitor}."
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
        if not self.weights.moving:
            return
        name = self.weights.fixed[self.weights.moving[0]].name.removesuffix(":0")
        if settings.dp_noise_multiplier:
            raise errors.Error(
                f"The model keeps statistics of its records, such as {name!r}, which "
                "differential privacy would not cover. Use GroupNormalization in "
                "place of BatchNormalization, or freeze those layers."
            )
        if settings.robust:
            _log.warning(
                "--robust does not guard the model's statistics, such as %r.", name
            )


def _is_skewed(target: Any, skew: int) -> bool:
    counts = [count for count in target.class_counts or () if count]
    is_small = (
        target.task == "classification" and target.outputs <= _MOST_CLASSES_FOR_AUC
    )
    return is_small and bool(counts) and max(counts) >= skew * min(counts)
