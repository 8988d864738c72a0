"""Makes a federation of records that the driver has in memory."""

import dataclasses
import logging

import numpy as np

from tffrun import errors
from tffrun.apps.data import partitions
from tffrun.apps.data.records import Records, Source
from tffrun.apps.training import federation, feeding, shaping
from tffrun.apps.training.encoding import survey
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.encoding.labels import Surveyed
from tffrun.apps.training.federation import Draw, Federation, Found
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)


def find(source: Source, settings: Settings, host: feeding.Host) -> Found:
    shape = shaping.of(settings, shaping.kinds(source.train.columns))
    settings, label = shape.settings, shape.label
    source = Source(
        shape.shaped(source.train), source.test and shape.shaped(source.test)
    )
    records = source.train
    settings = with_partition(settings, has_clients=records.owners is not None)
    if settings.partition == "natural":
        rows = records.rows_by_owner()
    else:
        rows = dealt(records.columns[label], settings)
    if source.test is None:
        settings = settings.filled(eval_fraction=federation.EVAL_FRACTION)
        rng = Draw.HOLD_OUT.rng(settings.seed)
        rows, test_rows = partitions.hold_out(rows, settings.eval_fraction or 0, rng)
        test = _gathered(records, test_rows)
    elif settings.partition == "natural":
        test = source.test
    else:
        test = dataclasses.replace(source.test, owners=None)

    train = _gathered(records, rows)
    specs = survey.specs(train)
    held_out = survey.fold_records(test) if len(test) else None
    surveyed = Surveyed(
        specs, label, survey.fold_records(train), held_out, (), records.dates
    )
    test_rows = test.rows_by_owner()
    if len(test) and not test_rows and settings.scores_clients:
        _log.warning(
            "The held-out records belong to no client, so each client is scored on a "
            "share of them with the mix of labels that it trains on."
        )
        rng = Draw.TEST_OWNERS.rng(settings.seed)
        test_rows = partitions.alike(
            test.columns[label], records.columns[label], rows, rng
        )
    everyone = {"all": np.concatenate(list(rows.values()))}

    def federate(settings: Settings, encoding: Encoding) -> Federation:
        supplier = feeding.Supplier.of(encoding, specs, host)
        return Federation(
            settings=settings,
            encoding=encoding,
            specs=specs,
            batch_spec=supplier.batch_spec,
            train=supplier.at_rows(records, rows),
            held_out=supplier.pooled(for_evaluation(test, settings)),
            held_out_by_client=supplier.at_rows(test, test_rows),
            folds=federation.folds(surveyed),
            pooled=supplier.at_rows(records, everyone),
        )

    digests = {"data": digest(records), "eval_data": digest(source.test)}
    return Found(settings, surveyed, len(rows), lambda _: digests, federate)


def for_evaluation(test: Records, settings: Settings) -> Records:
    """The held-out records of the clients that --eval_sample asks for."""
    if not settings.eval_sample or not len(test):
        return test
    rng = Draw.GROUPS.rng(settings.seed)
    rows = test.rows_by_owner() or partitions.as_clients(len(test), rng)
    chosen = federation.sample(list(rows), settings.eval_sample, settings.seed)
    return test.take(np.concatenate([rows[client] for client in chosen]))


def digest(records: Records | None) -> str:
    if records is None:
        return ""
    names = sorted(records.columns)
    return federation.digest([names, *map(records.columns.get, names), records.owners])


def with_partition(settings: Settings, *, has_clients: bool) -> Settings:
    if settings.partition == "natural" and not has_clients:
        raise errors.Error("--partition=natural needs clients. See --client_column.")
    return settings.filled(partition="natural" if has_clients else "iid")


def dealt(labels: np.ndarray, settings: Settings) -> dict[str, np.ndarray]:
    """Each client's rows, for a partition other than the natural one."""
    clients = settings.clients or min(max(len(labels) // 100, 2), 100)
    rng = Draw.PARTITION.rng(settings.seed)
    return partitions.deal(str(settings.partition), labels, clients, rng)


def _gathered(records: Records, rows: dict[str, np.ndarray]) -> Records:
    taken = records.take(np.concatenate([np.empty(0, int), *rows.values()]))
    owners = np.repeat(np.array(list(rows), object), list(map(len, rows.values())))
    return Records(taken.columns, owners)
