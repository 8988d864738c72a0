"""A training job from end to end: data, model, cluster, rounds."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tffrun
from tffrun import errors
from tffrun.apps.data.records import Source, listing
from tffrun.apps.progress import reporting
from tffrun.apps.training import sources
from tffrun.apps.training.settings import Settings, refuse_unknown
from tffrun.launch import connect

if TYPE_CHECKING:
    import tensorflow as tf

    from tffrun.apps.training.federation import Federation

_log = logging.getLogger(__name__)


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
    cluster: tffrun.Cluster | None = None, *, progress: bool = True, **settings: Any
) -> Result:
    """Does what `tffrun-train` does. Called again with the same `out`, it resumes.

    Args:
        cluster: Where to train. By default the cluster that is open on this thread, or
            else a local worker that is started for the call.
        progress: Whether to show a progress bar.
        **settings: The command's flags, by the same names. `data` and `model` can
            also be the functions themselves.

    Raises:
        tffrun.Error: For bad settings, data or model, and when the run cannot go on.
    """
    refuse_unknown(settings)
    opener = contextlib.nullcontext(cluster) if cluster else _default_cluster()
    return run(Settings(**settings), lambda: opener, progress=progress)


def run(
    settings: Settings,
    open_cluster: Callable[
        [], contextlib.AbstractContextManager[tffrun.Cluster | None]
    ],
    *,
    progress: bool,
) -> Result:
    """Reads the user's data before all else, so that bad data fails at once.

    A well-known set needs TensorFlow, which the cluster loads while its workers start.
    """

    def read() -> Source:
        with reporting("Reading the data", enabled=progress):
            return sources.read(settings)

    source = read() if sources.is_the_users(settings.data) else None
    with open_cluster() as cluster:
        import tensorflow_federated as tff

        stack = tff.framework.get_context_stack()
        with stack.install(cluster.context if cluster else stack.current):
            if source is None and settings.data != "workers":
                source = read()
            return _run_on(cluster, source, settings, progress)


@contextlib.contextmanager
def _default_cluster() -> Iterator[tffrun.Cluster | None]:
    """Yields None if a cluster is the default context already."""
    if connect.is_connected():
        yield None
    else:
        with tffrun.local() as cluster:
            yield cluster


def _run_on(
    cluster: tffrun.Cluster | None,
    source: Source | None,
    settings: Settings,
    progress: bool,
) -> Result:
    from tffrun.apps.training import (
        driver_data,
        federation,
        learner,
        networks,
        predictor,
        ranges,
        rounds,
        run_folder,
        worker_data,
    )

    out = Path(settings.out or run_folder.default_path(settings)).expanduser()
    settings = settings.with_defaults().filled(out=out)
    if source is not None:
        data = driver_data.federate(source, settings)
    elif cluster:
        data = worker_data.federate(cluster.client_data(), settings)
    else:
        raise errors.Error("For data='workers', pass the cluster that holds the data.")
    _describe(data)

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
    with run_folder.claim(out, data.settings, digests) as folder:
        trainer = learner.Learner(data, model)
        training = rounds.Run(trainer, folder)
        trained = training.finish(progress)
    if trainer.budget:
        _log.warning("%s", trainer.budget.statement(settings.rounds))
    return Result(out, training.history, trained)


def _describe(data: "Federation") -> None:
    encoding = data.encoding
    _log.info(
        "%d records in %d clients (%s), and %d held out.",
        sum(data.train.sizes.values()),
        len(data.train.sizes),
        data.settings.partition,
        sum(data.held_out.sizes.values()),
    )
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
