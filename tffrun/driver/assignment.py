"""What the interpreter asks of a backend."""

import dataclasses
from collections.abc import Sequence

from tffrun.engines.tensorflow import eager
from tffrun.plan.clients import Client
from tffrun.plan.passes import Pass
from tffrun.plan.values import Value


@dataclasses.dataclass(frozen=True)
class Assignment:
    """A pass_, and the whole cohort to run it on."""

    pass_: Pass
    shared: Sequence[Value]
    clients: Sequence[Client]
    cancel: eager.Cancellation
