"""The worker's side of `tffrun.Worker`, as `protocol.proto` describes it."""

import contextlib
import itertools
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, cast

import grpc
import numpy as np

from tffrun import errors
from tffrun.engines.contract import Refused
from tffrun.engines.shard_loop import ClientFailed, ShardLoop
from tffrun.plan.clients import Client
from tffrun.plan.values import KeptTensor, Value
from tffrun.transport import framing, passes, service, values
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs, ChecksummedBlobs
from tffrun_worker import deliveries, delivery_service, question_service, sum_service
from tffrun_worker.calls import Method
from tffrun_worker.client_keys import ClientKeys
from tffrun_worker.deliveries import Delivery
from tffrun_worker.guard import audit, gates
from tffrun_worker.guard.rules import Forbidden
from tffrun_worker.keeping import Keeping
from tffrun_worker.worker import TooLarge, Worker


def methods(worker: Worker) -> dict[str, Method]:
    def describe(_: Iterator[bytes], __: grpc.ServicerContext) -> Iterator[bytes]:
        return framing.chunks(worker.describe())

    def run(
        requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        try:
            with worker.running_a_shard(), contextlib.ExitStack() as resources:
                yield from _Call(worker, context, requests, resources).replies()
        except Forbidden as forbidden:
            audit.refuse(context, forbidden)
        except (errors.Malformed, Refused) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except TooLarge as error:
            context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
        except errors.Full as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))

    ours: dict[str, Method] = {service.DESCRIBE: describe, service.RUN: run}
    ours |= sum_service.methods(worker.held_totals)
    return ours | question_service.methods(worker) | delivery_service.methods(worker)


