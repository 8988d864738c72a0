"""A broken rewrite costs speed and one warning, and never a round."""

import sys
import threading

import numpy as np
import pytest
import tensorflow_federated as tff

import tffrun
from tests import models
from tests.computations import on_each_client
from tests.in_process import first_assignment, work
from tests.workers import FALLBACK
from tffrun.execution.cache import Cache
from tffrun.execution.caller import Caller
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST
from tffrun.graphs import pipeline

WORKER_WITH_A_BROKEN_REWRITE = """
import sys
from tffrun_worker import command, hardware

def claim(request, claim=hardware.claim):
    devices = claim(request)
    from tffrun.graphs.rewrites import identities

    def broken(graph):
        for node in graph.node:
            if node.op == "While":
                node.input.pop(0)
        return graph

    identities.bypass_identities = broken
    return devices

hardware.claim = claim
sys.argv = sys.argv[3:]
command.main()
"""


@pytest.mark.falls_back
def test_round_gives_the_plain_answer_and_the_driver_warns_once(start_worker, caplog):
    worker = start_worker(prefix=[sys.executable, "-c", WORKER_WITH_A_BROKEN_REWRITE])
    process = models.fed_avg()
    with tffrun.connect(worker.address, rewrites=False):
        state = process.initialize()
        plain = models.train(process, state, models.clients())

    with tffrun.connect(worker.address):
        models.assert_close(models.train(process, state, models.clients()), plain, 0)

    (warning,) = (message for message in caplog.messages if FALLBACK in message)
    assert "without the rewrites" in warning
    assert worker.address in warning
    assert worker.log().count(FALLBACK) == 1


def test_rewriting_one_graph_holds_up_no_other(monkeypatch):
    def adding(n):
        add = tff.tensorflow.computation(lambda x: x + n, np.int32)
        return first_assignment(on_each_client(add), [1])

    slow, quick = adding(1), adding(2)
    begin, entered, release = pipeline.begin, threading.Event(), threading.Event()

    def held(*arguments):
        if not entered.is_set():
            entered.set()
            release.wait(60)
        return begin(*arguments)

    monkeypatch.setattr(pipeline, "begin", held)
    cache = Cache(2**24)
    caller = Caller(cache, Cancellation())
    rewriting = threading.Thread(
        target=lambda: caller.executable(slow.pass_.work.graph, HOST, keyed=True).draft
    )
    rewriting.start()
    entered.wait(60)

    assert caller.executable(quick.pass_.work.graph, HOST, keyed=True).draft
    assert work(quick, cache) == [3]
    assert rewriting.is_alive()
    release.set()
