"""A training job from end to end: data, model, cluster, rounds."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tffrun
from tffrun import errors
from tffrun.apps import well_known
from tffrun.apps.training import population
from tffrun.apps.training.flags import refuse_unknown
from tffrun.apps.training.profile import Profile
from tffrun.apps.training.settings import DEFAULTS, Settings
from tffrun.launch import connect, startup
from tffrun.launch.progress import reporting
from tffrun.modeling import metric_names, user_code
from tffrun.records.options import Column
from tffrun.records.stores import Data
from tffrun.runs.run_folder import Record, RunFolder

if TYPE_CHECKING:
    from tffrun.apps.training.client_work import ClientWork
    from tffrun.runs.seen_clients import SeenClients
    from tffrun.runs.seen_sites import SeenSites

_log = logging.getLogger(__name__)

_Workers = tffrun.Cluster | connect.ContextOnly
_Opener = Callable[[], contextlib.AbstractContextManager[_Workers]]
_BUILDING = "building the model"
_READING = "reading and surveying the data"


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run. Printing it gives a summary.

    Attributes:
        out: The run folder.
        history: The rows of metrics.csv, without their empty cells. All are numbers,
            but for the names of sites in a run with a quorum.
        model: The last round's model, which takes raw records. It is of the network's
            version of Keras, and None after local training.
    """

    out: Path
    history: list[dict[str, float]] = dataclasses.field(repr=False)
    model: Any
    _notes: Sequence[str] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        last = self.history[-1]
        part = "eval" if any(name.startswith("eval_") for name in last) else "train"
        columns = [name for name in last if name.startswith(f"{part}_")]
        columns = columns or [name for name in last if name == "epsilon"]
        columns.sort(key=lambda name: name == f"{part}_loss")
        figures = [f"{metric_names.title(c)} {last[c]:.4g}" for c in columns]
        headline = (
            f"Round {last['round']}: {', '.join(figures)}. Results are in {self.out}"
        )
        return "\n".join([*self._notes, headline])


@dataclasses.dataclass(frozen=True)
class DryRun:
    """What a run would train on. Printing it lists the clients and the columns.

    Attributes:
        settings: Each flag, with the value that the run would use.
        encoding: What the run would write to encoding.json.
    """

    settings: dict[str, Any] = dataclasses.field(repr=False)
    encoding: dict[str, Any] = dataclasses.field(repr=False)
    _text: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self._text


def train(
    cluster: tffrun.Cluster | None = None,
    *,
    progress: bool = True,
    profile: bool = False,
    dry_run: bool = False,
    on_round: Callable[[dict[str, float]], Any] | None = None,
    **settings: Any,
) -> Result | DryRun:
    """Does what `tffrun-train` does. Called again with the same `out`, it resumes.

    Args:
        cluster: Where to train. By default the cluster that is open on this thread, or
            else a local worker that is started for the call.
        progress: Whether to show a progress bar.
        profile: Whether to print where the time went, and the likeliest remedy.
        dry_run: Whether only to print what the run would train on.
        on_round: Gets each new row of the history. If it returns True, the run stops
            there and writes its results.
        **settings: The command's flags, by the same names. Where a flag names a
            function, it can be that function. `model`, `loss`, `metrics` and
            `aggregator` can be objects of Keras's or TFF's, and `data` and `eval_data`
            a DataFrame, arrays `(x, y)` or a `ClientData`.

    Raises:
        tffrun.Error: For bad settings, data or model, and when the run cannot go on.
    """
    refuse_unknown(settings)
    opener = contextlib.nullcontext(cluster) if cluster else _default_cluster()
    if dry_run:
        print(plan := rehearse(Settings(**settings), lambda: opener, progress=progress))
        return plan
    return run(
        Settings(**settings),
        lambda: opener,
        progress=progress,
        profile=profile,
        on_round=on_round,
    )


def run(
    settings: Settings,
    open_cluster: _Opener,
    *,
    progress: bool,
    profile: bool = False,
    on_round: Callable[[dict[str, float]], Any] | None = None,
    delivers: bool = True,
) -> Result:
    """With `delivers`, any sites get the finished model."""
    times = Profile()
    with _prepared(settings, open_cluster, times, progress) as (cluster, job):
        from tffrun.apps.training import describing

        for line in describing.summary(job.work.data):
            _log.info("%s", line)
        timings = cluster.timings if profile else list
        result = _train(job, times, timings, progress, on_round, delivers)
    if profile:
        print(times)
    return result


def rehearse(settings: Settings, open_cluster: _Opener, *, progress: bool) -> DryRun:
    """Does all that comes before the first round. Only sites' data needs workers."""
    opener = open_cluster if settings.data == "workers" else None
    with _prepared(settings, opener, Profile(), progress) as (_, job):
        from tffrun.apps.training import describing

        text = describing.plan(job.work.data)
        return DryRun(job.record.settings, job.record.encoding or {}, text)