class _Call:
    """One `Run`, on one thread. A call that the driver drops ends at its next yield."""

    def __init__(
        self,
        worker: Worker,
        context: grpc.ServicerContext,
        requests: Iterator[bytes],
        resources: contextlib.ExitStack,
    ) -> None:
        self._worker, self._resources = worker, resources
        self._reader, self._entry = framing.Reader(requests), audit.entry_of(context)
        self._shard = self._reader.message(pb.Shard)
        self._gate = gates.of(worker, self._shard, self._entry)
        self._keeping = Keeping(worker)
        self._spoke = time.monotonic()

    def replies(self) -> Iterator[bytes]:
        worker, shard, gate = self._worker, self._shard, self._gate
        if any(value.HasField("kept") for value in shard.shared):
            raise errors.Malformed("A client's state cannot be shared.")
        graphs = {each.graph.digest: each.graph for each in passes.routines_of(shard)}
        common = graphs | deliveries.references(shard.shared) | gate.needs
        planned, room = self._reserve(shard, sum(r.size for r in common.values()))
        tensors = deliveries.references(v for v in shard.shared if v.HasField("tensor"))
        worker.broadcasts.note((shard.driver, *graphs), map(gate.cache.key, tensors))
        blobs = yield from self._fetch(common, shard.enclosed)
        pass_, options = passes.decode(shard, blobs)
        pass_ = gate.admit(pass_, blobs)
        shared = worker.shared(shard.shared, blobs, gate.cache, gate.value)
        loop = worker.open_shard(pass_, options, shared, len(shard.clients), gate.cache)
        self._resources.callback(loop.close)
        keys = ClientKeys(gate.key, pass_, shared, gate.cache)
        try:
            added, at_work = 0, 0
            for delivery in planned:
                if shard.one_at_a_time or at_work + delivery.nbytes > room:
                    yield from self._wait(loop, added)
                yield from self._deliver(delivery, loop, keys)
                yield from self._wait(loop, added)
                added, at_work = added + len(delivery.clients), delivery.nbytes
            yield from self._wait(loop, added)
            totals = gate.totals(pass_, shared, loop.totals)
            offer, why = gate.offer(totals), gate.remark(loop.why)
            if options.outlook.steps:
                worker.note_engine(loop, options, why)
            warnings = (each.partition(": ") for each in loop.fallbacks)
            yield from self._send(
                "done",
                totals,
                kept_back=shard.masking.totals,
                offer=offer,
                fallbacks=[f"{a}: {gate.remark(b)}" for a, _, b in warnings],
                compiled=loop.compiled,
                why=why,
                spent=loop.stopwatch.spent._asdict(),
            )
        except ClientFailed as failed:
            if self._entry:
                self._entry.outcome = "failed"
            failure = {"client": failed.index, "message": gate.failure(failed.message)}
            yield from framing.chunks(pb.Reply(failure=failure))
        except Refused as refused:
            if (told := gate.failure(str(refused))) != str(refused):
                raise Refused(told) from None
            raise

    def _reserve(self, shard: pb.Shard, common: int) -> tuple[list[Delivery], int]:
        """Holds all that the shard will need at once, so that it never lacks room.

        Returns:
            The deliveries, which are smaller on a fuller worker, and their room.
        """
        worker = self._worker
        free = worker.free_bytes - common
        planned = list(deliveries.cut(shard, worker.slots.devices, free))
        sizes = [0, *(delivery.nbytes for delivery in planned)]
        wanted = max(map(sum, itertools.pairwise([*sizes, 0])))
        held = worker.hold(common + max(sizes), common + wanted)
        self._resources.callback(worker.hold, -held)
        return planned, held - common

    def _deliver(
        self, delivery: Delivery, loop: ShardLoop, keys: ClientKeys
    ) -> Iterator[bytes]:
        blobs = yield from self._fetch(delivery.blobs)
        yield from self._report(loop)

        def admitted(client: pb.Client) -> Client:
            given = [self._gate.value(values.decode(v, blobs)) for v in client.values]
            own = self._keeping.resolved(client.index, given)
            return keys.client(
                client.index, own, has_state=KeptTensor in map(type, given)
            )

        loop.add(list(map(admitted, delivery.clients)))

    def _fetch(
        self, wanted: Mapping[bytes, pb.BlobRef], enclosed: Sequence[bytes] = ()
    ) -> Generator[bytes, None, Blobs]:
        """Returns these blobs: enclosed, from the cache, or else by asking."""
        cache, blobs = self._gate.cache, Blobs()

        def receive(digests: Sequence[bytes]) -> None:
            for digest in digests:
                if digest not in wanted:
                    raise errors.Malformed(
                        "A shard encloses a blob that it does not use."
                    )
                blobs[digest] = blob = self._reader.blob(wanted[digest])
                cache.put(digest, blob, len(blob))

        receive(enclosed)
        for digest in wanted:
            if (blob := cache.get(digest)) is not None:
                blobs[digest] = blob
        if missing := [digest for digest in wanted if digest not in blobs]:
            yield from _notice(need={"digests": missing})
        receive(missing)
        return blobs

    def _wait(self, loop: ShardLoop, count: int) -> Iterator[bytes]:
        """Sends results and heartbeats until `count` clients have finished."""
        while True:
            reached = loop.finished >= count
            for index, results in loop.wait(count, service.HEARTBEAT_SECONDS).items():
                yield from self._send("results", self._keeping.results(index, results))
            if reached:
                return
            if time.monotonic() - self._spoke >= service.HEARTBEAT_SECONDS:
                yield from self._report(loop)

    def _report(self, loop: ShardLoop) -> Iterator[bytes]:
        self._spoke = time.monotonic()
        return _notice(progress={"finished": loop.finished})

    def _send(
        self,
        kind: str,
        sent: Sequence[Value],
        kept_back: Sequence[int] = (),
        **fields: Any,
    ) -> Iterator[bytes]:
        self._gate.check_leaving(sent)
        blobs = ChecksummedBlobs()
        reply = pb.Reply(**{kind: fields})
        message = getattr(reply, kind)
        message.SetInParent()
        for place, value in enumerate(sent):
            if place in kept_back:
                values.encode_zeros(cast(np.ndarray, value), message.values.add())
            elif self._gate.sums and _is_mostly_zeros(value):  # As a histogram is.
                values.encode_sparse(
                    cast(np.ndarray, value), blobs, message.values.add()
                )
            else:
                values.encode(value, blobs, message.values.add())
        message.blobs.extend(blobs.references())
        return framing.chunks(reply, blobs.values())


def _is_mostly_zeros(value: Value) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "if":
        return False
    return bool(8 * np.count_nonzero(value) < value.size - 64)


def _notice(**fields: Any) -> Iterator[bytes]:
    return audit.notice(pb.Reply(**fields))
