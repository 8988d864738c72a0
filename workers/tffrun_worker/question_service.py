"""Answers `Ask` with the worker's own code, and keeps rare values back."""

import functools
import json
import logging
from collections.abc import Iterator

import grpc

from tffrun import errors
from tffrun.privacy.masks import fingerprint
from tffrun.records import summing
from tffrun.records.private_statistics import Privacy
from tffrun.records.selection import Selection
from tffrun.records.site import Site
from tffrun.records.statistics import Statistics
from tffrun.transport import framing, service
from tffrun.transport import protocol_pb2 as pb
from tffrun_worker import heartbeats
from tffrun_worker.calls import Method
from tffrun_worker.guard import (
    audit,
    digests,
    gates,
    held_totals,
    purposes,
    site_budget,
)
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
    purpose, privacy = purposes.of_question(question), purposes.privacy_of(question)
    digest = digests.of_question(question.selection, question.question, is_comparison)
    if entry:
        entry.digest, entry.purpose, entry.clients = digest, purpose, len(worker.sizes)
    worker.rules.check_approved(digest, purpose, question.claims.purpose)
    if worker.budget and question.question and (not privacy or privacy.by_client):
        raise site_budget.not_private()
    if entry:
        entry.records = sum(worker.sizes.values())

    told = yield from heartbeats.during(
        functools.partial(_answer, worker, question, privacy)
    )
    if entry and worker.site and question.selection:
        entry.records = worker.site.count(None, question.selection)
        entry.masked = told.HasField("offer")
    yield from framing.chunks(told)


def _answer(
    worker: Worker, question: pb.Question, privacy: Privacy | None
) -> pb.Answer:
    if worker.site is None:
        raise errors.Error("This worker holds no records.")
    try:
        if privacy:
            charge = functools.partial(_charge, worker, question, privacy)
            worker.site.survey(question.selection, question.question, charge)
        told = worker.site.answer(
            question.selection,
            question.question,
            question.pooled,
            tells_spreads=worker.rules.min_sites == 1,
        )
        if worker.budget and "sizes" in told:
            told |= _rounds_left(
                worker.site, worker.budget, question.selection, told["sizes"]
            )
        found, numbers = told.pop("statistics", None), None
        if found and question.outline:
            common = Statistics.from_json(json.loads(question.outline))
            numbers = summing.digits(found, common)
    except Forbidden:
        raise
    except Exception as error:
        _log.warning("A question on the records failed: %s", errors.describe(error))
        reason = gates.WITHHELD if worker.rules.is_guarded else errors.describe(error)
        raise _Failed(f"The question cannot be answered. {reason}") from None
    if name := told.get("rare_label"):
        _object_to_labels(name, told["rare"][name], worker.rules)
    for column, _, text, _ in told.get("findings", ()):
        _log.warning("Beside the other sites, column %r %s.", column, text)
    if numbers is not None and found.records:
        work = fingerprint(question.selection.encode(), question.question.encode())
        task = fingerprint(work, question.outline.encode())
        offer = worker.held_totals.offer([numbers], question.masking, task, work)
        return pb.Answer(content="{}", offer=offer)
    if found:
        is_outline = question.wants_outline or question.outline
        if found.records and not is_outline and worker.rules.min_sites > 1:
            raise held_totals.too_few_sites(worker.rules.min_sites)
        told["statistics"] = (summing.outline(found) if is_outline else found).to_json()
        told["has_numbers"] = bool(found.records)
    return pb.Answer(content=json.dumps(told))


def _rounds_left(
    site: Site, budget: site_budget.SiteBudget, selection: str, sizes: dict[str, int]
) -> dict[str, int]:
    """So that a run need not begin what it cannot finish."""
    if not (plan := Selection.parse(selection).dp_sgd):
        return {}
    entries = [(site.own_id(client), plan.release(n)) for client, n in sizes.items()]
    return {"rounds_left": budget.rounds_left(entries)}


def _charge(worker: Worker, question: pb.Question, privacy: Privacy) -> None:
    if question.outline or question.pooled:  # Other noise would be a second release.
        raise Forbidden(
            "survey",
            "This site no longer has its answer to the survey. Start the run again.",
        )
    if worker.budget:
        worker.budget.spend([(None, privacy.release)])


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
