"""What stands between a driver and one shard, on its way in and on its way out."""

import collections
import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun import errors
from tffrun.execution.cache import Cache
from tffrun.graphs.ir import nodes
from tffrun.plan import keys
from tffrun.plan.clients import Shared
from tffrun.plan.passes import Pass
from tffrun.plan.values import Dataset, KeptTensor, ResidentDataset, Value
from tffrun.privacy import ledger
from tffrun.privacy.masks import fingerprint
from tffrun.records.selection import Selection
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs
from tffrun_worker.guard import digests, held_out, held_totals, purposes, site_budget
from tffrun_worker.guard.audit import Entry
from tffrun_worker.guard.rules import Forbidden
from tffrun_worker.guard.screen import Screen
from tffrun_worker.worker import Worker

WITHHELD = "The worker is guarded, so the reason is only in its own log."

_NOT_NUMBERS = (tf.string, tf.variant, tf.resource)

_log = logging.getLogger(__name__)


def of(worker: Worker, shard: pb.Shard, entry: Entry | None) -> "Gate":
    return (_Guarded if worker.rules.is_guarded else Gate)(worker, shard, entry)


class Gate:
    """Lets everything through, and fills in the audit log's `entry` if there is one.

    Attributes:
        cache: For all that the shard reads and keeps.
        needs: The blobs that `admit` needs besides the pass's own.
        key: Of the clients' draws. Those of DP-SGD are new in each try.
        sums: The name of each total, if the pass scores held-out records.
    """

    def __init__(self, worker: Worker, shard: pb.Shard, entry: Entry | None) -> None:
        self._worker, self._shard, self._entry = worker, shard, entry
        self.cache: Cache = worker.cache
        self._residents: list[pb.ResidentDataset] = []
        self._purpose = ""
        if entry or worker.rules.is_guarded or worker.site:
            given = [*shard.shared, *(v for c in shard.clients for v in c.values)]
            self._residents = [v.resident for v in given if v.HasField("resident")]
            self._purpose = purposes.of_shard(shard)
        self.needs = {t.digest: t for r in self._residents for t in r.transforms}
        if entry:
            entry.clients, entry.purpose = len(shard.clients), self._purpose
            entry.note(shard.claims)
        digest = worker.site.digest if worker.site else ""
        if any(resident.digest not in ("", digest) for resident in self._residents):
            raise Forbidden(
                "changed",
                "The content of its --data has changed since the run began. Put the "
                "records back, or use another --out.",
            )
        texts = {resident.selection for resident in self._residents} - {""}
        self._selections = list(map(Selection.parse, texts))
        self.sums = [name for each in self._selections for name in each.sums]
        is_dp_sgd = any(each.dp_sgd for each in self._selections)
        self.key = keys.random() if is_dp_sgd else shard.key

    def admit(self, pass_: Pass, blobs: Blobs) -> Pass:
        """Returns the pass to run."""
        if self._entry:
            with contextlib.suppress(Forbidden):  # Running it will say what is wrong.
                self._digest(blobs)
        self._count_records()
        return pass_

    def value(self, value: Value) -> Value:
        """Returns what clients get in place of a value of the driver's."""
        return value

    def check_leaving(self, values: Sequence[Value]) -> None:
        """Raises if these may not go to the driver."""

    def totals(
        self, pass_: Pass, shared: Shared, totals: list[Value]
    ) -> Sequence[Value]:
        """Returns what the driver gets of the pass's accumulators."""
        if self._entry and self._selections:
            read = self._records_read
            self._entry.records = sum(count for text, count in read.items() if text)
        if "labels" in self.sums and len(self.sums) == len(totals):
            sums = dict(zip(self.sums, totals, strict=True))
            self._worker.note_held_out(self._shard.claims, sums)
        return totals

    def offer(self, totals: Sequence[Value]) -> pb.Offer | None:
        """Keeps back those of `totals` that are to be masked, if any are."""
        shard, masking = self._shard, self._shard.masking
        if not masking.totals:
            return None
        kept: list[Any] = [t for at, t in enumerate(totals) if at in masking.totals]
        if len(kept) != len(masking.totals) or not (
            any(self._records_read.values())
            and all(
                isinstance(t, np.ndarray) and t.dtype.kind not in "OSUb" for t in kept
            )
        ):
            raise errors.Malformed("Only numbers from this site's records are masked.")
        if self._entry:
            self._entry.masked = len(kept) == len(totals)
        common = pb.Shard(
            work=shard.work, zero=shard.zero, fold=shard.fold, shared=shard.shared
        )
        common.masking.totals.extend(sorted(masking.totals))
        prepared = {
            pb.ResidentDataset(
                transforms=each.transforms, selection=each.selection
            ).SerializeToString()
            for each in self._residents
        }
        task, inputs = (
            fingerprint(common.SerializeToString()),
            fingerprint(*sorted(prepared)),
        )
        own = sorted(v.SerializeToString() for c in shard.clients for v in c.values)
        work = fingerprint(task, inputs, *own)
        return self._worker.held_totals.offer(kept, masking, task, work, inputs)

    def failure(self, message: str) -> str:
        """Returns what the driver is told of an error at a client."""
        return message

    def remark(self, reason: str) -> str:
        """Likewise of why an engine was not used."""
        return reason

    def _digest(self, blobs: Blobs) -> str:
        screen = Screen(self.cache)
        digest = digests.of_shard(
            self._shard, lambda r: screen.digest(blobs.resolve(r))
        )
        if self._entry:
            self._entry.digest = digest
        return digest

    @functools.cached_property
    def _clients(self) -> dict[str, set[str]]:
        """Their ids, by selection. A client's state stands for all of its records."""
        clients: dict[str, set[str]] = collections.defaultdict(set)
        for value in (v for each in self._shard.clients for v in each.values):
            if value.HasField("kept"):
                clients[""].add(value.kept.client_id)
        for resident in self._residents:
            clients[resident.selection].add(resident.client_id)
        return clients

    @functools.cached_property
    def _records_read(self) -> dict[str, int]:
        """How many they are, by selection."""
        site, clients = self._worker.site, self._clients
        return {text: site.count(ids, text) for text, ids in clients.items() if site}

    def _count_records(self) -> None:
        """Notes all of the clients' records, until it is known which were selected."""
        if self._entry:
            ids = set().union(*self._clients.values())
            self._entry.records = sum(self._worker.sizes.get(each, 0) for each in ids)


