"""Clients that the driver reads: from its memory, or from files as rounds need them.

The two differ only in whether the survey takes all clients or a sample. What a sample
has missed is looked for in every other client, when a round reads it.
"""

import functools
import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tffrun import errors
from tffrun.apps.training import federation, hosting, population
from tffrun.apps.training.federation import Clients, Federation
from tffrun.apps.training.population import Host
from tffrun.apps.training.settings import Settings
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.options import LabelOptions
from tffrun.modeling.ranges import Ranges
from tffrun.modeling.survey import Ask, Survey
from tffrun.records import partitions, private_statistics, statistics, stores
from tffrun.records.labelling import Labelling
from tffrun.records.options import Notes, Schema
from tffrun.records.private_statistics import Privacy
from tffrun.records.records import Records, digest, is_missing, plain
from tffrun.records.sources import ClientSource
from tffrun.records.stores import Data, Rows, Store
from tffrun.runs import migrations
from tffrun.runs.seeds import Draw
from tffrun.runs.seen_clients import SeenClients

_log = logging.getLogger(__name__)

_MOST_CLIENTS, _MOST_BYTES = 500, 32 << 20  # Of a sample.


class AtDriver:
    """A `Population`."""

    def __init__(self, data: Data, settings: Settings, host: Host) -> None:
        settings, labelling = population.label_of(settings, data.train.schema)
        self.schema, self._host, self._label = data.train.schema, host, labelling.label
        self.withheld: list[dict[str, list[str]]] = []
        self._store = store = labelled(data.train, labelling, "--data")
        self._is_sampled = bool(settings.survey_clients) or not stores.is_in_memory(
            store
        )
        settings, self._dealt = _dealt(store, self._label, settings)
        clients = store.by_client(self._dealt) if isinstance(store, Rows) else store
        self.clients = len(clients.ids)
        self.seen = (
            None if isinstance(store, Rows) or store.checksum else SeenClients(clients)
        )
        clients = self.seen.source if self.seen else clients

        self._test = data.test and labelled(data.test, labelling, "the held-out data")
        if self._test is None:
            settings = settings.filled(
                eval_fraction=population.usual_eval_fraction(settings)
            )
            fraction, rule = settings.eval_fraction or 0, settings.choices.split
            split = migrations.split_at_driver(
                rule, fraction, settings.seed, clients, is_sampled=self._is_sampled
            )
            self._train = clients.part(split, held_out=False)
            self._held_out = clients.part(split, held_out=True)
        else:
            self._train, self._held_out = clients, as_clients(self._test, settings)

        self.settings = settings = self._read_samples(settings)

        self.units_together: float = len(
            self._surveyed if settings.dp_sgd else self.sizes
        )

        # Held-out labels outside --eval_sample still count, if they are in memory.
        whole = self._evaluated
        if not self._is_sampled and settings.eval_sample:
            whole = self._held_out.read(self._held_out.ids)[0]
        self.survey = Survey(
            store.schema,
            self._label,
            self._ask,
            asking(whole, store.schema),
            is_apart=self._test is not None,
            other_labels=self._all_labels() if self._is_sampled else [],
        )
        self.digests = {
            "data": self._digest(store, self._surveyed),
            "eval_data": self._digest(self._test, self._evaluated)
            if self._test
            else "",
        }

    def federate(
        self, settings: Settings, encoding: Encoding, ranges: Ranges | None
    ) -> Federation:
        encoder = hosting.Encoder(encoding, self._host, ranges, self._is_sampled)
        encoder.check(self._surveyed, "training")
        encoder.check(self._evaluated, "held-out")
        sizes = None if self._is_sampled else dict(sorted(self.sizes.items()))
        pooled = None
        if settings.algorithm == "pooled":
            everyone = self._train.read(self._train.ids)[0]
            pooled = encoder.in_groups(everyone, "training", len(everyone))
        return Federation(
            settings,
            encoding,
            encoder.clients(self._train, "training", sizes),
            encoder.in_groups(self._evaluated, "held-out"),
            self._held_out_by_client(encoder, settings),
            pooled,
        )

    def settle(self, privacy: Privacy) -> Privacy:
        return privacy

    def _ask(self, question: statistics.Question) -> statistics.Statistics:
        records, schema = self._surveyed, self._store.schema
        if not question.privacy:
            return statistics.measure(records, schema, question)
        sizes = np.array(list(self.sizes.values()))
        return private_statistics.measure(records, sizes, schema, question)

    def _read_samples(self, settings: Settings) -> Settings:
        """Reads the clients to survey and to evaluate, and settles their numbers."""
        if not self._is_sampled:
            settings = settings.filled(survey_clients=0)
        elif settings.hides_records:  # The sample may not depend on the records' size.
            settings = settings.filled(survey_clients=_MOST_CLIENTS)
        self._surveyed, self.sizes = sample_of(
            self._train, settings.survey_clients, settings
        )
        settings = settings.filled(survey_clients=len(self.sizes))
        if settings.eval_fraction == 0:
            self._evaluated = self._surveyed.take(np.arange(0))
        elif not self._is_sampled:
            self._evaluated, _ = sample_of(
                self._held_out, settings.eval_sample or 0, settings
            )
        else:
            if self._test is None:  # The same clients then serve for both.
                settings = settings.filled(eval_sample=len(self.sizes))
            self._evaluated, sizes = sample_of(
                self._held_out, settings.eval_sample, settings
            )
            settings = settings.filled(eval_sample=len(sizes))
        return settings

    def _held_out_by_client(
        self, encoder: hosting.Encoder, settings: Settings
    ) -> Clients:
        test, source = self._test, self._held_out
        if test is None and not settings.eval_fraction:
            return Clients.none()
        if test is not None and (self._dealt or not _has_clients(test)):
            store = self._store
            if not (
                settings.scores_clients
                and self._label
                and isinstance(test, Rows)
                and isinstance(store, Rows)
            ):
                return Clients.none()
            _log.warning(
                "The held-out records belong to no client, so each client is scored on "
                "a share of them with the mix of labels that it trains on."
            )
            dealt = self._dealt or pd.Series(store.owners).groupby(store.owners).indices
            labels = (s.read(None, [self._label])[self._label] for s in (test, store))
            rng = Draw.TEST_OWNERS.rng(settings.seed)
            source = test.by_client(
                partitions.alike(next(labels), next(labels), dealt, rng)
            )
        sizes = None
        if not self._is_sampled:
            sizes = dict(
                zip(source.ids, source.read(source.ids)[1].tolist(), strict=True)
            )
        return encoder.clients(source, "held-out", sizes)

    def _all_labels(self) -> list | None:
        """Returns the distinct labels of all records, where they are at hand."""
        store = self._store
        if not self._label:
            return None
        is_mask = len(store.schema[self._label].shape) > 1
        if not isinstance(store, Rows) or (is_mask and store.checksum):
            return None
        values = pd.unique(store.read(None, [self._label])[self._label].ravel())
        values = values[~is_missing(values)][: LabelOptions.most_classes + 1]
        return list(map(plain, values.tolist()))

    def _digest(self, store: Store, sample: Records) -> str:
        if isinstance(store, Rows) and store.checksum is None:
            return ("sampled:" if self._is_sampled else "") + store.digest()
        if store.checksum:
            return "sampled:" + digest([store.checksum()])
        assert isinstance(store, ClientSource)
        columns = [sample[name] for name in sorted(store.schema)]
        return "sampled:" + digest(["\0".join(store.ids), *columns])


