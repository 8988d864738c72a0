"""Makes a federation of records that stay on the workers.

The driver learns about them only from the federated computations in this file, and from
what the workers report.
"""

import collections
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.apps.data.records import Records, column_name, listing
from tffrun.apps.training import driver_data, federation, feeding, shaping, sources
from tffrun.apps.training.encoding import counting, survey
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.encoding.labels import Surveyed
from tffrun.apps.training.encoding.values import Scale, given
from tffrun.apps.training.federation import (
    Batching,
    Clients,
    Cohort,
    Draw,
    Federation,
    Found,
    Pipeline,
)
from tffrun.apps.training.questions import Question
from tffrun.apps.training.settings import Settings
from tffrun.apps.training.site_reports import Reports

_log = logging.getLogger(__name__)


def find(data: Any, settings: Settings, host: feeding.Host) -> Found:
    """Takes what `Cluster.client_data` returns. `host` is for --eval_data."""
    _refuse_own_results(settings, data.holders.guarded)
    sources.read_options(settings).check(data.element_type_structure, "Workers' data")
    ignored = set(map(column_name, settings.ignore_columns))
    offered = {n: s for n, s in data.element_type_structure.items() if n not in ignored}
    shape = shaping.of(settings, {n: s.dtype == tf.string for n, s in offered.items()})
    settings, label = shape.settings.filled(partition="natural"), shape.label
    if settings.eval_data is None:
        settings = settings.filled(eval_fraction=federation.EVAL_FRACTION)

    question = Question(
        shape.parts,
        (settings.sequence_length or 0) * (settings.task == "next_token"),
        settings.tokens or "",
        settings.eval_fraction or 0,
        Draw.HOLD_OUT.seed(settings.seed),
    )
    context = data.holders.new_context()
    train, held_out = (
        _Part(
            data.preprocess(_selection(each, list(offered))),
            Reports(data.holders, each, settings),
            context,
        )
        for each in (question, dataclasses.replace(question, held_out=True))
    )
    specs = {
        name: tf.TensorSpec(spec.shape[1:], spec.dtype)
        for name, spec in train.data.element_type_structure.items()
    }
    test = None
    if settings.eval_data is not None:
        form = _form(offered, train, specs)
        test = shape.shaped(sources.read_held_out(settings, form, shape))
    sizes, held_out_sizes = train.reports.sizes(), held_out.reports.sizes()
    unlabelled = sum(data.sizes.values()) - sum(
        [*sizes.values(), *held_out_sizes.values()]
    )
    if unlabelled and settings.task != "next_token":
        _log.warning("Left out %d records that have no label.", unlabelled)
    test_fold = survey.fold_records(test) if test else held_out
    surveyed = Surveyed(specs, label, train, test_fold)

    def federate(settings: Settings, encoding: Encoding) -> Federation:
        supplier = feeding.Supplier(
            encoding, federation.batch_spec(encoding, specs), host
        )
        own_held_out = held_out.clients(encoding, held_out_sizes)
        if test:
            evaluated = supplier.pooled(driver_data.for_evaluation(test, settings))
        else:
            evaluated = _sample(own_held_out, settings)
        return Federation(
            settings=settings,
            encoding=encoding,
            specs=specs,
            batch_spec=supplier.batch_spec,
            train=train.clients(encoding, sizes),
            held_out=evaluated,
            held_out_by_client=own_held_out,
            folds=federation.folds(surveyed),
        )

    def digests(fitted: Encoding) -> dict[str, str]:
        return {
            "data": _digest(data.sizes, fitted),
            "eval_data": driver_data.digest(test),
        }

    return Found(settings, surveyed, len(sizes), digests, federate)


def _refuse_own_results(settings: Settings, guarded: list[str]) -> None:
    needs = {
        "--algorithm=local": settings.algorithm == "local",
        "--finetune_epochs": settings.finetune_epochs,
        "--eval_clients": settings.eval_clients,
    }
    for flag in filter(needs.get, needs) if guarded else ():
        raise errors.Error(
            f"{flag} needs each client's own result, and a guarded worker lets only "
            f"totals leave. These are guarded: {listing(guarded)}. Leave the flag out."
        )


def _sample(clients: Clients, settings: Settings) -> Clients:
    ids = sorted(federation.sample(clients.ids, settings.eval_sample, settings.seed))
    sizes = clients.sizes and {client: clients.sizes[client] for client in ids}
    return dataclasses.replace(clients, ids=ids, sizes=sizes)


