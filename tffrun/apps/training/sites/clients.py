"""Makes clients whose datasets are handles to records that stay at their sites."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tffrun.apps.training import federation
from tffrun.apps.training.federation import Batching, Clients, Cohort
from tffrun.apps.training.sites.told import Places
from tffrun.modeling import poisson
from tffrun.modeling import ranges as range_checks
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.ranges import Ranges
from tffrun.modeling.values import given
from tffrun.privacy.releases import DpSgd
from tffrun.records.options import Schema
from tffrun.records.selection import NOISE_COLUMN, Selection


@dataclasses.dataclass(frozen=True)
class Handles:
    """Makes and checks a run's clients. `columns` has the label as one column."""

    holders: Any
    columns: Schema
    encoding: Encoding

    def clients(self, selection: Selection, places: Places) -> Clients:
        specs = {
            name: tf.TensorSpec(column.shape, column.dtype or tf.string)
            for name, column in self.columns.items()
        }
        if selection.dp_sgd:
            specs[NOISE_COLUMN] = tf.TensorSpec([], tf.float64)
        held = {
            id_: (place.site.name, place.id, place.size, place.site.digest)
            for id_, place in places.items()
        }
        data = self.holders.select(str(selection), specs, held)
        if plan := selection.dp_sgd:
            encoded = data.preprocess(functools.partial(self._drawn, plan))
        else:
            encoded = data.preprocess(
                lambda d: d.batch(d.cardinality()).map(self.encoding.encode).unbatch()
            )

        def fetch(ids: Sequence[str], batching: Batching, seed: int | None) -> Cohort:
            sizes = {client: size for client in ids if (size := data.sizes[client])}
            pipeline = _batches(batching, max(sizes.values(), default=1), seed)
            batched = encoded if plan else encoded.preprocess(pipeline)
            return Cohort(sizes, list(map(batched.create_tf_dataset_for_client, sizes)))

        return Clients(data.client_ids, data.sizes, fetch)

    def _drawn(self, plan: DpSgd, records: tf.data.Dataset) -> tf.data.Dataset:
        """The site supplies the noise multiplier, so it knows what to charge for."""
        return records.batch(records.cardinality()).flat_map(
            lambda all_: poisson.batches(
                self.encoding.encode(all_), plan, all_[NOISE_COLUMN][0]
            )
        )

    def refuse_stray_ids(
        self, ranges: Ranges, selection: Selection, places: Places, *, is_censored: bool
    ) -> None:
        """Of guarded sites, it asks whether an id is out of range, and not which."""
        if not (ranges.lookups and any(place.size for place in places.values())):
            return
        dataset = tff.SequenceType(
            tff.types.tensorflow_to_type(self.encoding.batch_spec)
        )
        none = tff.tensorflow.computation(
            lambda: tf.zeros([len(ranges.lookups), 2], tf.int64)
        )
        strays = none.type_signature.result
        merge = tff.tensorflow.computation(range_checks.merged, strays, strays)
        report = tff.tensorflow.computation(lambda total: total, strays)

        @tff.tensorflow.computation(dataset)
        def measure(batches: tf.data.Dataset) -> tf.Tensor:
            found = batches.reduce(
                tf.zeros(strays.shape, tf.int64),
                lambda total, batch: range_checks.merged(
                    total, ranges.stray_ids(batch["x"])
                ),
            )
            return tf.sign(found) if is_censored else found

        @tff.federated_computation(tff.FederatedType(dataset, tff.CLIENTS))
        def find(datasets: Any) -> Any:
            each = tff.federated_map(measure, datasets)
            if is_censored:  # Signs add up, and so can be masked.
                return tff.federated_sum(each)
            return tff.federated_aggregate(each, none(), merge, merge, report)

        clients = self.clients(dataclasses.replace(selection, sums=["strays"]), places)
        with tff.framework.get_context_stack().install(self.holders.new_context()):
            found = find(clients.for_evaluation().datasets)
        part = "held-out" if selection.held_out else "training"
        ranges.refuse_ids(found, part, are_signs=is_censored)


def _batches(batching: Batching, largest: int, seed: int | None) -> federation.Pipeline:
    """The same program for each round and cohort, so that one approval serves all."""

    def number(value: int) -> Any:
        return given(value, tf.int64)

    def batches(data: tf.data.Dataset) -> tf.data.Dataset:
        # A seed in the graph keeps the order the same when a worker restarts.
        full = dataclasses.replace(batching, is_empty=False)
        data = full.pipeline(largest, seed and number(seed), number)(data)
        if not batching.is_shuffled:
            return data
        is_wanted = given(not batching.is_empty, tf.bool)
        return data.take(-tf.cast(is_wanted, tf.int64))  # All batches for -1, or none.

    return batches
