"""The audit log has one line for each call, whatever befalls the worker or the file."""

import json
import signal

import grpc
import pytest

import tffrun
from tests.cluster.gated import GatedRound
from tests.workers import wait_until
from tffrun.transport import service
from tffrun_worker.access import Caller
from tffrun_worker.guard import audit
from tffrun_worker.stand_in import Aborted, StandIn


class Context(StandIn):
    def peer(self):
        return "ipv4:127.0.0.1:1"


def call(log, touched):
    def answer(_):
        touched.append(True)
        yield audit.Notice(b".")
        yield b"a result"

    return log.recorded(service.RUN, Context(), Caller("127.0.0.1:1"), answer)


def outcomes(path):
    lines = map(json.loads, path.read_text().splitlines())
    return [
        (n["outcome"], n["reason"], n["bytes"]) for n in lines if n["call"] == "Run"
    ]


def test_a_call_that_outlasts_the_log_has_one_line_and_no_result(tmp_path):
    log = audit.AuditLog(path := tmp_path / "log")
    replies = call(log, [])
    assert next(replies) == b"."
    log.close()

    with pytest.raises(Aborted) as raised:
        next(replies)
    assert raised.value.args[0] is grpc.StatusCode.UNAVAILABLE
    assert outcomes(path) == [("cancelled", None, 1)]


def test_no_call_begins_while_the_log_cannot_be_opened_or_owes_a_line(tmp_path):
    log, touched = audit.AuditLog(path := tmp_path / "log"), []

    def is_refused():
        with pytest.raises(Aborted, match="cannot write its audit log"):
            list(call(log, touched))

    path.unlink()
    path.mkdir()
    is_refused()
    assert not touched

    path.rmdir()
    path.symlink_to("/dev/full")
    is_refused()
    is_refused()
    assert len(touched) == 1

    path.unlink()
    assert list(call(log, touched)) == [b".", b"a result"]
    assert outcomes(path) == [("refused", "audit_log", 1), ("ok", None, 9)]


def test_a_worker_that_is_stopped_logs_the_call_under_way(start_worker, tmp_path):
    path, gated = tmp_path / "log", GatedRound(tmp_path)
    worker = start_worker(f"--audit_log={path}", "--drain_seconds=0")
    with tffrun.connect(worker.address, timeout=1) as cluster:
        gated.hold(client=0)
        running = gated.start(cluster)
        gated.wait_for(0)
        worker.process.send_signal(signal.SIGTERM)
        assert worker.process.wait() == 0
        wait_until(running.done)

    assert "cancelled" in [outcome for outcome, _, _ in outcomes(path)]
