"""Clients whose records stay on the workers.

Each site selects, splits and measures its own records with `records.site`. The driver
adds up what they tell, and sends graphs only to encode, check, train and evaluate.
"""

import collections
import dataclasses
import functools
import json
import logging
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.apps.training import at_driver, federation, hosting, population
from tffrun.apps.training.federation import Batching, Clients, Cohort, Federation
from tffrun.apps.training.population import Host
from tffrun.apps.training.settings import Settings
from tffrun.modeling import ranges as range_checks
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.ranges import Ranges
from tffrun.modeling.survey import Ask, Survey
from tffrun.modeling.values import given
from tffrun.records.options import Column, Schema
from tffrun.records.records import digest, listing
from tffrun.records.site import Selection
from tffrun.records.sources import EVAL_FRACTION
from tffrun.records.statistics import Question, Statistics
from tffrun.runs.seeds import Draw
from tffrun.runs.seen_clients import SeenClients

_log = logging.getLogger(__name__)


class AtSites:
    """A `Population`. It takes what `Cluster.client_data` returns."""

    schema: Schema
    seen: SeenClients | None = None

    def __init__(self, data: Any, settings: Settings, host: Host) -> None:
        self._holders, self._host = data.holders, host
        _refuse_own_results(settings, self._holders.guarded)
        options, offered = population.read_options(settings), self._schema()
        options.check(offered, "Workers' data")
        self.schema = {n: c for n, c in offered.items() if not options.ignores(n)}
        settings, labelling = population.label_of(settings, self.schema)
        settings = settings.filled(partition="natural", survey_clients=0)
        if settings.eval_data is None and not settings.choices.finds_layout:
            settings = settings.filled(eval_fraction=EVAL_FRACTION)
        self._columns = labelling.schema(self.schema)

        fraction = 0 if settings.eval_data is not None else settings.eval_fraction
        seed = Draw.HOLD_OUT.seed(settings.seed)
        rule, booleans = settings.choices.split, settings.choices.booleans
        train = Selection(
            sorted(self.schema), labelling, rule, fraction, seed, booleans=booleans
        )
        self._parts = train, dataclasses.replace(train, held_out=True)
        self._answers = [self._holders.ask(str(part)) for part in self._parts]
        self.withheld = _withheld(self._answers[0])
        self.clients = sum(len(each["sizes"]) for each in self._answers[0].values())
        is_apart = any(each["has_own_split"] for each in self._answers[0].values())

        self._test = None
        held_out: Ask = functools.partial(self._ask, self._parts[1])
        if settings.eval_data is not None:
            options = dataclasses.replace(options, most_bytes=None)
            found = population.read_held_out(settings, options, self.schema)
            self._test = at_driver.labelled(found, labelling, "the held-out data")
            clients = at_driver.as_clients(self._test, settings)
            self._evaluated, _ = at_driver.sample_of(
                clients, settings.eval_sample or 0, settings
            )
            held_out, is_apart = at_driver.asking(self._evaluated, self._columns), True
        elif not is_apart:
            settings = settings.filled(eval_fraction=EVAL_FRACTION)
        self.settings = settings
        ask = functools.partial(self._ask, train)
        self.survey = Survey(self._columns, labelling.label, ask, held_out, is_apart)
        self.digests = {
            "data": "sites:" + digest(sorted(self._holders.digests)),
            "eval_data": self._test.digest() if self._test else "",  # type: ignore[union-attr]
        }

    def federate(
        self, settings: Settings, encoding: Encoding, ranges: Ranges | None
    ) -> Federation:
        if encoding.preprocess:
            raise errors.Error(
                "Workers cannot run the model's preprocessor. Give them records that "
                "it has been applied to, and build the model with preprocessor=None."
            )
        train, by_client = (
            self._clients(held_out, encoding) for held_out in (False, True)
        )
        for part, clients in ("training", train), ("held-out", by_client):
            if ranges and ranges.lookups and any((clients.sizes or {}).values()):
                ranges.refuse_ids(self._stray_ids(ranges, encoding, clients), part)
        if self._test is not None:
            encoder = hosting.Encoder(encoding, self._host, ranges, is_sampled=False)
            encoder.check(self._evaluated, "held-out")
            held_out = encoder.in_groups(self._evaluated, "held-out")
            return Federation(settings, encoding, train, held_out, Clients.none())
        ids = federation.sample(by_client.ids, settings.eval_sample, settings.seed)
        ids, every = sorted(ids), by_client.sizes or {}
        sizes = {client: every[client] for client in ids if every[client]}
        held_out = dataclasses.replace(by_client, ids=list(sizes), sizes=sizes)
        return Federation(
            settings, encoding, train, held_out, by_client if sizes else Clients.none()
        )

    def _schema(self) -> Schema:
        told: dict[str, dict[str, Column]] = collections.defaultdict(dict)
        for site, answer in self._holders.ask().items():
            for name, fields in answer["schema"].items():
                told[name][site] = Column(**fields)
        return {name: _agreed(name, by_site) for name, by_site in told.items()}

    def _ask(self, selection: Selection, question: Question) -> Statistics:
        total = Statistics()
        asked = json.dumps(vars(question), sort_keys=True)
        for site, answer in self._holders.ask(str(selection), asked).items():
            total += Statistics.from_json(answer["statistics"])
            for name, rare in answer["rare"].items():
                if rare and not selection.held_out:
                    _say_rare(site, name, question, rare, answer["min_count"])
        return total

    def _clients(self, held_out: bool, encoding: Encoding) -> Clients:
        specs = {
            name: tf.TensorSpec(column.shape, column.dtype or tf.string)
            for name, column in self._columns.items()
        }
        own = {site: each["sizes"] for site, each in self._answers[held_out].items()}
        everyone = {
            site: {*self._answers[0][site]["sizes"], *self._answers[1][site]["sizes"]}
            for site in own
        }
        data = self._holders.select(str(self._parts[held_out]), specs, own, everyone)
        encoded = data.preprocess(
            lambda d: d.batch(d.cardinality()).map(encoding.encode).unbatch()
        )

        def fetch(ids: Sequence[str], batching: Batching, seed: int | None) -> Cohort:
            sizes = {client: size for client in ids if (size := data.sizes[client])}
            pipeline = _batches(batching, max(sizes.values(), default=1), seed)
            batched = encoded.preprocess(pipeline)
            return Cohort(sizes, list(map(batched.create_tf_dataset_for_client, sizes)))

        return Clients(data.client_ids, data.sizes, fetch)

    def _stray_ids(self, ranges: Ranges, encoding: Encoding, clients: Clients) -> Any:
        """Only ids that are out of range come back."""
        dataset = tff.SequenceType(tff.types.tensorflow_to_type(encoding.batch_spec))
        none = tff.tensorflow.computation(
            lambda: tf.zeros([len(ranges.lookups), 2], tf.int64)
        )
        strays = none.type_signature.result
        merge = tff.tensorflow.computation(range_checks.merged, strays, strays)
        report = tff.tensorflow.computation(lambda total: total, strays)

        @tff.tensorflow.computation(dataset)
        def measure(batches: tf.data.Dataset) -> tf.Tensor:
            return batches.reduce(
                tf.zeros(strays.shape, tf.int64),
                lambda total, batch: range_checks.merged(
                    total, ranges.stray_ids(batch["x"])
                ),
            )

        @tff.federated_computation(tff.FederatedType(dataset, tff.CLIENTS))
        def find(datasets: Any) -> Any:
            each = tff.federated_map(measure, datasets)
            return tff.federated_aggregate(each, none(), merge, merge, report)

        with tff.framework.get_context_stack().install(self._holders.new_context()):
            return find(clients.for_evaluation().datasets)


