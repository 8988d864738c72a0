"""Writes a line of JSON for each call, before any of its results leaves."""

import dataclasses
import datetime
import json
import logging
import os
import stat
import threading
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from tffrun import errors
from tffrun.transport import framing, service
from tffrun.transport import protocol_pb2 as pb
from tffrun_worker.access import Caller
from tffrun_worker.guard.rules import Forbidden
from tffrun_worker.stand_in import Aborted, Deferred

_PURPOSES = {
    service.KNOCK: "A caller whose credentials did not fit asks why.",
    service.DESCRIBE: "Tells the devices, the columns, and the clients' ids and sizes.",
    service.DELIVER: "Takes a finished model, and works out this site's own scores.",
}
_FAILURES = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)

_log = logging.getLogger(__name__)


class Notice(bytes):
    """A chunk that holds no result, such as a heartbeat. It is not held back."""


def notice(message: Message) -> Iterator[bytes]:
    return map(Notice, framing.chunks(message))


@dataclasses.dataclass(eq=False)
class Entry:
    """One line, which the call's thread fills in. docs/approving.md has the fields."""

    time: str
    caller: str
    caller_name: str | None
    call: str
    digest: str | None = None
    purpose: str | None = None
    clients: int = 0
    records: int = 0
    bytes: int = 0
    masked: bool = False
    outcome: str = "ok"
    reason: str | None = None
    claimed_name: str | None = None
    claimed_run: str | None = None
    claimed_round: int | None = None
    claimed_purpose: str | None = None

    def note(self, claims: pb.Claims) -> None:
        self.claimed_name, self.claimed_run, self.claimed_purpose = (
            errors.printable(text)[:200] or None
            for text in (claims.name, claims.run, claims.purpose)
        )
        self.claimed_round = claims.round or None


def entry_of(context: grpc.ServicerContext) -> Entry | None:
    """Returns the line of a call, if there is a log."""
    return context.entry if isinstance(context, _Audited) else None


def refuse(context: grpc.ServicerContext, forbidden: Forbidden) -> None:
    """Ends a call that breaks a rule."""
    if entry := entry_of(context):
        entry.reason = forbidden.rule
    _log.warning("Refused the driver at %s: %s", Caller.at(context), forbidden)
    context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(forbidden)[:4000])


class AuditLog:
    """Any thread may use it. The file is opened for each line, so it may be rotated."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().absolute()
        self._open: list[Entry] = []  # Of the calls under way.
        self._unwritten: list[Entry] = []  # No call begins until they are written.
        self._is_torn = self._is_closed = False
        self._lock = threading.Lock()
        try:
            self._path.open("ab").close()
        except OSError as error:
            raise errors.Error(
                f"Cannot write to --audit_log={path}: {error.strerror}."
            ) from None

    def recorded(
        self,
        name: str,
        context: grpc.ServicerContext,
        caller: Caller,
        answer: Callable[[Any], Generator[bytes, None, None]],
    ) -> Generator[bytes, None, None]:
        """Runs `answer` on a stand-in for the context, and yields what it does."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        entry = Entry(now, str(caller), caller.name, name.rpartition("/")[2][:64])
        entry.purpose = _PURPOSES.get(name)
        if not self._begin(entry):
            self._turn_away(name, context)
        held: list[bytes] = []
        ending = None
        replies = answer(_Audited(context, entry))
        try:
            yield from _notices(replies, entry, held)
        except Aborted as aborted:
            held.clear()
            code, _ = ending = aborted.args
            if entry.outcome == "ok":  # Or else the method has said what it was.
                entry.outcome = "failed" if code in _FAILURES else "refused"
                entry.reason = entry.reason or code.name.lower()
        except BaseException as error:
            held.clear()
            is_dropped = isinstance(error, GeneratorExit | grpc.RpcError)
            entry.outcome = "cancelled" if is_dropped else "failed"
            raise
        finally:
            replies.close()
            is_written = self._end(entry, sum(map(len, held)))
        if not is_written:
            self._turn_away(name, context)
        if ending:
            context.abort(*ending)
        yield from held

    def close(self) -> None:
        """Writes the calls under way as cancelled. No result of theirs leaves then."""
        with self._lock:
            self._is_closed = True
            self._unwritten += [
                dataclasses.replace(entry, outcome="cancelled") for entry in self._open
            ]
            self._open.clear()
            self._flush()

    def _begin(self, entry: Entry) -> bool:
        with self._lock:
            if self._is_closed or not self._flush():
                return False
            self._open.append(entry)
            return True

    def _end(self, entry: Entry, held_bytes: int) -> bool:
        with self._lock:
            if self._is_closed:
                return False
            self._open.remove(entry)
            line = dataclasses.replace(entry, bytes=entry.bytes + held_bytes)
            self._unwritten.append(line)
            if self._flush():
                return True
            if entry.outcome == "ok":
                entry.outcome, entry.reason = "refused", "audit_log"
            self._unwritten[-1] = entry
            return False

    def _flush(self) -> bool:
        """Even with no line to write, it finds out whether the file can be opened."""
        try:
            with self._path.open("ab", buffering=0) as file:
                while self._unwritten:
                    line = json.dumps(dataclasses.asdict(self._unwritten[0])).encode()
                    rest = b"\n" * self._is_torn + line + b"\n"
                    while rest:  # A disk that fills up takes a part.
                        rest = rest[file.write(rest) :]
                        self._is_torn = bool(rest)
                    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                        os.fsync(file.fileno())
                    del self._unwritten[0]
        except OSError as error:
            _log.error("Cannot write to --audit_log, so a call is refused: %s", error)
            return False
        return True

    def _turn_away(self, name: str, context: grpc.ServicerContext) -> None:
        if self._is_closed:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is shutting down")
        context.abort(  # The status with which the driver stops, and says why.
            grpc.StatusCode.FAILED_PRECONDITION
            if name == service.DESCRIBE
            else grpc.StatusCode.INVALID_ARGUMENT,
            "this worker cannot write its audit log, so it answers no call.",
        )


def _notices(
    replies: Iterator[bytes], entry: Entry, held: list[bytes]
) -> Iterator[bytes]:
    for chunk in replies:
        if isinstance(chunk, Notice):
            entry.bytes += len(chunk)
            yield chunk
        else:
            held.append(chunk)


class _Audited(Deferred):
    def __init__(self, context: grpc.ServicerContext, entry: Entry) -> None:
        super().__init__(context)
        self.entry = entry
