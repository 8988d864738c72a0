"""A training job from end to end: data, model, cluster, rounds."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tffrun
from tffrun.apps.data.records import Source
from tffrun.apps.data.stored import StoredSource
from tffrun.apps.progress import reporting
from tffrun.apps.training import metric_names, run_folder, sources, user_code
from tffrun.apps.training.profile import Profile
from tffrun.apps.training.settings import Settings, refuse_unknown
from tffrun.launch import connect, startup

if TYPE_CHECKING:
    import tensorflow as tf

    from tffrun.apps.training.recipe import Recipe

_log = logging.getLogger(__name__)

_Workers = tffrun.Cluster | connect.ContextOnly
_BUILDING = "building the model"
_READING = "reading and surveying the data"


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run. Printing it gives a summary.

    Attributes:
        out: The run folder.
        history: The rows of metrics.csv, without their empty cells.
        model: The last round's model, which takes raw records. It is None after local
            training.
    """

    out: Path
    history: list[dict[str, float]] = dataclasses.field(repr=False)
    model: "tf.keras.Model"
    _notes: Sequence[str] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        last = self.history[-1]
        part = "eval" if any(name.startswith("eval_") for name in last) else "train"
        columns = [f"{part}_{name}" for name in (*metric_names.NAMES[1:], "loss")]
        figures = [
            f"{metric_names.title(c)} {last[c]:.4g}" for c in columns if c in last
        ]
        headline = (
            f"Round {last['round']}: {', '.join(figures)}. Results are in {self.out}"
        )
        return "\n".join([*self._notes, headline])


def train(
    cluster: tffrun.Cluster | None = None,
    *,
    progress: bool = True,
    profile: bool = False,
    on_round: Callable[[dict[str, float]], Any] | None = None,
    **settings: Any,
) -> Result:
    """Does what `tffrun-train` does. Called again with the same `out`, it resumes.

    Args:
        cluster: Where to train. By default the cluster that is open on this thread, or
            else a local worker that is started for the call.
        progress: Whether to show a progress bar.
        profile: Whether to print where the time went, and the likeliest remedy.
        on_round: Gets each new row of the history. If it returns True, the run stops
            there and writes its results.
        **settings: The command's flags, by the same names. `data` and `model` can
            also be the functions themselves.

    Raises:
        tffrun.Error: For bad settings, data or model, and when the run cannot go on.
    """
    refuse_unknown(settings)
    opener = contextlib.nullcontext(cluster) if cluster else _default_cluster()
    return run(
        Settings(**settings),
        lambda: opener,
        progress=progress,
        profile=profile,
        on_round=on_round,
    )


def run(
    settings: Settings,
    open_cluster: Callable[[], contextlib.AbstractContextManager[_Workers]],
    *,
    progress: bool,
    profile: bool = False,
    on_round: Callable[[dict[str, float]], Any] | None = None,
) -> Result:
    """Reads the user's data before all else, so that bad data fails at once.

    A well-known set needs TensorFlow, which the cluster loads while its workers start.
    """
    out = Path(settings.out or run_folder.default_path(settings)).expanduser()
    settings = run_folder.as_begun(out, settings).with_defaults().filled(out=out)
    times = Profile()

    def read() -> Source | StoredSource:
        if user_code.is_function(settings.data):
            with times.stage("starting"):
                startup.load_driver()
        with times.stage(_READING), reporting("Reading the data", enabled=progress):
            return sources.read(settings)

    source = read() if sources.is_the_users(settings.data) else None
    with contextlib.ExitStack() as stack:
        with times.stage("starting"):
            cluster = stack.enter_context(open_cluster())
            import tensorflow_federated as tff

            stack.enter_context(
                tff.framework.get_context_stack().install(cluster.context)
            )
        if source is None and settings.data != "workers":
            source = read()
        from tffrun.apps.training import preparing

        with times.stage(_READING), reporting("Surveying the data", enabled=progress):
            found, fitted = preparing.survey(source, settings, cluster)
        del source
        with times.stage(_BUILDING), reporting("Building the model", enabled=progress):
            recipe, digests = preparing.recipe(found, fitted, out)
        preparing.describe(recipe.data)
        timings = cluster.timings if profile else list
        result = _train(recipe, digests, out, times, timings, progress, on_round)
    if profile:
        print(times)
    return result


@contextlib.contextmanager
def _default_cluster() -> Iterator[_Workers]:
    if cluster := connect.current_cluster():
        yield cluster
    else:
        with tffrun.local() as cluster:
            yield cluster


def _train(
    recipe: "Recipe",
    digests: dict[str, str],
    out: Path,
    times: Profile,
    timings: Callable[[], list],
    progress: bool,
    on_round: Callable[[dict[str, float]], Any] | None,
) -> Result:
    from tffrun.apps.training import alone, learner, privacy, results, rounds

    settings, notes = recipe.settings, []
    with contextlib.ExitStack() as stack:
        with times.stage(_BUILDING):
            is_local = settings.algorithm == "local"
            trainer = alone.Alone(recipe) if is_local else learner.Federated(recipe)
            writer = results.Results(recipe)
            folder = stack.enter_context(run_folder.claim(out, settings, digests))
            folder.write_json(run_folder.ENCODING, recipe.data.encoding.to_json())
            run = rounds.Run(recipe, trainer, folder, times, timings)

        def publish() -> Any:
            with times.stage("writing the model and the plot"):
                return writer.publish(folder, run, trainer.weights(run.reached.state))

        if run.remaining:
            writer.withdraw(folder, run.reached.rounds)
        try:
            run.finish(progress, on_round)
        except learner.Diverged:
            if run.history:
                publish()
            raise
        try:
            if settings.scores_clients:
                with times.stage("evaluating each client"):
                    weights = trainer.weights(run.reached.state)
                    notes = writer.score_clients(folder, weights, progress)
        finally:
            model = publish()
    if settings.dp_noise_multiplier:
        _log.warning("%s", privacy.Budget(settings).statement(len(run.history)))
    return Result(out, run.history, model, [*writer.notes(run), *notes])
