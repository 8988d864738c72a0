"""Answers `Ask` with the worker's own code, and keeps rare values back."""

import concurrent.futures
import json
import logging
from collections.abc import Iterator

import grpc

from tffrun import errors
from tffrun.transport import framing, service
from tffrun.transport import protocol_pb2 as pb
from tffrun_worker.calls import Method
from tffrun_worker.guard import audit, digests, gates, purposes
from tffrun_worker.guard.rules import Forbidden, Rules
from tffrun_worker.worker import Worker

_log = logging.getLogger(__name__)


class _Failed(errors.Error):
    """The question was let near the records, and counting them went wrong."""


def methods(worker: Worker) -> dict[str, Method]:
    def ask(
        requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        try:
            question = framing.Reader(requests).message(pb.Question)
            yield from _replies(worker, question, context)
        except Forbidden as forbidden:
            audit.refuse(context, forbidden)
        except errors.Error as error:
            if isinstance(error, _Failed) and (entry := audit.entry_of(context)):
                entry.outcome = "failed"
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:4000])

    return {service.ASK: ask}


def _replies(
    worker: Worker, question: pb.Question, context: grpc.ServicerContext
) -> Iterator[bytes]:
    entry = audit.entry_of(context)
    if entry:
        entry.note(question.claims)
    is_comparison = bool(question.pooled)
    digest = digests.of_json([question.selection, question.question, is_comparison])
    purpose = purposes.of_question(question)
    if entry:
        entry.digest, entry.purpose, entry.clients = digest, purpose, len(worker.sizes)
    worker.rules.check_approved(digest, purpose, question.claims.purpose)
    if entry:
        entry.records = sum(worker.sizes.values())

    with concurrent.futures.ThreadPoolExecutor(1, "tffrun-question") as thread:
        answer = thread.submit(_answer, worker, question)
        while concurrent.futures.wait([answer], service.HEARTBEAT_SECONDS).not_done:
            yield from audit.notice(pb.Answer())
    told = answer.result()
    if entry and worker.site and question.selection:
        entry.records = worker.site.count(None, question.selection)
    yield from framing.chunks(told)


def _answer(worker: Worker, question: pb.Question) -> pb.Answer:
    if worker.site is None:
        raise errors.Error("This worker holds no records.")
    try:
        told = worker.site.answer(
            question.selection, question.question, question.pooled
        )
    except Exception as error:
        _log.warning("A question on the records failed: %s", errors.describe(error))
        reason = gates.WITHHELD if worker.rules.is_guarded else errors.describe(error)
        raise _Failed(f"The question cannot be answered. {reason}") from None
    if name := told.get("rare_label"):
        _object_to_labels(name, told["rare"][name], worker.rules)
    for column, _, text, _ in told.get("findings", ()):
        _log.warning("Beside the other sites, column %r %s.", column, text)
    return pb.Answer(content=json.dumps(told))


def _object_to_labels(name: str, rare: int, rules: Rules) -> None:
    fact = (
        f"{rare} of the values of the label {name!r} are in fewer than "
        f"--min_count={rules.min_count} records here"
    )
    if rules.is_guarded:
        raise Forbidden(
            "rare_label",
            f"This worker is guarded, and {fact}. The site can merge such labels, or "
            "leave their records out, and a run can leave a rare tag out of "
            "--label_columns. If the label is an amount, give --task=regression.",
        )
    _log.warning("%s, and go to the driver all the same.", fact)
