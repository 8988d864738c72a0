"""One attempt to have one worker run one shard."""

import time
from collections.abc import Callable, Iterator

import grpc

from tffrun import errors
from tffrun.driver.scheduling.sharding import Shard
from tffrun.errors import Malformed
from tffrun.execution import donation
from tffrun.plan.clients import ShardOutput, Spent
from tffrun.plan.values import Value
from tffrun.transport import framing, network, service, values
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs
from tffrun.transport.channels import Stream
from tffrun.transport.connection import Connection, Unreachable, diagnose
from tffrun.transport.links import Link

_REJECTIONS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.OUT_OF_RANGE)


class Attempt:
    """Talks to the worker on the network's thread, which alone sets the attributes.

    It calls `notify` when the work begins, and when it has an `outcome`.

    Attributes:
        accepted: Whether the worker has said anything.
        begun: Whether the worker has the shared values, and is running clients.
        finished: How many clients it has finished.
        heard: When bytes last moved.
        advanced: When it last began or finished a client.
        outcome: The output, or an error. After `Unreachable` or `Full`, try again.
    """

    def __init__(
        self,
        link: Link,
        connection: Connection,
        shard: Shard,
        request: Iterator[bytes],
        blobs: Blobs,
        notify: Callable[["Attempt"], None],
    ) -> None:
        self.link, self.connection, self.shard = link, connection, shard
        self.accepted = self.begun = False
        self.finished = self.bytes_sent = self.bytes_received = 0
        self.started = self.heard = self.advanced = time.monotonic()
        self.outcome: ShardOutput | Exception | None = None
        self._blobs, self._notify = blobs, notify
        self._running = network.start(self._run(request))

    @property
    def current_client(self) -> int:
        """The first client that is not finished, or else the last."""
        clients = self.shard.clients
        return clients[min(self.finished, len(clients) - 1)].index

    def abandon(self) -> None:
        if self.outcome is None:
            self._running.cancel()

    async def _run(self, request: Iterator[bytes]) -> None:
        try:
            stream = await self.connection.channel.open(service.RUN)
            try:
                self.outcome = await self._converse(stream, request)
            except BaseException:
                stream.cancel()
                raise
            stream.finish()
        except errors.ComputationError as error:
            self.outcome = error
        except grpc.RpcError as error:
            self.outcome = self._explain(error)
        except Malformed as error:
            self.outcome = Unreachable(f"its reply was damaged ({error})")
        except Exception as error:
            self.outcome = error
        self._notify(self)

    async def _write(self, stream: Stream, chunks: Iterator[bytes]) -> None:
        for chunk in chunks:
            self.bytes_sent += len(chunk)
            if not await stream.write(chunk):
                return
            self.heard = time.monotonic()

    async def _read(self, stream: Stream) -> bytes | None:
        if (chunk := await stream.read()) is not None:
            self.accepted, self.heard = True, time.monotonic()
            self.bytes_received += len(chunk)
        return chunk

    def _explain(self, error: grpc.RpcError) -> Exception:
        if error.code() in _REJECTIONS:
            return errors.Error(
                f"The worker {self.link.endpoint} refused {self.shard}: "
                f"{error.details()}"
            )
        problem = diagnose(error)
        return errors.Full(str(problem)) if problem.is_full else problem

    async def _converse(self, stream: Stream, request: Iterator[bytes]) -> ShardOutput:
        await self._write(stream, request)
        reader = framing.AsyncReader(lambda: self._read(stream))
        indices = (client.index for client in self.shard.clients)
        results, owner = {}, self.link.endpoint.address
        while True:
            reply = await reader.message(pb.Reply)
            match reply.WhichOneof("kind"):
                case "need":
                    needed = [self._blobs[digest] for digest in reply.need.digests]
                    await self._write(stream, framing.chunks(None, needed))
                case "progress":
                    self._note_progress(reply.progress.finished)
                case "results":
                    results[next(indices)] = await _receive(
                        reply.results, reader, owner
                    )
                case "done":
                    done = reply.done
                    totals = await _receive(done, reader, owner)
                    spent = Spent(*(getattr(done.spent, x) for x in Spent._fields))
                    return ShardOutput(
                        results,
                        totals,
                        list(done.fallbacks),
                        done.compiled,
                        done.why,
                        spent,
                        (self.link, done.offer) if done.HasField("offer") else None,
                    )
                case _:
                    raise errors.ComputationError(
                        f"The computation failed at client {reply.failure.client}, on "
                        f"the worker {self.link.endpoint}: {reply.failure.message}"
                    )

    def _note_progress(self, finished: int) -> None:
        if finished > self.finished or not self.begun:
            self.finished, self.advanced = finished, time.monotonic()
        if not self.begun:
            self.begun = True
            self._notify(self)


async def _receive(
    message: pb.Reply.Values, reader: framing.AsyncReader, owner: str
) -> list[Value]:
    blobs = Blobs()
    for blob in message.blobs:
        blobs[blob.digest] = await reader.returned(blob, donation.allocate(blob.size))
    return [values.decode(value, blobs, owner) for value in message.values]
