"""The metrics that a run can report, and which way each is better."""

NAMES = (
    *("loss", "accuracy", "mae", "auc", "pr_auc", "precision", "recall", "f1"),
    *("balanced_accuracy", "top5", "rmse", "r2"),
)
# Those of metrics.csv, the held-out ones first.
COLUMNS = tuple(f"{part}_{name}" for part in ("eval", "train") for name in NAMES)

_PARTS = {"eval": "held-out", "finetuned": "fine-tuned held-out"}
_BETTER_LOW = ("loss", "mae", "rmse", "epsilon", "seconds")


def title(column: str) -> str:
    """A column's name in words: `eval_loss` is the held-out loss."""
    part, _, name = column.partition("_")
    return f"{_PARTS.get(part, part)} {name}"


def is_better_high(column: str) -> bool:
    """Takes a column of metrics.csv, such as `eval_pr_auc`, or one of `NAMES`."""
    return column.removeprefix("eval_").removeprefix("train_") not in _BETTER_LOW
