"""Answers `Deliver`: keeps a finished model, and says how it did at this site."""

import contextlib
import json
import logging
from collections.abc import Iterator

import grpc

from tffrun import errors
from tffrun.modeling.scores import Scores
from tffrun.runs import run_folder
from tffrun.transport import framing, service
from tffrun.transport import protocol_pb2 as pb
from tffrun_worker.calls import Method
from tffrun_worker.guard import audit
from tffrun_worker.worker import Worker

_log = logging.getLogger(__name__)


def methods(worker: Worker) -> dict[str, Method]:
    def deliver(
        requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        try:
            reader = framing.Reader(requests)
            delivery = reader.message(pb.Delivery)
            if entry := audit.entry_of(context):
                entry.note(delivery.claims)
            _take(worker, delivery, reader)
        except errors.Error as error:
            _log.warning("A model was not kept: %s", error)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:4000])
        return framing.chunks(pb.Answer(content="{}"))

    return {service.DELIVER: deliver}


def _take(worker: Worker, delivery: pb.Delivery, reader: framing.Reader) -> None:
    if delivery.files.keys() - {*run_folder.DELIVERED}:
        raise errors.Malformed("A delivery has a file that is no part of a model.")
    scores, run = _own_scores(worker, delivery), errors.printable(delivery.claims.run)
    if scores:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
        _log.info(
            "The run %s on this site's held-out records: %s.",
            run,
            errors.printable(figures),
        )
    held = worker.hold(sum(each.size for each in delivery.files.values()))
    try:
        files = {
            n: bytes(reader.blob(r).data) for n, r in sorted(delivery.files.items())
        }
        if files and worker.model_folder:
            worker.model_folder.keep(files, scores)
            _log.info(
                "The model of the run %s is in %s.", run, worker.model_folder.path
            )
    except OSError as error:
        raise errors.Error(
            f"It cannot write to --model_dir: {error.strerror}."
        ) from None
    except (ValueError, LookupError, TypeError):
        raise errors.Malformed("A delivery lacks the run's settings.") from None
    finally:
        worker.hold(-held)


def _own_scores(worker: Worker, delivery: pb.Delivery) -> dict[str, float]:
    """They are exact, and stay here. There are none unless that round was scored."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        sums = worker.held_out_sums[delivery.claims.run, delivery.claims.round]
        scores = Scores(**json.loads(delivery.scoring)).of(sums)
        return {
            "round": delivery.claims.round,
            "records": int(sums["num_examples"]),
        } | scores
    return {}
