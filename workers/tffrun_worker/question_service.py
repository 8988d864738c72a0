"""Answers `Ask` with the worker's own code, and keeps rare values back."""

import concurrent.futures
import logging
import threading
from collections.abc import Iterator

import grpc

from tffrun import errors
from tffrun.transport import framing, service
from tffrun.transport import protocol_pb2 as pb
from tffrun_worker.calls import Method
from tffrun_worker.guard import audit, digests, gates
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
    fields = {
        field.name: value if isinstance(value, str | int | float) else list(value)
        for field, value in question.ListFields()
    }
    digest = digests.of_json(fields)
    if entry:
        entry.digest, entry.clients = digest, len(worker.sizes)
    worker.rules.check_approved(digest)
    if entry:
        entry.records = sum(worker.sizes.values())

    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1, "tffrun-question") as thread:
        answer = thread.submit(_answer, worker, fields, stop)
        try:
            while concurrent.futures.wait([answer], service.HEARTBEAT_SECONDS).not_done:
                yield from audit.notice(pb.Answer())
        finally:
            stop.set()
    yield from framing.chunks(answer.result())


def _answer(worker: Worker, fields: dict, stop: threading.Event) -> pb.Answer:
    from tffrun.apps.training import questions

    rules = worker.rules
    try:
        question = questions.Question(**fields)
        found = questions.tally(question, worker.records, stop.is_set)
    except Exception as error:
        _log.warning("A question on the records failed: %s", errors.describe(error))
        reason = gates.WITHHELD if rules.is_guarded else errors.describe(error)
        raise _Failed(f"The question cannot be answered. {reason}") from None
    answer = pb.Answer(is_done=True, min_count=rules.min_count, sizes=found.sizes)
    are_few = found.records < rules.min_count
    if not (question.columns or question.held_out):
        sparse = [n for n, count in found.filled.items() if 0 < count < rules.min_count]
        answer.is_small = are_few
        answer.sparse.extend([] if are_few else sorted(sparse))
    for name, tally in found.tallies.items():
        # The labels of so few records would be each one's own.
        counts = dict.fromkeys(tally.records, 0) if are_few else tally.counts
        rare = {v for v, records in tally.records.items() if records < rules.min_count}
        if rare and question.are_labels:
            _object_to_labels(name, len(rare), rules)
        column = answer.columns.add(rare=len(rare))
        # Sorted, as the order in which they were met would tell of the first records.
        for value, count in sorted(counts.items()):
            if question.are_labels or value not in rare:
                told = column.texts if isinstance(value, bytes) else column.numbers
                told.append(value)
                column.counts.append(count)
    return answer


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