@dataclasses.dataclass(frozen=True)
class _Job:
    work: "ClientWork"
    record: Record
    folder: RunFolder
    seen: "SeenClients | SeenSites | None"


@contextlib.contextmanager
def _prepared(
    settings: Settings, open_cluster: _Opener | None, times: Profile, progress: bool
) -> Iterator[tuple[Any, _Job]]:
    """Reads the user's data before all else, so that bad data fails at once.

    A well-known set needs TensorFlow, which the cluster loads while its workers start.
    """

    def read(settings: Settings, begun: Record | None) -> Data:
        stored = (begun.encoding or {}).get("schema", {}) if begun else {}
        if user_code.is_function(settings.data):
            with times.stage("starting"):
                startup.load_driver()
        with times.stage(_READING), reporting("Reading the data", enabled=progress):
            return population.read(
                settings, {n: Column(**c) for n, c in stored.items()}
            )

    data, content = None, ""
    if settings.out is None and isinstance(settings.data, user_code.Given):
        data = read(settings.with_defaults(), None)
        content = population.content_of(data)
    out = Path(settings.out or settings.default_out(content)).expanduser()
    folder = RunFolder(out, DEFAULTS)
    begun = folder.under_way()
    settings = settings.as_begun(begun).with_defaults().filled(out=out)
    if data is None and settings.data not in ("workers", *well_known.NAMES):
        data = read(settings, begun)

    with contextlib.ExitStack() as stack:
        with times.stage("starting"):
            cluster = stack.enter_context(open_cluster()) if open_cluster else None
            startup.load_driver()
            import tensorflow_federated as tff

            from tffrun.apps.training import preparing
            from tffrun.apps.training.sites import consortium, surveying

            if cluster:
                stack.enter_context(
                    tff.framework.get_context_stack().install(cluster.context)
                )
        if data is None and settings.data != "workers":
            data = read(settings, begun)

        answers = surveying.Answers()

        def survey_and_build(offers: Any = None) -> _Job:
            nonlocal data
            with (
                times.stage(_READING),
                reporting("Surveying the data", enabled=progress),
            ):
                clients = preparing.population_of(
                    data, settings, cluster, offers, answers
                )
                encoding = preparing.encoding_for(clients, begun)
            data = None  # It may be large.
            with (
                times.stage(_BUILDING),
                reporting("Building the model", enabled=progress),
            ):
                work, record = preparing.prepare(clients, encoding, folder, begun)
            return _Job(work, record, folder, clients.seen)

        if cluster and settings.data == "workers":
            job = consortium.before_round_1(
                cluster.holders(), settings, survey_and_build
            )
        else:
            job = survey_and_build()
        yield cluster, job


@contextlib.contextmanager
def _default_cluster() -> Iterator[_Workers]:
    if cluster := connect.current_cluster():
        yield cluster
    else:
        with tffrun.local() as cluster:
            yield cluster


def _train(
    job: _Job,
    times: Profile,
    timings: Callable[[], list],
    progress: bool,
    on_round: Callable[[dict[str, float]], Any] | None,
    delivers: bool,
) -> Result:
    from tffrun.apps.training import (
        client_scores,
        learner,
        local_training,
        results,
        rounds,
    )
    from tffrun.apps.training.private.budget import Budget

    work, folder = job.work, job.folder
    settings, notes = work.settings, []
    budget = Budget(settings, folder.ledger) if settings.is_private else None
    with contextlib.ExitStack() as stack:
        with times.stage(_BUILDING):
            is_local = settings.algorithm == "local"
            trainer = (
                local_training.LocalTraining(work)
                if is_local
                else learner.Federated(work, folder.checkpoints, budget)
            )
            writer = results.Results(work)
            stack.enter_context(folder.claim(job.record))
            run = rounds.Run(work, trainer, folder, times, job.seen, timings)
            if budget and run.history:
                budget.resume(len(run.history))
            elif budget:
                budget.begin(work.data.encoding)

        def publish() -> Any:
            if budget:
                has_scores = bool(work.data.held_out.ids)
                _log.warning("%s", budget.statement(has_scores=has_scores))
            with times.stage("writing the model and the plot"):
                return writer.publish(folder, run, trainer.weights(run.reached.state))

        if run.remaining:
            work.data.check_affords(run.remaining)
            writer.withdraw(folder, run.reached.rounds)
        try:
            run.finish(progress, on_round)
        except errors.Error:  # It leaves the last good model.
            if run.history:
                publish()
            raise
        try:
            if settings.scores_clients:
                with times.stage("evaluating each client"):
                    weights = trainer.weights(run.reached.state)
                    notes = client_scores.write(
                        work, folder.path, weights, shows_progress=progress
                    )
        finally:
            model = publish()
        if delivers and not is_local:
            notes += work.data.deliver(folder, work.scoring.scores, run.reached.rounds)
    return Result(folder.path, run.history, model, [*writer.notes(run), *notes])
