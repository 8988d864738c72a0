"""The metrics that a run can report, and which way each is better."""

import logging
import re
from collections.abc import Collection, Iterable

_log = logging.getLogger(__name__)

NAMES = (
    *("loss", "accuracy", "mae", "auc", "pr_auc", "precision", "recall", "f1"),
    *("balanced_accuracy", "top5", "rmse", "r2"),
)
# Those of metrics.csv, the held-out ones first. A model's own metrics add others.
COLUMNS = tuple(f"{part}_{name}" for part in ("eval", "train") for name in NAMES)

_PARTS = {"eval": "held-out", "finetuned": "fine-tuned held-out"}
_BETTER_LOW = re.compile(
    "loss|error|entropy|divergence|distance|perplexity|hinge|poisson|cosh|false_"
    r"|huber|brier|(^|_)(bce|cost|kld?|mae|mape|r?mse|msle|nll|epsilon|seconds)(_|$)"
)


def title(column: str) -> str:
    """A column's name in words: `eval_loss` is the held-out loss."""
    part, _, name = column.partition("_")
    return f"{_PARTS.get(part, part)} {name}".strip()


def column(name: str) -> str:
    """Returns the column of metrics.csv that a name means: `auc` is `eval_auc`."""
    return name if is_column(name) else f"eval_{name}"


def is_column(name: str) -> bool:
    return name.startswith(("eval_", "train_"))


def is_better_high(column: str) -> bool:
    """Goes by the name: an error, a loss or the like is better when it is low."""
    return not _BETTER_LOW.search(column.lower())


def say_direction(column: str) -> None:
    """Says which way a metric of the model's own is taken to be better."""
    if column not in COLUMNS and is_better_high(column):
        _log.warning(
            "%s counts as better when it is higher. If it is better when lower, put "
            "loss or error in the metric's name.",
            column,
        )


def unnumbered(names: Iterable[str], classes: Collection[str]) -> list[str]:
    """Returns the names that Keras's metrics would have in a new process.

    Keras calls the third `AUC()` that a process makes `auc_2`. `classes` are the names
    of the classes of metrics.
    """
    endings = tuple(name.lower().replace("_", "") for name in classes)
    stems = []
    for name in names:
        stem, _, number = name.rpartition("_")
        is_numbered = number.isdigit() and stem.replace("_", "").endswith(endings)
        stems.append(stem if is_numbered else name)
    counts = (stems[:place].count(stem) for place, stem in enumerate(stems))
    return [f"{s}_{n}" if n else s for s, n in zip(stems, counts, strict=True)]
