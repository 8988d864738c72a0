"""Plans and runs client graphs in the test's own process, as a worker would."""

import contextlib
import dataclasses

import tensorflow_federated as tff

from benchmarks.assignments import KEY, first_assignment, keyed_clients  # noqa: F401
from tffrun.compiler import computations
from tffrun.driver import outlook
from tffrun.engines.tensorflow.engine import TensorFlowEngine
from tffrun.execution import eager
from tffrun.execution.cache import Cache
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST, Device
from tffrun.execution.residents import Residents
from tffrun.plan.clients import Shared
from tffrun.plan.passes import Options
from tffrun_worker.worker import Worker

FAST = Options()


def graph_of(computation):
    return computations.graph_of(tff.framework.serialize_computation(computation))


def call(graph, *tensors):
    """Runs a closed graph just as it is."""
    outputs = eager.Function(graph)(list(tensors), Cancellation())
    return [output.numpy() for output in outputs]


def work(assignment, cache=None, device=HOST, options=FAST, client=0, shared=None):
    """Runs one client's work on one engine, with no fallback. Returns its outputs."""
    cache = cache or Cache(2**28)
    prepared = TensorFlowEngine(cache, Residents(cache), options).prepare(
        assignment.pass_, shared or Shared(assignment.shared), device, Cancellation()
    )
    (outputs,) = prepared.work([keyed_clients(assignment)[client]], device)
    return [output.numpy() for output in outputs]


def finished_shard(assignment, worker, options):
    """Runs the cohort as one shard. Returns its results in order, and its loop."""
    count, before = len(assignment.clients), worker.slots.finished
    options = dataclasses.replace(options, outlook=outlook.of(assignment, 1))
    loop = worker.open_shard(
        assignment.pass_, options, Shared(assignment.shared), count
    )
    with contextlib.closing(loop):
        loop.add(keyed_clients(assignment))
        results = loop.wait(count, timeout=120)
    assert worker.slots.finished - before == loop.finished == count
    return [value for index in sorted(results) for value in results[index]], loop


def run_shard(assignment, devices=(Device(slots=2),), options=FAST, cache_bytes=2**28):  # noqa: B008
    """Returns the results in order, and the totals."""
    worker = Worker(devices, cache_bytes, 2**30)
    results, loop = finished_shard(assignment, worker, options)
    return results, loop.totals
