"""Which ways of speeding a computation up have let it down, and what to try next."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence

import cachetools

from tffrun.engines.contract import Declined, Engine, PreparedPass

_COMPUTATIONS_KEPT = 1024

_log = logging.getLogger(__name__)


class Fallbacks:
    """What a worker has given up, for each computation. Any thread may use it."""

    def __init__(self) -> None:
        self._reasons: cachetools.LRUCache[Hashable, dict[str, str]]
        self._reasons = cachetools.LRUCache(_COMPUTATIONS_KEPT)
        self._lock = threading.Lock()

    def of(self, computation: Hashable) -> dict[str, str]:
        """Returns the warning for each thing that is given up, by its name."""
        with self._lock:
            return self._reasons.get(computation, {})

    def give_up(self, computation: Hashable, name: str, reason: str) -> None:
        with self._lock:
            if name not in (known := self._reasons.get(computation, {})):
                cause = reason.strip().partition("\n")[0]
                warning = f"A computation runs without {name} from now on: {cause}"
                self._reasons[computation] = known | {name: warning}
                _log.warning("%s", warning)


class Ladder:
    """One shard's engines, from the fastest down to the plain one.

    Each is prepared when it is first needed, by whichever thread that is.
    """

    def __init__(
        self,
        engines: Sequence[Engine],
        prepare: Callable[[Engine], PreparedPass | Declined],
        fallbacks: Fallbacks,
        computation: Hashable,
    ) -> None:
        self._engines, self._prepare = engines, prepare
        self._fallbacks, self._computation = fallbacks, computation
        self._prepared: dict[str, PreparedPass] = {}
        self._declined: dict[str, str] = {}
        self._lock = threading.Lock()

    def first(self, failed: Sequence[str] = ()) -> Engine | None:
        """Returns the fastest engine that is not given up, declining or in `failed`."""
        out = {*self._fallbacks.of(self._computation), *self._declined, *failed}
        return next((e for e in self._engines if e.name not in out), None)

    def prepared(self, engine: Engine) -> PreparedPass | None:
        """Returns None if the engine declines."""
        with self._lock:
            if engine.name in self._declined:
                return None
            if engine.name not in self._prepared:
                answer = self._prepare(engine)
                if isinstance(answer, Declined):
                    if answer.warn:
                        self.give_up(engine.name, answer.reason)
                    self._declined[engine.name] = answer.reason
                    return None
                self._prepared[engine.name] = answer
            return self._prepared[engine.name]

    def give_up(self, name: str, reason: str) -> None:
        self._fallbacks.give_up(self._computation, name, reason)

    def why_not(self, name: str) -> str:
        """Returns why an engine has declined or is given up, if it has or is."""
        given_up = self._fallbacks.of(self._computation).get(name, "")
        return self._declined.get(name) or given_up.partition(": ")[2]

    @property
    def warnings(self) -> list[str]:
        ours = {engine.name for engine in self._engines}
        given_up = self._fallbacks.of(self._computation)
        return [warning for name, warning in given_up.items() if name in ours]