def _agreed(name: str, by_site: dict[str, Column]) -> Column:
    """Returns what holds at all sites. A doubt at one of them holds for all."""
    columns = list(by_site.values())
    if doubtful := [column for column in columns if column.doubt]:
        return doubtful[0]
    for site, column in by_site.items():
        if column.kind != columns[0].kind:
            raise errors.Error(
                f"Column {name!r} holds {column} at {site}, and {columns[0]} at "
                "another site. See the workers' --date_columns and --text_columns."
            )
    codes = [set(column.missing) for column in columns]
    if set.union(*codes) != set.intersection(*codes):
        _log.warning(
            "The sites have different --missing_values for %r. Give tffrun-predict "
            "those of the site whose records it reads.",
            name,
        )
    orders = {column.order for column in columns} - {None}
    return dataclasses.replace(
        columns[0],
        order=orders.pop() if len(orders) == 1 else None,
        missing=tuple(sorted(set.intersection(*codes))),
    )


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


def _refuse_own_results(settings: Settings, guarded: list[str]) -> None:
    needs = {
        "--algorithm=local": settings.algorithm == "local",
        "--finetune_epochs": settings.finetune_epochs,
        "--eval_clients": settings.eval_clients,
    }
    if guarded and (flag := next(filter(needs.get, needs), None)):
        raise errors.Error(
            f"{flag} needs each client's own result, and a guarded worker lets only "
            f"totals leave. These are guarded: {listing(guarded)}. Leave the flag out."
        )


def _withheld(answers: dict[str, Any]) -> list[dict[str, list[str]]]:
    """Says what each site has too few records of."""
    if all(answer["is_small"] for answer in answers.values()):
        raise errors.Error(
            "No site has as many labelled training records as its --min_count, so none "
            "can tell its columns' means. Check --label_column and --eval_fraction, or "
            "lower the workers' --min_count."
        )
    if unlabelled := sum(answer["unlabelled"] for answer in answers.values()):
        _log.warning("Left out %d records that have no label.", unlabelled)
    withheld = []
    for site, answer in answers.items():
        if answer["sparse"]:
            _log.warning(
                "At %s, fewer than %d training records have a value in %s. Sums would "
                "give those away, so the cells there count as empty.",
                *(site, answer["min_count"], listing(answer["sparse"])),
            )
        elif answer["is_small"]:
            _log.warning(
                "%s has fewer than %d training records. They are trained on, but left "
                "out of the columns' means and deviations.",
                *(site, answer["min_count"]),
            )
        if answer["sparse"] or answer["is_small"]:
            withheld.append(
                {"clients": list(answer["sizes"]), "columns": answer["sparse"]}
            )
    return withheld


def _say_rare(site: str, name: str, question: Question, rare: int, least: int) -> None:
    if question.label_form:
        _log.warning(
            "At %s, %d of the values of the label %r are in fewer than %d records. "
            "They have left that site, which a guarded worker would have refused.",
            *(site, rare, name, least),
        )
    else:
        what = question.unit if name in question.tokenized else "values"
        _log.info(
            "At %s, %d of the %s of %r are in fewer than %d training records, and were "
            "not reported. Those that no site reports count as other.",
            *(site, rare, what, name, least),
        )
