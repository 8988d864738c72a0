"""Calls the function that --algorithm names, with the arguments that it asks for."""

import contextlib
import inspect
import logging
from collections.abc import Callable
from typing import Any

import tensorflow_federated as tff

from tffrun import errors
from tffrun.apps.training import algorithms, scaffold
from tffrun.apps.training.flags import RULES
from tffrun.apps.training.settings import Settings
from tffrun.apps.training.stateful import StatefulProcess
from tffrun.modeling import digests, user_code

_log = logging.getLogger(__name__)

# The flags that only the algorithm can apply, by the argument that carries them.
_CARRIED = {
    "client_optimizer": ("client_optimizer", "client_lr", "client_momentum"),
    "server_optimizer": ("server_optimizer", "server_lr", "server_momentum"),
    "proximal_strength": ("proximal_strength",),
    "aggregator": ("aggregator", "robust", "compression"),
}


def build(model_fn: Callable[[], Any], on_clients: Any, settings: Settings) -> Any:
    """Returns a `LearningProcess` or a `StatefulProcess`."""
    where = _flag(settings)
    offered = {name: getattr(settings, name) for name in RULES} | {
        "client_optimizer": on_clients,
        "server_optimizer": algorithms.server_optimizer(settings),
        "aggregator": algorithms.aggregator(settings),
    }
    with user_code.explained(f"{where} cannot be built"):
        function = _function(settings)
        # A flag that is not set leaves the function's own default.
        arguments = {
            name: offered[name]
            for name, parameter in _parameters(function).items()
            if name in offered
            and (offered[name] is not None or parameter.default is parameter.empty)
        }
        process = function(model_fn, **arguments)
    if not isinstance(
        process, tff.learning.templates.LearningProcess | StatefulProcess
    ):
        raise errors.Error(
            f"{where} must return a tff.learning.templates.LearningProcess or a "
            f"tffrun.StatefulProcess, not {type(process).__name__}."
        )
    return process


def check_flags(settings: Settings) -> None:
    """Refuses or points out the flags that were given, and that the function omits."""
    with user_code.explained(f"{_flag(settings)} cannot be built"):
        taken = _parameters(_function(settings))
    defaults = Settings().with_defaults()
    for carrier, flags in _CARRIED.items():
        for flag in flags if carrier not in taken else ():
            if flag in taken or getattr(settings, flag) == getattr(defaults, flag):
                continue
            fault = (
                f"--{flag} has no effect, as {_flag(settings)} takes no `{carrier}`."
            )
            if carrier == "aggregator":  # The user counts on its protection.
                raise errors.Error(fault)
            _log.warning("%s", fault)


def digest(process: Any) -> str:
    state_type, getter = (
        process.initialize.type_signature.result.member,
        process.get_model_weights,
    )
    with contextlib.suppress(Exception):  # A Python function may be one of NumPy's.
        if not isinstance(getter, tff.Computation):
            getter = tff.tensorflow.computation(
                lambda state: process.get_model_weights(state), state_type
            )
    parts = [process.initialize, process.next, getter, process.set_model_weights]
    protos = [
        tff.framework.serialize_computation(part)
        for part in parts
        if isinstance(part, tff.Computation)
    ]
    return digests.of_computations(protos, getattr(process, "first_client_state", None))


def _function(settings: Settings) -> Callable[..., Any]:
    is_ours = settings.algorithm == "scaffold"
    return scaffold.build if is_ours else user_code.load(settings.algorithm)


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(function).parameters.items())[1:])


def _flag(settings: Settings) -> str:
    return f"--algorithm={user_code.describe(settings.algorithm)}"
