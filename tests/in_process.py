"""Plans and runs client graphs in the test's own process, as a worker would."""

import contextlib

import tensorflow_federated as tff

from tffrun.compiler import computations
from tffrun.compiler.planner import Application, Computation, Planner
from tffrun.driver import arguments
from tffrun.driver.interpreter import Interpreter
from tffrun.driver.timing import Timing
from tffrun.engines.cache import Cache
from tffrun.engines.cancellation import Cancellation
from tffrun.engines.devices import HOST, Device
from tffrun.engines.residents import Residents
from tffrun.engines.tensorflow import eager
from tffrun.engines.tensorflow.engine import TensorFlowEngine
from tffrun.plan.clients import Shared
from tffrun.plan.passes import Options
from tffrun_worker.client_keys import ClientKeys
from tffrun_worker.worker import Worker

FAST = Options()
KEY = bytes(range(16))


def graph_of(computation):
    return computations.graph_of(tff.framework.serialize_computation(computation))


def call(graph, *tensors):
    """Runs a closed graph just as it is."""
    outputs = eager.Function(graph)(list(tensors), Cancellation())
    return [output.numpy() for output in outputs]


class _Intercepted(Exception):
    pass


def first_assignment(computation, *values):
    """Returns the first pass that a call would give to the workers."""

    def backend(assignment, timing):
        raise _Intercepted(assignment)

    signature = computation.type_signature
    argument = values if len(values) > 1 else values[0]
    application = Application(
        Computation(tff.framework.serialize_computation(computation)),
        signature,
        tuple(arguments.to_leaves(argument, signature.parameter)),
    )
    interpreter = Interpreter(Planner(), Cache(0), backend)
    try:
        interpreter.call(application, len(values[-1]), KEY, Cancellation(), Timing())
    except _Intercepted as intercepted:
        return intercepted.args[0]
    raise AssertionError("The computation has no client work.")


def keyed_clients(assignment):
    shared = Shared(assignment.shared)
    keys = ClientKeys(assignment.key, assignment.pass_, shared, Cache(0))
    return [keys.client(each.index, each.values) for each in assignment.clients]


def work(assignment, cache=None, device=HOST, options=FAST, client=0, shared=None):
    """Runs one client's work on one engine, with no fallback. Returns its outputs."""
    cache = cache or Cache(2**28)
    prepared = TensorFlowEngine(cache, Residents(cache, {}), options).prepare(
        assignment.pass_, shared or Shared(assignment.shared), device, Cancellation()
    )
    (outputs,) = prepared.work([keyed_clients(assignment)[client]], device)
    return [output.numpy() for output in outputs]


def run_shard(assignment, devices=(Device(slots=2),), options=FAST, cache_bytes=2**28):  # noqa: B008
    """Runs the cohort as one shard. Returns its results in order, and its totals."""
    worker, count = Worker(devices, cache_bytes, 2**30, {}), len(assignment.clients)
    loop = worker.open_shard(
        assignment.pass_, options, Shared(assignment.shared), count
    )
    with contextlib.closing(loop):
        loop.add(keyed_clients(assignment))
        results = loop.wait(count, timeout=120)
    assert worker.slots.finished == loop.finished == count
    return [value for index in sorted(results) for value in results[index]], loop.totals