def labelled(store: Store, labelling: Labelling, what: str) -> Store:
    notes = Notes()

    def say(count: int) -> None:
        some = count if isinstance(store, Rows) else "some"
        said = f"Left out {some} records of {what} that have no label."
        if store.schema[labelling.parts[0]].kind == "text" and labelling.no_label:
            said += (
                " A word such as NA counts as none, unless it is in --extra_classes."
            )
        notes.say("", "", said)

    kept = labelling.applied(store, say)
    if isinstance(kept, Rows) and not kept.count:
        lack = "two tokens in" if labelling.piece_length else "a value for"
        raise errors.Error(f"No record in {what} has {lack} {labelling.label!r}.")
    return kept


def as_clients(test: Store, settings: Settings) -> ClientSource:
    """Held-out records without clients are put in random groups, to sample from."""
    if not isinstance(test, Rows):
        return test
    if test.owners is not None:
        return test.by_client()
    return test.by_client(
        partitions.as_clients(test.count, Draw.GROUPS.rng(settings.seed))
    )


def sample_of(
    clients: ClientSource, count: int | None, settings: Settings
) -> tuple[Records, dict[str, int]]:
    """Reads that many clients, all for 0, or for None as many as is quick."""
    if count is None:
        ids = federation.sample(clients.ids, _MOST_CLIENTS, settings.seed)
        least = min(
            settings.clients_per_round or federation.CLIENTS_PER_ROUND, len(ids)
        )
        size = sum(
            each.nbytes for each in clients.read(ids[:least])[0].columns().values()
        )
        count = min(max(_MOST_BYTES * least // max(size, 1), least), len(ids))
    chosen: Sequence[str] = clients.ids
    if 0 < count < len(chosen):
        chosen = sorted(federation.sample(chosen, count, settings.seed))
    records, sizes = clients.read(chosen)
    return records, dict(zip(chosen, sizes.tolist(), strict=True))


def asking(records: Records, schema: Schema) -> Ask:
    return functools.partial(statistics.measure, records, schema)


def _has_clients(store: Store) -> bool:
    return not isinstance(store, Rows) or store.owners is not None


def _dealt(
    store: Store, label: str, settings: Settings
) -> tuple[Settings, dict | None]:
    """Returns each client's rows, unless the data's own clients are used."""
    if settings.partition == "natural" and not _has_clients(store):
        raise errors.Error("--partition=natural needs clients. See --client_column.")
    settings = settings.filled(partition="natural" if _has_clients(store) else "iid")
    if settings.partition == "natural":
        return settings, None
    assert isinstance(store, Rows)
    count = settings.clients or min(max(store.count // 100, 2), 100)
    is_blind = settings.partition == "iid"
    if not (is_blind or label):
        raise errors.Error(f"--partition={settings.partition} needs --label_column.")
    labels = np.zeros(store.count) if is_blind else store.read(None, [label])[label]
    rng = Draw.PARTITION.rng(settings.seed)
    return settings, partitions.deal(str(settings.partition), labels, count, rng)
