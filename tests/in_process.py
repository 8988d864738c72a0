"""Plans and runs client graphs in the test's own process."""

import tensorflow_federated as tff

from tffrun.compiler import computations
from tffrun.compiler.planner import Application, Computation, Planner
from tffrun.driver import arguments
from tffrun.driver.interpreter import Interpreter
from tffrun.driver.timing import Timing
from tffrun.engines.cache import Cache
from tffrun.engines.devices import HOST
from tffrun.engines.tensorflow import eager
from tffrun.engines.tensorflow.caller import Caller
from tffrun.plan.passes import Options

FAST = Options()


def graph_of(computation):
    return computations.graph_of(tff.framework.serialize_computation(computation))


def call(graph, *tensors):
    """Runs a closed graph just as it is."""
    outputs = eager.Function(graph)(list(tensors), eager.Cancellation())
    return [output.numpy() for output in outputs]


class _Intercepted(Exception):
    pass


def first_assignment(computation, *values):
    """Returns the first assignment that a call would give to the workers."""

    def backend(assignment, timing):
        raise _Intercepted(assignment)

    signature = computation.type_signature
    argument = values if len(values) > 1 else values[0]
    application = Application(
        Computation(tff.framework.serialize_computation(computation)),
        signature,
        tuple(arguments.to_leaves(argument, signature.parameter)),
    )
    runtime = Interpreter(Planner(), Caller(Cache(0)), backend)
    try:
        runtime.call(application, len(values[-1]), eager.Cancellation(), Timing())
    except _Intercepted as intercepted:
        return intercepted.args[0]
    raise AssertionError("The computation has no client work.")


def work(assignment, caller=None, device=HOST, options=FAST, client=0, shared=None):
    """Runs one client's work, and returns its outputs."""
    routine = assignment.pass_.work
    operands = routine.select(
        [*(shared or assignment.shared), *assignment.clients[client].values]
    )
    caller = caller or Caller(Cache(2**26))
    outputs = caller.run(routine.graph, operands, eager.Cancellation(), device, options)
    return [output.numpy() for output in outputs]
