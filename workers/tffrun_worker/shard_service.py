"""The worker's side of `tffrun.Worker`, as `protocol.proto` describes it."""

import collections
import contextlib
import time
from collections.abc import Generator, Iterable, Iterator, Sequence

import grpc

from tffrun.engines.shard_loop import ShardLoop
from tffrun.engines.tensorflow import failures
from tffrun.engines.tensorflow.prepared import ClientFailed
from tffrun.errors import Malformed
from tffrun.plan.clients import Client
from tffrun.plan.values import Value
from tffrun.transport import framing, passes, service, values
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs
from tffrun_worker.server import Method
from tffrun_worker.worker import Busy, TooLarge, Worker

# Clients are fetched a window at a time, while the window before runs. So memory
# follows the window, not the shard.
_WINDOW_BYTES = 8 * 2**20
_WINDOW_CLIENTS = 512


def methods(worker: Worker) -> dict[str, Method]:
    def describe(_: Iterator[bytes], __: grpc.ServicerContext) -> Iterator[bytes]:
        return framing.chunks(worker.describe())

    def run(
        requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        try:
            with (
                worker.running_a_shard(),
                contextlib.closing(_Call(worker, requests)) as call,
            ):
                yield from call.replies()
        except Malformed as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except TooLarge as error:
            context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
        except Busy as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))

    return {service.DESCRIBE: describe, service.RUN: run}


class _Call:
    """One `Run`, on one thread. A call that the driver drops ends at its next yield."""

    _run: ShardLoop | None = None

    def __init__(self, worker: Worker, requests: Iterator[bytes]) -> None:
        self._worker = worker
        self._reader = framing.Reader(requests)
        self._held: collections.deque[int] = collections.deque()
        self._spoke = time.monotonic()

    def replies(self) -> Iterator[bytes]:
        shard = self._reader.message(pb.Shard)
        graphs = [routine.graph for routine in passes.routines_of(shard)]
        blobs = yield from self._fetch([*graphs, *_references(shard.shared)])
        worker, (pass_, options) = self._worker, passes.decode(shard, blobs)
        shared = worker.broadcast(shard.shared, blobs)
        run = self._run = ShardLoop(worker.caller, worker.slots, pass_, options, shared)
        try:
            yield from self._run_clients(shard, run)
            yield from _send("done", run.totals())
        except ClientFailed as failed:
            message = failures.describe(failed.cause)
            failure = pb.Reply.Failure(client=failed.index, message=message)
            yield from framing.chunks(pb.Reply(failure=failure))

    def close(self) -> None:
        if self._run:
            self._run.close()
        self._worker.hold(-sum(self._held))

    def _run_clients(self, shard: pb.Shard, run: ShardLoop) -> Iterator[bytes]:
        added = 0
        for window in self._windows(shard):
            sent = [value for client in window for value in client.values]
            blobs = yield from self._fetch(_references(sent))
            if shard.one_at_a_time:
                yield from self._wait(run, added)
            yield from self._report(run)
            run.add(
                Client(client.index, [values.decode(v, blobs) for v in client.values])
                for client in window
            )
            if added:
                yield from self._wait(run, added)
                self._worker.hold(-self._held[1])
                del self._held[1]
            added += len(window)
        yield from self._wait(run, added)

    def _windows(self, shard: pb.Shard) -> Iterator[list[pb.Client]]:
        window: list[pb.Client] = []
        size = 0
        for client in shard.clients:
            window.append(client)
            size += sum(reference.size for reference in _references(client.values))
            full = size >= _WINDOW_BYTES or len(window) >= _WINDOW_CLIENTS
            if shard.one_at_a_time or (
                full and len(window) >= self._worker.slots.count
            ):
                yield window
                window, size = [], 0
        if window:
            yield window

    def _fetch(self, references: Iterable[pb.BlobRef]) -> Generator[bytes, None, Blobs]:
        """Returns these blobs, from the cache or else from the driver."""
        wanted = {reference.digest: reference for reference in references}
        size = sum(reference.size for reference in wanted.values())
        self._worker.hold(size)
        self._held.append(size)

        cache, blobs = self._worker.cache, Blobs()
        for digest in wanted:
            if (blob := cache.get(digest)) is not None:
                blobs[digest] = blob
        if missing := [digest for digest in wanted if digest not in blobs]:
            yield from framing.chunks(pb.Reply(need={"digests": missing}))
        for digest in missing:
            blobs[digest] = blob = self._reader.blob(wanted[digest])
            cache.put(digest, blob, len(blob))
        return blobs

    def _wait(self, run: ShardLoop, count: int) -> Iterator[bytes]:
        """Sends results and heartbeats until `count` clients have finished."""
        while True:
            reached = run.finished >= count
            for results in run.wait(count, service.HEARTBEAT_SECONDS).values():
                yield from _send("results", results)
            if reached:
                return
            if time.monotonic() - self._spoke >= service.HEARTBEAT_SECONDS:
                yield from self._report(run)

    def _report(self, run: ShardLoop) -> Iterator[bytes]:
        self._spoke = time.monotonic()
        return framing.chunks(pb.Reply(progress={"finished": run.finished}))


def _references(messages: Iterable[pb.Value]) -> Iterator[pb.BlobRef]:
    for message in messages:
        yield from values.references(message)


def _send(kind: str, sent: Sequence[Value]) -> Iterator[bytes]:
    blobs, reply = Blobs(), pb.Reply()
    message = getattr(reply, kind)
    message.SetInParent()
    message.values.extend(values.encode(value, blobs) for value in sent)
    message.blobs.extend(map(blobs.refer, list(blobs.values())))
    return framing.chunks(reply, blobs.values())