class _Guarded(Gate):
    """A driver has one cache for passes over the records, and one for its others.

    So no digest, name or loaded graph leads from one driver to another's data, or from
    a pass that may return anything to what the records left behind.
    """

    def __init__(self, worker: Worker, shard: pb.Shard, entry: Entry | None) -> None:
        super().__init__(worker, shard, entry)
        keeping = [any(v.HasField("kept") for v in c.values) for c in shard.clients]
        self._keeps_results = all(keeping)
        # A client's state was made from its records.
        self._has_records = bool(self._residents) or any(keeping)
        # Callers that name no secret must not share a part of the cache.
        self._scope = keys.derive(shard.driver or keys.random(), self._has_records)
        self.cache = worker.cache.part(self._scope)
        self._screen = Screen(self.cache, numbers_nodes=self._has_records)

    def admit(self, pass_: Pass, blobs: Blobs) -> Pass:
        digest = self._digest(blobs) if self._has_records or self._entry else ""
        pass_ = self._screen.pass_(pass_)
        for transform in self.needs.values():
            self._screen.graph(blobs.resolve(transform))
        if self._has_records:
            self._check_returns(pass_)
            if pass_.fold and not self._shard.masking.totals:
                self._refuse_unmasked()
            claimed = self._shard.claims.purpose
            self._worker.rules.check_approved(digest, self._purpose, claimed)
            if self._worker.budget:
                self._worker.budget.spend(self._releases())
        self._count_records()
        return pass_

    def value(self, value: Value) -> Value:
        if isinstance(value, Dataset):
            return self._screen.dataset(value)
        if not isinstance(value, ResidentDataset):
            return value
        transforms = tuple(map(self._screen.graph, value.transforms))
        # A name must lead only to what these very graphs made of this client's records.
        made = (
            value.name,
            value.client_id,
            value.selection,
            [graph.digest for graph in transforms],
        )
        name = value.name and keys.derive(self._scope, *made)
        return ResidentDataset(
            value.client_id, transforms, name=name, selection=value.selection
        )

    def check_leaving(self, values: Sequence[Value]) -> None:
        if self._has_records and not all(
            isinstance(each, KeptTensor)
            or (isinstance(each, np.ndarray) and each.dtype.kind not in "OSU")
            for each in values
        ):
            raise _only_totals("text or a dataset")

    def totals(
        self, pass_: Pass, shared: Shared, totals: list[Value]
    ) -> Sequence[Value]:
        if not (self._has_records and totals):
            return totals
        self.check_leaving(totals)
        self._check_enough_records()
        if not set(self._shard.masking.totals).issuperset(range(len(totals))):
            self._refuse_unmasked()
        zeros: list[Any] = self._worker.zero(pass_, shared, self.cache)
        for zero, total in zip(zeros, cast(list[Any], totals), strict=True):
            if np.shape(zero) != total.shape:
                raise _only_totals(
                    "a list that grows with each client's own result, as "
                    "federated_sample does"
                )
        arrays = cast(list[np.ndarray], super().totals(pass_, shared, totals))
        if not any(each.held_out for each in self._selections):
            return arrays
        return held_out.censored(self.sums, arrays, self._worker.rules.min_count)

    def failure(self, message: str) -> str:
        if not self._has_records:
            return message
        _log.warning("A computation on the records failed: %s", message)
        return WITHHELD

    def remark(self, reason: str) -> str:
        """Even without records, as it may be remembered from a pass that had some."""
        if reason:
            _log_once(reason)
        return reason and WITHHELD

    def _releases(self) -> list[ledger.Entry]:
        """Refuses whatever reads the records, or a state made of them, but DP-SGD."""
        site = self._worker.site
        entries: list[ledger.Entry] = []
        plans = {
            str(each): each.dp_sgd for each in self._selections if not each.held_out
        }
        if any(value.HasField("resident") for value in self._shard.shared):
            raise site_budget.not_private()
        for value in (v for client in self._shard.clients for v in client.values):
            if value.HasField("resident") or value.HasField("kept"):
                client, text = value.resident.client_id, value.resident.selection
                if not (site and (plan := plans.get(text))) or value.resident.name:
                    raise site_budget.not_private()
                entries.append(
                    (site.own_id(client), plan.release(site.count({client}, text)))
                )
        return entries

    def _refuse_unmasked(self) -> None:
        if (least := self._worker.rules.min_sites) > 1:
            raise held_totals.too_few_sites(least)

    def _check_enough_records(self) -> None:
        """A total over one record is that record."""
        least = self._worker.rules.min_count
        if min(self._records_read.values(), default=least) < least:
            raise Forbidden(
                "min_count",
                "This worker is guarded, and the computation would return a total over "
                f"fewer than --min_count={least} of its records. Take more of its "
                "clients at a time.",
            )

    def _check_returns(self, pass_: Pass) -> None:
        returns = pass_.kept or (pass_.num_results and not self._keeps_results)
        if returns or any(each.is_kept for each in self._residents):
            raise _only_totals("each client's own result")
        if (
            pass_.fold
            and self.cache.get(key := (Gate, pass_.fold.graph.digest)) is None
        ):
            graph = GraphDef.FromString(bytes(pass_.fold.graph.data))
            if any(r.attr["T"].type in _NOT_NUMBERS for r in nodes.results(graph)):
                raise _only_totals("text or a dataset")
            self.cache.put(key, True, 0)


def _only_totals(what: str) -> Forbidden:
    return Forbidden(
        "result",
        f"This worker is guarded, and the computation would return {what}. Of its "
        "records, only numbers that are aggregated over the clients may leave, as by "
        "tff.federated_sum.",
    )


@functools.lru_cache(256)
def _log_once(reason: str) -> None:
    _log.info("A faster way to run a computation was not used: %s", reason)
