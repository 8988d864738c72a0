"""Refuses settings that cannot go together. One that has no effect is a mistake."""

from typing import Any

from tffrun import errors
from tffrun.apps.training import schedules

_OF_A_CLIENTS_STEPS = [
    *("epochs", "client_optimizer", "client_momentum", "client_lr_schedule"),
    "warmup_rounds",
]
_OF_AGGREGATION = ["compression", "robust", "aggregator"]
_OF_PRIVACY = ["dp_epsilon", "dp_noise_multiplier"]


def refuse(settings: Any) -> None:
    """Takes `Settings`."""
    algorithm, on_workers = settings.algorithm, settings.data == "workers"
    private, of_clients = settings.is_private, settings.samples_in_secret
    is_own = settings.has_own_algorithm
    conflicts = [
        (algorithm != "fedprox" and not is_own, "needs --algorithm=fedprox",
         ["proximal_strength"]),
        (is_own, "does not apply to scaffold, or to an algorithm of your own",
         ["client_lr_schedule", "warmup_rounds", *_OF_PRIVACY]),
        (algorithm == "scaffold", "does not apply to scaffold, which takes plain steps",
         ["client_optimizer", "client_momentum", "proximal_strength"]),
        (settings.aggregator is not None, "cannot be combined with --aggregator",
         ["compression", "robust", *(_OF_PRIVACY if of_clients else ())]),
        (algorithm == "fedsgd", "does not apply to fedsgd, which is one step",
         _OF_A_CLIENTS_STEPS),
        (algorithm in ("local", "pooled"), f"does not apply to {algorithm} training",
         [*_OF_AGGREGATION, *(_OF_PRIVACY if of_clients else ())]),
        (algorithm == "local", "does not apply to local training, which has no server",
         ["server_optimizer", "server_momentum", "finetune_epochs", *_OF_PRIVACY]),
        (algorithm == "mime_lite", "does not cover the gradients that mime_lite sends",
         _OF_PRIVACY),
        (settings.server_optimizer != "sgd", "needs --server_optimizer=sgd",
         ["server_momentum"]),
        (settings.client_optimizer != "sgd", "needs --client_optimizer=sgd",
         ["client_momentum"]),
        (not private, "needs --dp_noise_multiplier or --dp_epsilon",
         ["dp_clip", "dp_delta", "dp_unit", "public_data"]),
        (of_clients, "cannot be combined with differential privacy for clients",
         ["compression", "robust"]),
        (settings.dp_sgd, "would show each client's records without noise",
         ["eval_clients", "finetune_epochs"]),
        (settings.dp_sgd and settings.survey_clients != 0,
         "does not apply to --dp_unit=record, which reads all records",
         ["survey_clients"]),
        (settings.eval_data is not None, "cannot be combined with --eval_data",
         ["eval_fraction"]),
        (on_workers, "goes to the workers that hold the data",
         ["client_column", "decimal", "date_columns", "date_format", "image_size",
          "latest_year", "layout", "column_names", "rename_columns", "missing_values"]),
        (not on_workers, "needs --data=workers", ["may_differ"]),
        (on_workers and settings.survey_clients != 0,
         "does not apply to workers, which survey all that they hold",
         ["survey_clients"]),
        (algorithm == "pooled" and settings.survey_clients != 0,
         "does not apply to pooled training, which reads all records",
         ["survey_clients"]),
        (settings.task not in (None, "classification"),
         f"does not apply to {settings.task}", ["extra_classes"]),
        (bool(settings.label_columns), "cannot be combined with --label_columns",
         ["label_column"]),
        (settings.eval_fraction == 0 and settings.eval_sample != 0,
         "needs held-out records", ["eval_sample"]),
        (settings.eval_fraction == 0, "needs held-out records", ["finetune_epochs"]),
    ]  # fmt: skip
    for applies, reason, names in conflicts:
        for name in names if applies else ():
            if getattr(settings, name) not in (getattr(type(settings), name), []):
                raise errors.Error(f"--{name} {reason}.")
    if private and str(settings.monitor).startswith("train_"):
        raise errors.Error(
            "A private run has no training metrics for --monitor to follow."
        )
    if settings.dp_sgd and settings.task == "next_token":
        raise errors.Error(
            "To predict the next token, a text is cut into several records, so "
            "--dp_unit=record would not protect it whole. Use --dp_unit=client."
        )
    if settings.eval_data == "workers":
        raise errors.Error("--eval_data cannot be workers; use --eval_fraction.")
    if on_workers and settings.partition not in (None, "natural"):
        raise errors.Error("Records that workers hold cannot be partitioned anew.")
    if on_workers and algorithm == "pooled":
        raise errors.Error("Records that workers hold cannot be pooled.")
    if settings.rounds > schedules.last_round(settings.client_lr_schedule):
        raise errors.Error(
            f"--client_lr_schedule={settings.client_lr_schedule} reaches 0 before "
            f"--rounds={settings.rounds}."
        )
