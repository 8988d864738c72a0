"""Makes a federation of records that stay on the workers.

The driver learns about them only from the federated computations in this file.
"""

import collections
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun.apps.data.records import column_name
from tffrun.apps.training import (
    driver_data,
    encoding,
    federation,
    feeding,
    sources,
    survey,
)
from tffrun.apps.training.federation import (
    Batching,
    Clients,
    Cohort,
    Draw,
    Federation,
    Pipeline,
)
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)


def federate(data: Any, settings: Settings, host: feeding.Host) -> Federation:
    """Takes what `Cluster.client_data` returns. `host` is for --eval_data."""
    sources.read_options(settings).check(data.element_type_structure, "Workers' data")
    ignored = set(map(column_name, settings.ignore_columns))
    specs = {n: s for n, s in data.element_type_structure.items() if n not in ignored}
    label = sources.label_column(settings, specs)
    settings = settings.filled(partition="natural")
    test = None
    if settings.eval_data is None:
        settings = settings.filled(eval_fraction=federation.EVAL_FRACTION)
    else:
        test = sources.read_held_out(settings, _no_records(specs), label)

    largest = max(data.sizes.values())
    train, held_out = (
        _Part(data.preprocess(_selection(label, largest, settings, side)))
        for side in (False, True)
    )
    test_fold = survey.fold_records(test) if test else held_out.fold
    fitted = encoding.fit(specs, label, settings, train.fold, test_fold)
    clients, own_held_out = train.clients(fitted), held_out.clients(fitted)
    labelled = sum(sum((c.sizes or {}).values()) for c in (clients, own_held_out))
    if unlabelled := sum(data.sizes.values()) - labelled:
        _log.warning("Left out %d records that have no label.", unlabelled)
    supplier = feeding.Supplier(fitted, federation.batch_spec(fitted, specs), host)
    if test:
        evaluated = supplier.pooled(driver_data.for_evaluation(test, settings))
    else:
        evaluated = _sample(own_held_out, settings)
    return Federation(
        settings=federation.settle(settings, fitted, len(clients.ids)),
        encoding=fitted,
        specs=specs,
        batch_spec=supplier.batch_spec,
        train=clients,
        held_out=evaluated,
        held_out_by_client=own_held_out,
        folds={"training": train.fold, "held-out": test_fold},
        digests={
            "data": _digest(data.sizes, fitted),
            "eval_data": driver_data.digest(test),
        },
    )


def _sample(clients: Clients, settings: Settings) -> Clients:
    ids = sorted(federation.sample(clients.ids, settings.eval_sample, settings.seed))
    sizes = clients.sizes and {client: clients.sizes[client] for client in ids}
    return dataclasses.replace(clients, ids=ids, sizes=sizes)


def _no_records(specs: dict[str, tf.TensorSpec]) -> dict[str, np.ndarray]:
    return {
        n: np.empty([0, *s.shape], s.dtype.as_numpy_dtype) for n, s in specs.items()
    }


def _selection(
    label: str, largest: int, settings: Settings, held_out: bool
) -> Pipeline:
    """A client's held-out records, or the others, as one batch of those labelled."""
    fraction = settings.eval_fraction or 0
    seed = Draw.HOLD_OUT.seed(settings.seed)

    def select(batch: survey.Batch) -> survey.Batch:
        rows = tf.where(survey.is_present(batch[label]))[:, 0]
        size = tf.size(rows)
        order = tf.argsort(
            tf.random.stateless_uniform([size], [seed, size]), stable=True
        )
        count = tf.cast(tf.round(tf.cast(size, tf.float64) * fraction), tf.int32)
        count = tf.minimum(count, size - 1)
        rows = tf.gather(rows, order[:count] if held_out else order[count:])
        return collections.OrderedDict(
            (n, tf.gather(v, rows)) for n, v in batch.items()
        )

    return lambda records: records.batch(largest).map(select)


@dataclasses.dataclass(frozen=True)
class _Part:
    """The training or the held-out records, in one batch a client."""

    data: Any

    def fold(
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

    def clients(self, fitted: encoding.Encoding) -> Clients:
        count = self._at_client(lambda batch: tf.size(batch[fitted.label]))
        counts = self._run(lambda datasets: tff.federated_map(count, datasets))
        encoded = self.data.preprocess(lambda data: data.map(fitted.encode).unbatch())

        counted = sorted(zip(self.data.client_ids, counts, strict=True))
        sizes = {client: int(size) for client, size in counted if size}

        def fetch(ids: Sequence[str], batching: Batching, seed: int | None) -> Cohort:
            # A seed in the graph keeps the order the same when a worker restarts.
            largest = max((sizes[client] for client in ids), default=1)
            batched = encoded.preprocess(batching.pipeline(largest, seed))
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
        return tff.federated_computation(body, parameter)(list(handles))


def _digest(sizes: dict[str, int], fitted: encoding.Encoding) -> str:
    """Moments are rounded, because their last bits depend on the number of workers."""
    scales = [*fitted.numbers.values(), fitted.label_scale]
    scales.append(fitted.array.scale if fitted.array else None)
    # Adding the deviation keeps a mean near 0 from being all rounding error.
    moments = [np.float32(np.abs(s.mean) + s.deviation) for s in scales if s]
    return federation.digest(
        [sorted(sizes.items()), fitted.classes, fitted.categories, *moments]
    )
