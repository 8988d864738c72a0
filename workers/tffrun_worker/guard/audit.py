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
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message

from tffrun import errors
from tffrun.transport import framing, service
from tffrun_worker import access
from tffrun_worker.guard.rules import Forbidden

_FAILURES = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)

_log = logging.getLogger(__name__)


class Notice(bytes):
    """A chunk that holds no result, such as a heartbeat. It is not held back."""


def notice(message: Message) -> Iterator[bytes]:
    return map(Notice, framing.chunks(message))


@dataclasses.dataclass
class Entry:
    """One line, which the call's thread fills in. docs/security.md has the fields."""

    time: str
    caller: str
    call: str
    digest: str | None = None
    clients: int = 0
    records: int = 0
    bytes: int = 0
    outcome: str = "ok"
    reason: str | None = None


def entry_of(context: grpc.ServicerContext) -> Entry | None:
    """Returns the line of a call, if there is a log."""
    return context.entry if isinstance(context, _Context) else None


def refuse(context: grpc.ServicerContext, forbidden: Forbidden) -> None:
    """Ends a call that breaks a rule."""
    if entry := entry_of(context):
        entry.reason = forbidden.rule
    _log.warning("Refused the driver at %s: %s", access.caller(context), forbidden)
    context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(forbidden)[:4000])


class AuditLog:
    """Any thread may use it. The file is opened for each line, so it may be rotated."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().absolute()
        self._is_torn = False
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
        answer: Callable[[Any], Generator[bytes, None, None]],
    ) -> Generator[bytes, None, None]:
        """Runs `answer` on a stand-in for the context, and yields what it does."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        entry = Entry(now, access.caller(context), name.rpartition("/")[2][:64])
        held: list[bytes] = []
        ending = None
        replies = answer(_Context(context, entry))
        try:
            yield from _notices(replies, entry, held)
            entry.bytes += sum(map(len, held))
        except _Aborted as aborted:
            code, _ = ending = aborted.args
            entry.outcome = "failed" if code in _FAILURES else "refused"
            entry.reason = entry.reason or code.name.lower()
        except BaseException as error:
            is_dropped = isinstance(error, GeneratorExit | grpc.RpcError)
            entry.outcome = "cancelled" if is_dropped else "failed"
            raise
        finally:
            replies.close()
            is_written = self._write(entry)
        if not is_written:
            context.abort(  # The status with which the driver stops, and says why.
                grpc.StatusCode.FAILED_PRECONDITION
                if name == service.DESCRIBE
                else grpc.StatusCode.INVALID_ARGUMENT,
                "this worker cannot write its audit log, so it answers no call.",
            )
        if ending:
            context.abort(*ending)
        yield from held

    def _write(self, entry: Entry) -> bool:
        line = json.dumps(dataclasses.asdict(entry)).encode() + b"\n"
        try:
            with self._lock, self._path.open("ab", buffering=0) as file:
                rest = b"\n" * self._is_torn + line
                while rest:  # A disk that fills up takes a part.
                    rest = rest[file.write(rest) :]
                    self._is_torn = bool(rest)
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    os.fsync(file.fileno())
        except OSError as error:
            _log.error("Cannot write to --audit_log, so a call is refused: %s", error)
            return False
        return True


def _notices(
    replies: Iterator[bytes], entry: Entry, held: list[bytes]
) -> Iterator[bytes]:
    for chunk in replies:
        if isinstance(chunk, Notice):
            entry.bytes += len(chunk)
            yield chunk
        else:
            held.append(chunk)


class _Aborted(BaseException):
    """Holds a status and its text, until the line is written."""


class _Context:
    def __init__(self, context: grpc.ServicerContext, entry: Entry) -> None:
        self._context, self.entry = context, entry

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise _Aborted(code, details)
