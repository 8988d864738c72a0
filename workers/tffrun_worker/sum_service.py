"""Answers `Sum`, with a masked share of totals that are held here or with its seal."""

import functools
from collections.abc import Iterator

import grpc

from tffrun import errors
from tffrun.plan.blob import Blob
from tffrun.transport import framing, service
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import ChecksummedBlobs
from tffrun_worker import heartbeats
from tffrun_worker.calls import Method
from tffrun_worker.guard import audit
from tffrun_worker.guard.held_totals import Forgotten, HeldTotals
from tffrun_worker.guard.rules import Forbidden


def methods(held: HeldTotals) -> dict[str, Method]:
    def answer(
        requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        entry = audit.entry_of(context)
        try:
            request = framing.Reader(requests).message(pb.Sum)
            if entry:
                entry.note(request.claims)
                entry.purpose, entry.masked = _purpose(request), True
            yield from _replies(held, request)
        except Forgotten:
            if entry:
                entry.outcome = "failed"
            yield from framing.chunks(pb.Answer(content=service.FORGOTTEN))
        except Forbidden as forbidden:
            audit.refuse(context, forbidden)
        except errors.Malformed as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    return {service.SUM: answer}


def _replies(held: HeldTotals, request: pb.Sum) -> Iterator[bytes]:
    answer, blobs = pb.Answer(content="{}"), []
    if request.wants_share:
        words = yield from heartbeats.during(functools.partial(held.share, request))
        blobs.append(Blob(words.view("u1").data))
        answer.share.CopyFrom(ChecksummedBlobs().refer_to_tensor(blobs[0]))
    if request.wants_seal:
        answer.seal_parts.extend(held.seal_parts(request))
    yield from framing.chunks(answer, blobs)


def _purpose(request: pb.Sum) -> str:
    sites = errors.printable(", ".join(offer.site for offer in request.offers))
    wanted = {"masked share": request.wants_share, "seal": request.wants_seal}
    parts = " and its ".join(filter(wanted.get, wanted))
    return f"Sends its {parts} of a sum over {sites}."
