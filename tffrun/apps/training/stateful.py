"""An algorithm whose clients keep state from one round to the next."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class StatefulProcess:
    """What an algorithm's function returns in place of a `LearningProcess`.

    The trainer keeps each client's state on the host that has the client's records, and
    hands it to `next` whenever that client is sampled. `scaffold.py` is an example.

    Attributes:
        initialize: A federated computation that gives the server's first state.
        next: A federated computation from the server's state, the clients' states and
            their datasets to the server's state, metrics and the clients' states.
        get_model_weights: From the server's state to its `ModelWeights`.
        set_model_weights: From that state and `ModelWeights` to a state that has them.
        first_client_state: That of a client that has not trained yet. By default zeros.
    """

    initialize: Any
    next: Any
    get_model_weights: Callable[[Any], Any]
    set_model_weights: Callable[[Any, Any], Any]
    first_client_state: Any = None
