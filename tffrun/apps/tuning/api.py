"""Hyperparameter search from Python."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tffrun
from tffrun.apps.tuning import roles, space
from tffrun.apps.tuning import seeds as seed_lists
from tffrun.apps.tuning.result import Result
from tffrun.apps.tuning.search import Search


class Tuner:
    """Does what `tffrun-tune` does, and can search the architecture too.

    Args:
        hypermodel: A `keras_tuner.HyperModel`, or a function from `hp` to a model. A
            hyperparameter with the name of a setting, such as `client_lr`, sets it.
        search: For each setting to vary, a range such as `"log:0.001:1"` or
            `"linear:1:5"`, or a list of choices.
        oracle: `random`, `grid`, `bayesian` or `hyperband`.
        objective: The column of metrics.csv whose last value ranks the trials.
        trials: The most trials. By default 10, a whole grid or a sweep of Hyperband.
        parallel_trials: How many run at once, each in a process of its own.
        seeds: Train each trial once with each of these, and score it by the mean.
        **settings: Those of `tffrun.train`, which all trials share. `out` is the
            search's folder.

    Raises:
        tffrun.Error: For bad settings or a bad range.
    """

    def __init__(
        self,
        hypermodel: Any = None,
        *,
        search: Mapping[str, str | Iterable[Any]] | None = None,
        oracle: str = "random",
        objective: str = "eval_loss",
        trials: int | None = None,
        parallel_trials: int = 1,
        seeds: str | Iterable[int] | None = None,
        **settings: Any,
    ) -> None:
        self._search = Search(
            fixed=settings,
            dimensions=tuple(space.parse(*item) for item in (search or {}).items()),
            hypermodel=hypermodel,
            oracle=oracle,
            objective=objective,
            trials=trials,
            parallel_trials=parallel_trials,
            seeds=() if seeds is None else seed_lists.parse(seeds),
        )

    def search(
        self,
        cluster: tffrun.Cluster | Callable[[], tffrun.Cluster],
        *,
        timeout: float = 60,
    ) -> Result:
        """Runs the search, or resumes it, in the role that TF_CONFIG gives, if any.

        Args:
            cluster: The workers to train on, or a function that connects to them,
                which each tuner process calls.
            timeout: Seconds for which the chief and the tuners wait for each other.

        Raises:
            tffrun.Error: If the search cannot go on, or every trial failed.
        """
        if callable(cluster):
            pool = roles.Pool(cluster)
            return roles.play(
                self._search, lambda: contextlib.nullcontext(pool), timeout
            )
        with roles.Pool.of(cluster) as pool:
            return roles.play(
                self._search, lambda: contextlib.nullcontext(pool), timeout
            )
