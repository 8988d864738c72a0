"""Answers `Ask` with the worker's own code, and keeps rare values back."""

import concurrent.futures
import logging
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import grpc

from tffrun import errors
from tffrun.transport import framing, service
from tffrun.transport import protocol_pb2 as pb
from tffrun_worker.calls import Method
from tffrun_worker.guard import audit, digests, gates
from tffrun_worker.guard.rules import Forbidden, Rules
from tffrun_worker.worker import Worker

if TYPE_CHECKING:
    from tffrun.apps.training.questions import Tally

_log = logging.getLogger(__name__)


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
        sizes, tallies = questions.tally(question, worker.records, stop.is_set)
    except Exception as error:
        _log.warning("A question on the records failed: %s", errors.describe(error))
        reason = gates.WITHHELD if rules.is_guarded else errors.describe(error)
        raise errors.Error(f"The question cannot be answered. {reason}") from None
    answer = pb.Answer(is_done=True, min_count=rules.min_count, sizes=sizes)
    for name, tally in tallies.items():
        _report(name, tally, question.are_labels, rules, answer.columns.add())
    return answer


def _report(
    name: str, tally: "Tally", are_labels: bool, rules: Rules, column: pb.Answer.Column
) -> None:
    rare = {v for v, records in tally.records.items() if records < rules.min_count}
    column.rare = len(rare)
    if rare and are_labels:
        fact = (
            f"{len(rare)} of the values of the label {name!r} are in fewer than "
            f"--min_count={rules.min_count} records here"
        )
        if rules.is_guarded:
            raise Forbidden(
                "rare_label",
                f"This worker is guarded, and {fact}. The site can merge such labels, "
                "or leave their records out. If the label is an amount, give "
                "--task=regression.",
            )
        _log.warning("%s, and go to the driver all the same.", fact)
    # Sorted, as the order in which they were met would tell of the first records.
    for value, count in sorted(tally.counts.items()):
        if are_labels or value not in rare:
            (column.texts if isinstance(value, bytes) else column.numbers).append(value)
            column.counts.append(count)
