"""A training job from end to end: data, model, cluster, rounds."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tffrun
from tffrun.apps.data.records import Source, listing
from tffrun.apps.data.stored import StoredSource
from tffrun.apps.progress import reporting
from tffrun.apps.training import run_folder, sources, user_code
from tffrun.apps.training.profile import Profile
from tffrun.apps.training.settings import Settings, refuse_unknown
from tffrun.launch import connect, startup

if TYPE_CHECKING:
    import tensorflow as tf

    from tffrun.apps.training.federation import Federation
    from tffrun.apps.training.predictor import Predictor

_log = logging.getLogger(__name__)

_Workers = tffrun.Cluster | connect.ContextOnly
_READING = "reading and surveying the data"


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run. Printing it gives a summary.

    Attributes:
        out: The run folder.
        history: The rows of metrics.csv, without their empty cells.
        model: The trained model, which takes raw records.
    """

    out: Path
    history: list[dict[str, float]] = dataclasses.field(repr=False)
    model: "tf.keras.Model"

    def __str__(self) -> str:
        last = self.history[-1]
        part, title = (
            ("eval", "held-out") if "eval_loss" in last else ("train", "train")
        )
        figures = [
            f"{title} {name} {last[f'{part}_{name}']:.4g}"
            for name in ("accuracy", "mae", "loss")
            if f"{part}_{name}" in last
        ]
        return f"Round {last['round']}: {', '.join(figures)}. Results are in {self.out}"


def train(
    cluster: tffrun.Cluster | None = None,
    *,
    progress: bool = True,
    profile: bool = False,
    **settings: Any,
) -> Result:
    """Does what `tffrun-train` does. Called again with the same `out`, it resumes.

    Args:
        cluster: Where to train. By default the cluster that is open on this thread, or
            else a local worker that is started for the call.
        progress: Whether to show a progress bar.
        profile: Whether to print where the time went, and the likeliest remedy.
        **settings: The command's flags, by the same names. `data` and `model` can
            also be the functions themselves.

    Raises:
        tffrun.Error: For bad settings, data or model, and when the run cannot go on.
    """
    refuse_unknown(settings)
    opener = contextlib.nullcontext(cluster) if cluster else _default_cluster()
    return run(Settings(**settings), lambda: opener, progress=progress, profile=profile)


def run(
    settings: Settings,
    open_cluster: Callable[[], contextlib.AbstractContextManager[_Workers]],
    *,
    progress: bool,
    profile: bool = False,
) -> Result:
    """Reads the user's data before all else, so that bad data fails at once.

    A well-known set needs TensorFlow, which the cluster loads while its workers start.
    """
    out = Path(settings.out or run_folder.default_path(settings)).expanduser()
    settings = run_folder.with_samples_of(out, settings.with_defaults().filled(out=out))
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
        with times.stage(_READING), reporting("Surveying the data", enabled=progress):
            data = federate(source, settings, cluster)
        del source
        _describe(data)
        result = _train(
            data, out, times, cluster.timings if profile else list, progress
        )
    if profile:
        print(times)
    return result


def federate(
    source: Source | StoredSource | None,
    settings: Settings,
    cluster: _Workers | None = None,
) -> "Federation":
    """Without a cluster, the clients' datasets are plain ones."""
    from tffrun.apps.training import driver_data, sampled_data, worker_data

    host = cluster.client_data if cluster else lambda data: data
    if isinstance(source, StoredSource):
        return sampled_data.federate(source, settings, host)
    if source is not None:
        return driver_data.federate(source, settings, host)
    assert cluster
    return worker_data.federate(cluster.client_data(), settings, host)


@contextlib.contextmanager
def _default_cluster() -> Iterator[_Workers]:
    if cluster := connect.current_cluster():
        yield cluster
    else:
        with tffrun.local() as cluster:
            yield cluster


def _train(
    data: "Federation",
    out: Path,
    times: Profile,
    timings: Callable[[], list],
    progress: bool,
) -> Result:
    from tffrun.apps.training import learner, rounds

    with contextlib.ExitStack() as stack:
        with times.stage("building the model"):
            model, digests = _predictor(data)
            folder = stack.enter_context(run_folder.claim(out, data.settings, digests))
            trainer = learner.Learner(data, model)
            training = rounds.Run(trainer, folder, times, timings)
        trained = training.finish(progress)
    if trainer.budget:
        _log.warning("%s", trainer.budget.statement(data.settings.rounds))
    return Result(out, training.history, trained)


def _predictor(data: "Federation") -> tuple["Predictor", dict[str, str]]:
    """The checked model, and the digests of it and of the data."""
    from tffrun.apps.training import federation, networks, predictor, ranges

    settings = data.settings
    encoding = data.encoding
    network = networks.load(
        settings.model,
        encoding.input_shape,
        len(encoding.classes) if encoding.classes else 1,
        federation.Draw.WEIGHTS.seed(settings.seed),
    )
    identity = networks.identity(settings.model, network)
    digests = data.digests | {"model": federation.digest(identity)}
    model = predictor.Predictor(network, encoding, data.batch_spec)
    ranges.check(data, model)
    return model, digests


def _describe(data: "Federation") -> None:
    encoding, settings = data.encoding, data.settings
    clients = f"{len(data.train.ids)} clients ({settings.partition})"
    held_out = f"{sum((data.held_out.sizes or {}).values())} held out"
    if settings.eval_sample:
        held_out += f" in a sample of up to {settings.eval_sample} clients"
    if data.train.sizes is None:
        _log.info(
            "%s, whose records are read as rounds need them, and %s. The encoding is "
            "fitted on a sample of %d clients.",
            clients,
            held_out,
            min(settings.survey_clients or 0, len(data.train.ids)),
        )
    else:
        records = sum(data.train.sizes.values())
        _log.info("%d records in %s, and %s.", records, clients, held_out)
    target = f"one of {listing(encoding.classes)}" if encoding.classes else "a number"
    kinds = {"numbers": [*encoding.numbers], "categories": [*encoding.categories]}
    features = [
        f"the {kind} {listing(names)}" for kind, names in kinds.items() if names
    ]
    if encoding.array:
        features = [f"{encoding.array.name!r} of shape {encoding.input_shape}"]
    _log.info(
        "Predicting %r, %s, from %s.", encoding.label, target, " and ".join(features)
    )
