"""Compares runs. Those that differ only in their seed are averaged as a group.

Usage: tffrun-compare RUN... [--metric=NAME] [--target=X] [--out=DIR]

A RUN is the folder of a run or of a search, or a folder that holds some.

  tffrun-compare runs/fedavg-* runs/fedprox-* --target=0.9 --out=figures
"""

from absl import flags

from tffrun.apps.comparing import job
from tffrun.commands import entry


def main() -> None:
    values = flags.FlagValues()
    flags.DEFINE_string(
        "metric",
        None,
        "The column of metrics.csv for --target and the plot. By default "
        "eval_accuracy, or eval_mae for regression.",
        flag_values=values,
    )
    flags.DEFINE_float(
        "target",
        None,
        "Count the rounds until the metric is at least this good.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "out",
        None,
        "A folder in which to write comparison.csv and comparison.png.",
        flag_values=values,
    )

    def compare(paths: list[str]) -> None:
        print(
            job.compare(
                paths, metric=values.metric, target=values.target, out=values.out
            )
        )

    entry.run(compare, values, __doc__, takes_paths=True)
