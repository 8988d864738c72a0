"""Makes a federation of data that is too large to read before the first round.

The encoding is fitted on a sample of the clients. What the sample has missed is
looked for in every other client, when a round reads it.
"""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from tffrun import errors
from tffrun.apps.data import partitions
from tffrun.apps.data.records import Records, is_missing, joined, listing
from tffrun.apps.data.stored import Stored, StoredClients, StoredRecords, StoredSource
from tffrun.apps.training import driver_data, federation, feeding, population, shaping
from tffrun.apps.training.encoding import labels, survey
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.federation import Draw, Federation, Found
from tffrun.apps.training.population import Population
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)

_MOST_CLIENTS = 500
_MOST_BYTES = 32 << 20


def find(source: StoredSource, settings: Settings, host: feeding.Host) -> Found:
    shape = shaping.of(settings, shaping.kinds(source.train.form.columns))
    settings, label = shape.settings, shape.label
    settings = driver_data.with_partition(
        settings, has_clients=_has_clients(source.train)
    )
    is_natural = settings.partition == "natural"
    deal = None if is_natural else lambda given: driver_data.dealt(given, settings)
    train = _population(source.train, label, "--data", deal)
    if source.test is None:
        settings = settings.filled(eval_fraction=federation.EVAL_FRACTION)
        train, test = train.split(settings.eval_fraction or 0, settings.seed)
        by_client = bool(settings.eval_fraction)
    else:
        by_client = is_natural and _has_clients(source.test)
        rng = Draw.GROUPS.rng(settings.seed)
        deal = None
        if not _has_clients(source.test):
            deal = lambda given: partitions.as_clients(len(given), rng)  # noqa: E731
        test = _population(source.test, label, "the held-out data", deal)

    surveyed, count = _sample(train, settings.survey_clients, settings)
    settings = settings.filled(survey_clients=count)
    if not len(surveyed):
        raise errors.Error(
            f"None of the {count} clients in the sample has a record with a value for "
            f"{label!r}. Check --label_column, or raise --survey_clients."
        )
    held_out = surveyed.take(slice(0))
    if settings.eval_fraction != 0:
        if source.test is None:
            settings = settings.filled(eval_sample=count)
        held_out, count = _sample(test, settings.eval_sample, settings)
        held_out = Records({name: held_out.columns[name] for name in surveyed.columns})
        settings = settings.filled(eval_sample=count)

    specs = survey.specs(surveyed)
    sample = labels.Surveyed(
        specs,
        label,
        survey.fold_records(surveyed),
        survey.fold_records(held_out) if len(held_out) else None,
        [*_labels(source.train, label), *_labels(source.test, label)],
        source.train.form.dates,
    )

    def federate(settings: Settings, encoding: Encoding) -> Federation:
        supplier = feeding.Supplier.of(encoding, specs, host)
        gate = _Gate(encoding)
        return Federation(
            settings=settings,
            encoding=encoding,
            specs=specs,
            batch_spec=supplier.batch_spec,
            train=supplier.reading(train.ids, gate.before(train, "training")),
            held_out=supplier.pooled(held_out),
            held_out_by_client=supplier.reading(
                test.ids if by_client else [], gate.before(test, "held-out")
            ),
            folds=federation.folds(sample),
            checks=gate.checks,
        )

    digests = {
        "data": _digest(source.train, train, surveyed),
        "eval_data": _digest(source.test, test, held_out),
    }
    return Found(settings, sample, len(train.ids), lambda _: digests, federate)


class _Gate:
    """Looks at records as they are read. One thread at a time does that."""

    def __init__(self, encoding: Encoding) -> None:
        self.checks: list[Callable[[str, survey.Fold], None]] = []
        self._categories = {
            name: {b"", *(value.encode() for value in values)}
            for name, values in encoding.categories.items()
        }

    def before(self, clients: Population, part: str) -> feeding.Reader:
        def read(ids: Sequence[str]) -> tuple[Records, list[int]]:
            records, sizes = clients.read(ids)
            try:
                self._check(part, records)
            except errors.Error:
                self._blame(part, records, dict(zip(ids, sizes, strict=True)))
                raise
            self._warn_of_new_categories(records)
            return records, sizes

        return read

    def _check(self, part: str, records: Records) -> None:
        for check in self.checks if len(records) else ():
            check(part, survey.fold_records(records))

    def _blame(self, part: str, records: Records, sizes: dict[str, int]) -> None:
        start = 0
        for client, size in sizes.items():
            try:
                self._check(part, records.take(slice(start, start := start + size)))
            except errors.Error as error:
                raise errors.Error(f"Client {client!r}: {error}") from None

    def _warn_of_new_categories(self, records: Records) -> None:
        for name, known in list(self._categories.items()):
            if new := set(records.columns[name].tolist()) - known:
                del self._categories[name]
                _log.warning(
                    "Column %r has values that the sample did not, such as %s. Like "
                    "empty cells, they match no category. A new run with a higher "
                    "--survey_clients would know more.",
                    name,
                    listing(sorted(v.decode(errors="replace") for v in new), 3),
                )


def _has_clients(stored: Stored) -> bool:
    return isinstance(stored, StoredClients) or stored.index.owners is not None


def _population(
    stored: Stored,
    label: str,
    what: str,
    deal: Callable[[np.ndarray], dict[str, np.ndarray]] | None,
) -> Population:
    if isinstance(stored, StoredClients):
        return population.of_clients(stored, label, what)
    return population.of_records(stored, label, what, deal)


def _sample(
    clients: Population, count: int | None, settings: Settings
) -> tuple[Records, int]:
    """Reads that many clients, or by default as many as is quick. Says how many."""
    if count is not None:
        ids = federation.sample(clients.ids, count, settings.seed)
        return clients.read(ids)[0], len(ids)
    ids = federation.sample(clients.ids, _MOST_CLIENTS, settings.seed)
    least = min(settings.clients_per_round or federation.CLIENTS_PER_ROUND, len(ids))
    first, _ = clients.read(ids[:least])
    rest = ids[least : _MOST_BYTES * least // max(first.nbytes, 1)]
    return joined([first, clients.read(rest)[0]]) if rest else first, least + len(rest)


def _labels(stored: Stored | None, label: str) -> list:
    """The distinct labels of all records, where they are at hand."""
    if not isinstance(stored, StoredRecords):
        return []
    values = pd.unique(stored.index.columns[label].ravel())
    values = values[~is_missing(values)][: labels.MOST_CLASSES + 1]
    return list(map(survey.plain, values.tolist()))


def _digest(stored: Stored | None, clients: Population, sample: Records) -> str:
    if stored is None:
        return ""
    parts: list[object] = ["\0".join(clients.ids), driver_data.digest(sample)]
    if isinstance(stored, StoredRecords):
        parts += [stored.signature, len(stored.index)]
    return federation.digest(parts)