def _form(
    offered: dict[str, tf.TensorSpec],
    fold: survey.Fold,
    specs: dict[str, tf.TensorSpec],
) -> Records:
    """No records, in the columns that the workers have."""
    texts = {name: spec for name, spec in specs.items() if spec.dtype == tf.string}
    known = survey.facts(fold, texts) if texts else {}
    form = {
        n: np.empty([0, *s.shape], s.dtype.as_numpy_dtype) for n, s in offered.items()
    }
    return Records(form, dates={n: None for n, each in known.items() if each.times})


def _selection(question: Question, names: list[str]) -> Pipeline:
    """The records that a question is about, as one batch a client."""

    def select(batch: survey.Batch) -> survey.Batch:
        batch, _, rows, _ = question.split({name: batch[name] for name in names})
        return collections.OrderedDict(
            (n, tf.gather(v, rows)) for n, v in batch.items()
        )

    return lambda records: records.batch(records.cardinality()).map(select)


def _batches(batching: Batching, largest: int, seed: int | None) -> Pipeline:
    """The same program for each round and cohort, so that one approval serves all."""

    def number(value: int) -> Any:
        return given(value, tf.int64)

    def batches(data: tf.data.Dataset) -> tf.data.Dataset:
        # A seed in the graph keeps the order the same when a worker restarts.
        full = dataclasses.replace(batching, is_empty=False)
        data = full.pipeline(largest, seed and number(seed), number)(data)
        if not batching.is_shuffled:
            return data
        return data.take(-tf.cast(given(not batching.is_empty, tf.bool), tf.int64))

    return batches


@dataclasses.dataclass(frozen=True)
class _Part:
    """The training or the held-out records, in one batch a client. It is a `Fold`."""

    data: Any
    reports: Reports
    context: Any

    def counts(self, values: counting.Values) -> counting.Counts:
        return self.reports.counts(values)

    def __call__(
        self, measure: Callable[[survey.Batch], Any], merge: Callable[[Any, Any], Any]
    ) -> Any:
        measure_client = self._at_client(measure)
        measurement = measure_client.type_signature.result
        add = tff.tensorflow.computation(merge, measurement, measurement)
        report = tff.tensorflow.computation(lambda total: total, measurement)

        @tff.tensorflow.computation
        def zero() -> Any:
            # The default hides that the batch is empty, so lengths stay unknown.
            return measure(
                {
                    name: tf.compat.v1.placeholder_with_default(
                        tf.zeros([0, *spec.shape[1:]], spec.dtype), spec.shape
                    )
                    for name, spec in self.data.element_type_structure.items()
                }
            )

        return self._run(
            lambda datasets: tff.federated_aggregate(
                tff.federated_map(measure_client, datasets), zero(), add, add, report
            )
        )

    def clients(self, encoding: Encoding, sizes: dict[str, int]) -> Clients:
        encoded = self.data.preprocess(lambda data: data.map(encoding.encode).unbatch())

        def fetch(ids: Sequence[str], batching: Batching, seed: int | None) -> Cohort:
            largest = max((sizes[client] for client in ids), default=1)
            batched = encoded.preprocess(_batches(batching, largest, seed))
            datasets = [batched.create_tf_dataset_for_client(client) for client in ids]
            return Cohort({client: sizes[client] for client in ids}, datasets)

        return Clients(list(sizes), sizes, fetch)

    @property
    def _dataset_type(self) -> tff.SequenceType:
        element = self.data.element_type_structure
        return tff.SequenceType(tff.types.tensorflow_to_type(element))

    def _at_client(self, measure: Callable[[survey.Batch], Any]) -> tff.Computation:
        return tff.tensorflow.computation(
            lambda dataset: measure(dataset.get_single_element()), self._dataset_type
        )

    def _run(self, body: Callable[[Any], Any]) -> Any:
        parameter = tff.FederatedType(self._dataset_type, tff.CLIENTS)
        handles = map(self.data.create_tf_dataset_for_client, self.data.client_ids)
        computation = tff.federated_computation(body, parameter)
        with tff.framework.get_context_stack().install(self.context):
            return computation(list(handles))


def _digest(sizes: dict[str, int], fitted: Encoding) -> str:
    """Moments are rounded, because their last bits depend on the number of workers."""
    scales = [*fitted.numbers.values(), fitted.target.label_scale]
    scales += [array.scale for array in fitted.arrays.values()]
    scales += [Scale(time.mean, time.deviation) for time in fitted.times.values()]
    # Adding the deviation keeps a mean near 0 from being all rounding error.
    moments = [np.float32(np.abs(s.mean) + s.deviation) for s in scales if s]
    return federation.digest(
        [
            sorted(sizes.items()),
            fitted.target.classes,
            fitted.categories,
            *moments,
            *fitted.texts.values(),
        ]
    )
