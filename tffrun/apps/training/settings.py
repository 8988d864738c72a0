"""A job's flags, with their defaults and all that follows from them."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any, TypeVar

from tffrun.apps import well_known
from tffrun.apps.training import conflicts, schedules
from tffrun.apps.training.flags import RULES, Flags
from tffrun.modeling import metric_names, user_code
from tffrun.privacy.releases import DpSgd
from tffrun.runs import run_folder
from tffrun.runs.choices import Choices

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Flags):
    """Flags that can go together, and what the run has settled that is no flag."""

    choices: Choices = dataclasses.field(default_factory=Choices)

    def __post_init__(self) -> None:
        super().__post_init__()
        conflicts.refuse(self)

    @property
    def scores_clients(self) -> bool:
        return bool(
            self.eval_clients or self.finetune_epochs or self.algorithm == "local"
        )

    @property
    def metric_names(self) -> list[str]:
        """Those of `metrics` that are tffrun's, and not objects of Keras's."""
        return [metric for metric in self.metrics if isinstance(metric, str)]

    @property
    def has_own_algorithm(self) -> bool:
        """Whether a function builds it, as one does for scaffold."""
        return self.algorithm == "scaffold" or user_code.is_function(self.algorithm)

    @property
    def is_private(self) -> bool:
        return bool(self.dp_epsilon or self.dp_noise_multiplier)

    @property
    def samples_in_secret(self) -> bool:
        """Whether privacy is for clients, so that nobody may know who trains."""
        return self.is_private and self.dp_unit != "record"

    @property
    def dp_sgd(self) -> DpSgd | None:
        """What each client does in a round, if differential privacy is for records."""
        if self.dp_unit != "record":
            return None
        noise = self.dp_noise_multiplier or 0.0
        return DpSgd(noise, self.batch_size, self.epochs, self.max_steps)

    @property
    def hides_records(self) -> bool:
        """Whether the encoding may not be fitted on the records as they are."""
        is_public = isinstance(self.data, str) and self.data in well_known.NAMES
        return self.is_private and self.choices.covers_encoding and not is_public

    @property
    def monitored(self) -> str | None:
        """The column by which rounds are ranked, once the defaults are in."""
        return self.monitor or ("eval_loss" if self.patience else None)

    @property
    def varies_rate(self) -> bool:
        return bool(self.client_lr_schedule or self.warmup_rounds)

    def with_defaults(self) -> "Settings":
        """Makes the choices that do not depend on the data."""
        sgd_lr = self.client_lr if self.algorithm == "fedsgd" else 1.0
        defaults: dict[str, Any] = {
            "server_lr": sgd_lr if self.server_optimizer == "sgd" else 0.01
        }
        if self.algorithm == "fedprox":
            defaults["proximal_strength"] = 0.01
        if self.is_private:
            defaults |= {"dp_clip": 1.0, "dp_delta": 1e-5, "dp_unit": "client"}
        if self.dp_sgd:  # Its noise depends on the size of every client.
            defaults["survey_clients"] = 0
        if self.algorithm == "mime_lite" and self.client_optimizer == "sgd":
            defaults["client_momentum"] = 0.9
        if self.algorithm == "pooled":
            defaults["survey_clients"] = 0
        monitor = self.monitor and metric_names.column(self.monitor)
        schedule = self.client_lr_schedule
        return dataclasses.replace(
            self.filled(**defaults),
            monitor=monitor,
            client_lr_schedule=schedule and schedules.completed(schedule, self.rounds),
        ).measuring(monitor)

    def measuring(self, column: str | None) -> "Settings":
        """A copy whose metrics give that column of metrics.csv."""
        name = str(column).partition("_")[2]
        is_usual = name in ("loss", "accuracy", "mae", *self.metric_names)
        if is_usual or name not in metric_names.NAMES:
            return self
        return dataclasses.replace(self, metrics=[*self.metrics, name])

    def config(self, kind: type[T], **others: Any) -> T:
        """Makes the options of one part of the job, such as `ReadOptions`."""
        return self.choices.config(kind, vars(self), **others)

    def described(self) -> dict[str, Any]:
        """Returns the flags as JSON takes them."""
        values = {name: getattr(self, name) for name in RULES}
        for name, rule in RULES.items():
            if rule.takes_objects or name in ("algorithm", "out"):
                values[name] = values[name] and user_code.describe(values[name])
        values["metrics"] = list(map(user_code.describe, self.metrics))
        return values

    def default_out(self, content: str = "") -> Path:
        """Returns the same folder for the same command, so that it resumes.

        `content` tells apart data that has no name.
        """
        fixed = {
            name: value
            for name, value in self.described().items()
            # Unless a later setting is given, a folder keeps its name.
            if name not in run_folder.FREE
            and (name in FIRST_NAMES or value != DEFAULTS[name])
        }
        digest = hashlib.sha256((json.dumps(fixed) + content).encode()).hexdigest()[:8]
        name = re.sub(r"\W+", "_", Path(fixed["data"]).stem.strip("<>"))[:40]
        return Path("runs", f"{name}-{digest}")

    def as_begun(self, record: run_folder.Record | None) -> "Settings":
        """A run that goes on keeps its first choices, whatever the defaults are now."""
        if record is None:
            return self
        was, schedule = record.settings, self.client_lr_schedule
        if f"{was['client_lr_schedule']}:".startswith(f"{schedule}:"):
            schedule = was["client_lr_schedule"]
        begun = self.filled(
            survey_clients=was["survey_clients"], eval_sample=was["eval_sample"]
        )
        if self.dp_epsilon and was["dp_epsilon"]:
            begun = begun.filled(dp_noise_multiplier=was["dp_noise_multiplier"])
        return dataclasses.replace(
            begun, choices=record.choices, client_lr_schedule=schedule
        )

    def filled(self, **choices: Any) -> "Settings":
        """A copy with `choices` in place of the settings that are None."""
        open_ = {name: v for name, v in choices.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **open_)


# Those of the first release. Its folders are named after them, and only they are set
# by a hypermodel's hyperparameter of the same name.
FIRST_NAMES = (
    *("data", "eval_data", "eval_fraction", "label_column", "client_column"),
    *("text_columns", "ignore_columns", "decimal", "image_size", "task", "partition"),
    *("clients", "model", "algorithm", "rounds", "clients_per_round", "epochs"),
    *("batch_size", "client_lr", "proximal_strength", "server_optimizer", "server_lr"),
    *("server_momentum", "dp_noise_multiplier", "dp_clip", "dp_delta", "compression"),
    *("seed", "eval_every", "eval_clients", "checkpoint_every", "out"),
)
DEFAULTS = Settings().described()
