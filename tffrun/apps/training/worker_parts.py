"""The training or the held-out records on workers, and the computations on them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tffrun.apps.training.encoding import counting, survey
from tffrun.apps.training.encoding.encoding import Encoding, Withheld
from tffrun.apps.training.encoding.values import given
from tffrun.apps.training.federation import Batching, Clients, Cohort, Pipeline
from tffrun.apps.training.questions import Question
from tffrun.apps.training.site_reports import Reports


@dataclasses.dataclass(frozen=True)
class Part:
    """The records that `reports` are about, in one batch a client. It is a `Fold`.

    Attributes:
        homes: By client, the workers' data as it is selected for that client's site.
    """

    homes: dict[str, Any]
    reports: Reports
    context: Any

    @classmethod
    def of(
        cls,
        data: Any,
        names: list[str],
        withheld: list[Withheld],
        reports: Reports,
        context: Any,
    ) -> "Part":
        @functools.cache
        def selected(emptied: tuple[str, ...]) -> Any:
            return data.preprocess(_selection(reports.question, names, emptied))

        emptied = {c: tuple(site.columns) for site in withheld for c in site.clients}
        homes = {c: selected(emptied.get(c, ())) for c in data.client_ids}
        return cls(homes, reports, context)

    @property
    def batch_specs(self) -> dict[str, tf.TensorSpec]:
        return next(iter(self.homes.values())).element_type_structure

    def among(self, clients: Collection[str]) -> "Part":
        """Its folds are over these alone. Every worker still reports."""
        homes = {client: self.homes[client] for client in sorted(clients)}
        return dataclasses.replace(self, homes=homes)

    def sizes(self) -> dict[str, int]:
        """Of the clients that have any records, by sorted id."""
        return {c: size for c, size in sorted(self.reports.sizes.items()) if size}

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
                    for name, spec in self.batch_specs.items()
                }
            )

        return self._run(
            lambda datasets: tff.federated_aggregate(
                tff.federated_map(measure_client, datasets), zero(), add, add, report
            )
        )

    def clients(self, encoding: Encoding, sizes: dict[str, int]) -> Clients:
        encoded = _preprocessed(self.homes, lambda d: d.map(encoding.encode).unbatch())

        def fetch(ids: Sequence[str], batching: Batching, seed: int | None) -> Cohort:
            largest = max((sizes[client] for client in ids), default=1)
            chosen = {client: encoded[client] for client in ids}
            batched = _preprocessed(chosen, _batches(batching, largest, seed))
            datasets = [batched[c].create_tf_dataset_for_client(c) for c in ids]
            return Cohort({client: sizes[client] for client in ids}, datasets)

        return Clients(list(sizes), sizes, fetch)

    @property
    def _dataset_type(self) -> tff.SequenceType:
        return tff.SequenceType(tff.types.tensorflow_to_type(self.batch_specs))

    def _at_client(self, measure: Callable[[survey.Batch], Any]) -> tff.Computation:
        return tff.tensorflow.computation(
            lambda dataset: measure(dataset.get_single_element()), self._dataset_type
        )

    def _run(self, body: Callable[[Any], Any]) -> Any:
        parameter = tff.FederatedType(self._dataset_type, tff.CLIENTS)
        handles = [d.create_tf_dataset_for_client(c) for c, d in self.homes.items()]
        computation = tff.federated_computation(body, parameter)
        with tff.framework.get_context_stack().install(self.context):
            return computation(handles)


def _preprocessed(homes: dict[str, Any], pipeline: Pipeline) -> dict[str, Any]:
    traced = functools.cache(lambda data: data.preprocess(pipeline))
    return {client: traced(data) for client, data in homes.items()}


def _selection(
    question: Question, names: list[str], emptied: Sequence[str]
) -> Pipeline:
    """The same program whichever columns are emptied, so one approval serves all."""

    def cells(name: str, values: tf.Tensor) -> tf.Tensor:
        parts = question.label if name == ",".join(question.label) else [name]
        has_gaps = values.dtype == tf.string or values.dtype.is_floating
        if not has_gaps or (len(parts) == 1 and values.shape.rank > 1):
            return values
        gap = tf.constant("" if values.dtype == tf.string else math.nan, values.dtype)
        are_emptied = given([part in emptied for part in parts], tf.bool)
        return tf.where(are_emptied, gap, values)

    def select(batch: survey.Batch) -> survey.Batch:
        batch, _, rows, _ = question.split({name: batch[name] for name in names})
        return collections.OrderedDict(
            (n, cells(n, tf.gather(v, rows))) for n, v in batch.items()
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
