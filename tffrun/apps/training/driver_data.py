"""Makes a federation of records that the driver has in memory."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.apps.data import partitions
from tffrun.apps.data.records import Records, Source
from tffrun.apps.training import encoding, federation, sources, survey
from tffrun.apps.training.federation import Clients, Draw, Federation, Pipeline
from tffrun.apps.training.settings import Settings

# Held-out records go in groups of this many, so that workers share the evaluation.
_GROUP = 2048


def federate(source: Source, settings: Settings) -> Federation:
    records = source.train
    label = sources.label_column(settings, records.columns)
    settings = settings.filled(partition="iid" if records.owners is None else "natural")
    rows = _partition(records, label, settings)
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
    folds = {"training": survey.fold_records(train)}
    if len(test):
        folds["held-out"] = survey.fold_records(test)
    fitted = encoding.fit(
        specs, label, settings.task, folds["training"], folds.get("held-out")
    )
    return Federation(
        settings=federation.settle(settings, fitted, len(rows)),
        encoding=fitted,
        batch_spec=federation.batch_spec(fitted, specs),
        train=_clients(records, rows, fitted),
        held_out=pooled(test, fitted),
        held_out_by_client=_clients(test, test.rows_by_owner(), fitted),
        folds=folds,
        digests={"data": digest(records), "eval_data": digest(source.test)},
    )


def pooled(records: Records, fitted: encoding.Encoding) -> Clients:
    rows = np.arange(len(records))
    groups = {str(at): rows[at : at + _GROUP] for at in rows[::_GROUP]}
    return _clients(records, groups, fitted)


def digest(records: Records | None) -> str:
    if records is None:
        return ""
    names = sorted(records.columns)
    return federation.digest([names, *map(records.columns.get, names), records.owners])


def _partition(
    records: Records, label: str, settings: Settings
) -> dict[str, np.ndarray]:
    if settings.partition != "natural":
        clients = settings.clients or min(max(len(records) // 100, 2), 100)
        rng = Draw.PARTITION.rng(settings.seed)
        labels = records.columns[label]
        return partitions.deal(str(settings.partition), labels, clients, rng)
    if records.owners is None:
        raise errors.Error("--partition=natural needs clients. See --client_column.")
    return records.rows_by_owner()


def _gathered(records: Records, rows: dict[str, np.ndarray]) -> Records:
    taken = records.take(np.concatenate([np.empty(0, int), *rows.values()]))
    owners = np.repeat(np.array(list(rows), object), list(map(len, rows.values())))
    return Records(taken.columns, owners)


def _clients(
    records: Records, rows: dict[str, np.ndarray], fitted: encoding.Encoding
) -> Clients:
    @functools.cache
    def encoded(client: str) -> tf.data.Dataset:
        batch = survey.tensors(records.take(rows[client]))
        return tf.data.Dataset.from_tensor_slices(fitted.encode(batch))

    def datasets(ids: Sequence[str], pipeline: Pipeline) -> list[tf.data.Dataset]:
        return [pipeline(encoded(client)) for client in ids]

    return Clients({client: len(each) for client, each in rows.items()}, datasets)
