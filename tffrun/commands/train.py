"""Trains a Keras model by federated learning, and writes a run folder.

With no flags it starts a worker here and learns scikit-learn's digits.
Run the same command again to resume.

  tffrun-train --data=visits.csv --label_column=outcome --client_column=clinic
  tffrun-train --data=fashion_mnist --model=cnn --workers=gpu1:8000,gpu2:8000
"""

import functools

from absl import flags

from tffrun.commands import cluster_flags, entry, train_flags


def main() -> None:
    flag_values = flags.FlagValues()
    train_flags.define(flag_values)
    flags.DEFINE_bool(
        "profile",
        False,
        "At the end, print where the time went, and the likeliest remedy.",
        flag_values=flag_values,
    )
    flags.DEFINE_bool(
        "dry_run",
        False,
        "Only print the clients, splits, columns and label that the run would use.",
        flag_values=flag_values,
    )
    with entry.subject(flag_values, "Workers"):
        cluster_flags.define(flag_values)
    entry.run(lambda _: _train(flag_values), flag_values, __doc__)


def _train(flag_values: flags.FlagValues) -> None:
    settings = train_flags.settings(flag_values)
    from tffrun.apps.training import job

    open_cluster = functools.partial(cluster_flags.open_cluster, flag_values)
    if flag_values.dry_run:
        print(job.rehearse(settings, open_cluster, progress=True))
    else:
        print(
            job.run(settings, open_cluster, progress=True, profile=flag_values.profile)
        )
