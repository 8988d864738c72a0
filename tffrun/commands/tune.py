"""Searches for the settings with which tffrun-train does best.

It takes tffrun-train's flags, and a range for each setting to vary. Run the same
command again to resume, or with more --trials to go on.

  tffrun-tune --search=client_lr=log:0.001:1 --search=batch_size=choice:10,20,50
  tffrun-tune --oracle=grid --search=algorithm=choice:fedavg,fedprox --seeds=1,2,3
  tffrun-tune --data=fashion_mnist --model=cnn --search=client_lr=log:0.001:1 \\
      --oracle=hyperband --rounds=81 --parallel_trials=4 --workers=gpu1:8000,gpu2:8000
"""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

from absl import flags

from tffrun import errors
from tffrun.apps.training.flags import RULES
from tffrun.apps.tuning import result, roles, seeds, space
from tffrun.apps.tuning.search import ORACLES, Search
from tffrun.commands import cluster_flags, entry, train_flags


def main() -> None:
    flag_values = flags.FlagValues()
    with entry.subject(flag_values, "The search"):
        _define(flag_values)
    train_flags.define(flag_values)
    flag_values["out"].help = "The search's folder. By default one under runs/."
    with entry.subject(flag_values, "Workers"):
        cluster_flags.define(flag_values)
    entry.run(lambda _: _tune(flag_values), flag_values, __doc__)


def _define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string(
        "search",
        [],
        "A setting to vary: NAME=log:LOW:HIGH, NAME=linear:LOW:HIGH or "
        "NAME=choice:A,B,C",
        flag_values=values,
    )
    flags.DEFINE_enum(
        "oracle",
        Search.oracle,
        ORACLES,
        "How to choose the settings. A grid tries every combination of the choices. "
        "Hyperband gives a trial up to --rounds.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "objective",
        Search.objective,
        "The column of metrics.csv whose last value ranks the trials.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "seeds",
        None,
        "Train each trial once with each of these seeds, such as 1,2,3, and score it "
        "by the mean.",
        flag_values=values,
    )
    flags.DEFINE_integer(
        "trials",
        Search.trials,
        "The most trials. By default 10, a whole grid or a sweep of Hyperband.",
        flag_values=values,
    )
    flags.DEFINE_integer(
        "parallel_trials",
        Search.parallel_trials,
        "Trials at once, each in a process of its own, over the same workers.",
        flag_values=values,
    )


def _tune(values: flags.FlagValues) -> None:
    search = Search(
        fixed={name: values[name].value for name in RULES if values[name].present},
        dimensions=tuple(map(_dimension, values.search)),
        oracle=values.oracle,
        objective=values.objective,
        trials=values.trials,
        parallel_trials=values.parallel_trials,
        seeds=() if values.seeds is None else seeds.parse(values.seeds),
    )

    found = roles.play(search, functools.partial(_open_pool, values), values.timeout)
    if search.seeds:
        print(result.table(found, search.objective), end="\n\n")
    print(found)


def _dimension(text: str) -> space.Dimension:
    name, equals, spec = text.partition("=")
    if not equals:
        raise errors.Error(
            f"--search={text} must be NAME=RANGE, such as client_lr=log:0.001:1."
        )
    return space.parse(name.strip(), spec)


@contextlib.contextmanager
def _open_pool(values: flags.FlagValues) -> Iterator[roles.Pool]:
    """Starts local workers here, once. Tuners connect to others by the same flags."""
    roles.refuse_quorum(values.quorum)
    if cluster_flags.owns_workers(values):
        with (
            cluster_flags.open_cluster(values) as cluster,
            roles.Pool.of(cluster) as pool,
        ):
            yield pool
    else:
        # Tuners get the flags by pickle, which `FlagValues` refuses.
        copy: Any = types.SimpleNamespace(**values.flag_values_dict())
        yield roles.Pool(functools.partial(cluster_flags.open_cluster, copy))
