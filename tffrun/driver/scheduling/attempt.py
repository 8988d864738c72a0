"""One attempt to have one worker run one shard."""

import itertools
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator

import grpc
import tensorflow as tf

from tffrun import errors
from tffrun.driver.scheduling.sharding import Shard
from tffrun.errors import Malformed
from tffrun.plan.clients import ShardOutput, Spent
from tffrun.plan.values import Value
from tffrun.transport import framing, values
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs
from tffrun.transport.connection import Connection, Unreachable, diagnose
from tffrun.transport.links import Link

_NOT_IN_THIS_VERSION = re.compile(
    r"TensorFlow \S+ has no |No (registered .* )?OpKernel|not in the list of allowed"
)
_REJECTIONS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.OUT_OF_RANGE)


class Attempt:
    """Talks to the worker on a thread of its own, which alone sets the attributes.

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
        self._is_answered = False
        self._outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        self._outbox.put(request)
        self._call = connection.run(self._requests())
        threading.Thread(target=self._run, name="tffrun-attempt", daemon=True).start()

    @property
    def current_client(self) -> int:
        """The first client that is not finished, or else the last."""
        clients = self.shard.clients
        return clients[min(self.finished, len(clients) - 1)].index

    def abandon(self) -> None:
        if not self._is_answered:  # Otherwise the call ends by itself, for less work.
            self._call.cancel()

    def _requests(self) -> Iterator[bytes]:
        for chunk in itertools.chain.from_iterable(iter(self._outbox.get, None)):
            self.bytes_sent += len(chunk)
            yield chunk
            self.heard = time.monotonic()

    def _replies(self) -> Iterator[bytes]:
        for chunk in self._call:
            self.accepted, self.heard = True, time.monotonic()
            self.bytes_received += len(chunk)
            yield chunk

    def _run(self) -> None:
        try:
            self.outcome = self._converse()
            self._is_answered = True
        except errors.ComputationError as error:
            self.outcome = error
        except grpc.RpcError as error:
            self.outcome = self._explain(error)
        except Malformed as error:
            self.outcome = Unreachable(f"its reply was damaged ({error})")
        except Exception as error:
            self.outcome = error
        finally:
            self._outbox.put(None)
            self.abandon()
            self._notify(self)

    def _explain(self, error: grpc.RpcError) -> Exception:
        if error.code() in _REJECTIONS:
            return errors.Error(
                f"The worker {self.link.endpoint} refused {self.shard}: "
                f"{error.details()}"
            )
        problem = diagnose(error)
        return errors.Full(str(problem)) if problem.is_full else problem

    def _converse(self) -> ShardOutput:
        reader = framing.Reader(self._replies())
        indices = (client.index for client in self.shard.clients)
        results, owner = {}, self.link.endpoint.address
        while True:
            reply = reader.message(pb.Reply)
            match reply.WhichOneof("kind"):
                case "need":
                    needed = [self._blobs[digest] for digest in reply.need.digests]
                    self._outbox.put(framing.chunks(None, needed))
                case "progress":
                    self._note_progress(reply.progress.finished)
                case "results":
                    results[next(indices)] = _receive(reply.results, reader, owner)
                case "done":
                    done = reply.done
                    totals = _receive(done, reader, owner)
                    spent = Spent(*(getattr(done.spent, x) for x in Spent._fields))
                    return ShardOutput(
                        results,
                        totals,
                        list(done.fallbacks),
                        done.compiled,
                        done.why,
                        spent,
                    )
                case _:
                    raise errors.ComputationError(
                        f"The computation failed at client {reply.failure.client}, on "
                        f"the worker {self.link.endpoint}: {reply.failure.message}"
                        f"{self._version_advice(reply.failure.message)}"
                    )

    def _version_advice(self, failure: str) -> str:
        ours, theirs = tf.__version__, self.connection.description.tensorflow_version
        if ours == theirs or not _NOT_IN_THIS_VERSION.search(failure):
            return ""
        return (
            f"\nThis driver has TensorFlow {ours}, and that worker {theirs}. Give the "
            "worker the driver's version: Python 3.12 and later install the newer one."
        )

    def _note_progress(self, finished: int) -> None:
        if finished > self.finished or not self.begun:
            self.finished, self.advanced = finished, time.monotonic()
        if not self.begun:
            self.begun = True
            self._notify(self)


def _receive(
    message: pb.Reply.Values, reader: framing.Reader, owner: str
) -> list[Value]:
    blobs = Blobs((blob.digest, reader.returned(blob)) for blob in message.blobs)
    return [values.decode(value, blobs, owner) for value in message.values]
