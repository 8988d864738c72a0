"""Catches the work that a call would give to workers, to run it in this process."""

from typing import Any, NoReturn

import tensorflow_federated as tff

from tffrun.compiler.planner import Application, Computation, Planner
from tffrun.driver import arguments
from tffrun.driver.assignment import Assignment
from tffrun.driver.interpreter import Interpreter
from tffrun.driver.timing import Timing
from tffrun.execution.cache import Cache
from tffrun.execution.cancellation import Cancellation
from tffrun.plan.clients import Client, Shared
from tffrun_worker.client_keys import ClientKeys

KEY = bytes(range(16))


class _Intercepted(Exception):
    pass


def first_assignment(computation: tff.Computation, *values: Any) -> Assignment:
    """Returns the first pass that a call would give to the workers."""

    def backend(assignment: Assignment, timing: Timing) -> NoReturn:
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


def keyed_clients(assignment: Assignment) -> list[Client]:
    shared = Shared(assignment.shared)
    keys = ClientKeys(assignment.key, assignment.pass_, shared, Cache(0))
    return [keys.client(each.index, each.values) for each in assignment.clients]
