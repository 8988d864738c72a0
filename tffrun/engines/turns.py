"""Keeps a shard's clients in order: those that wait, and those that have worked."""

import dataclasses
import heapq
from collections.abc import Iterable, Mapping, Sequence

from tffrun.engines.contract import Engine, Work
from tffrun.plan.clients import Client


@dataclasses.dataclass(frozen=True)
class History:
    """What earlier turns have shown of a client. One with any history works alone.

    Attributes:
        failures: What each engine that has failed it said.
        passed_on: What each engine that has passed it on said.
        is_apart: Whether a group that it was in has failed.
        needs_host: Whether it must run on the CPU.
    """

    failures: Mapping[str, str] = dataclasses.field(default_factory=dict)
    passed_on: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_apart: bool = False
    needs_host: bool = False

    def __bool__(self) -> bool:
        return bool(self.failures or self.passed_on or self.is_apart)

    @property
    def engines(self) -> list[str]:
        return [*self.failures, *self.passed_on]


_NO_HISTORY = History()


@dataclasses.dataclass(frozen=True)
class Turn:
    """A run of clients that work, and are folded in, together.

    Attributes:
        position: Of the first, in the shard.
        history: What has come of them so far.
        window: The one that it started under.
    """

    position: int
    group: Sequence[Client]
    history: History
    window: int


@dataclasses.dataclass(frozen=True)
class Worked:
    turn: Turn
    engine: Engine
    work: Work


class Turns:
    """The shard loop's lock guards it.

    Attributes:
        added: How many clients have come.
        finished: How many are folded in.
    """

    def __init__(self) -> None:
        self.finished = self.added = 0
        # A heap of each client's position, the client, and its history.
        self._waiting: list[tuple[int, Client, History]] = []
        self._worked: dict[int, Worked] = {}

    def add(self, clients: Iterable[Client]) -> None:
        for client in clients:
            heapq.heappush(self._waiting, (self.added, client, _NO_HISTORY))
            self.added += 1

    def put_back(
        self, turn: Turn, histories: Mapping[int, History] | None = None
    ) -> None:
        """`histories` has the new ones, by the client's index."""
        for position, client in enumerate(turn.group, turn.position):
            history = (histories or {}).get(client.index, turn.history)
            heapq.heappush(self._waiting, (position, client, history))

    def start(self, window: int, group_size: int, due: int) -> Turn | None:
        """Returns the next turn, unless `window` turns are under way before it.

        A group waits for clients to fill it, unless it has any of the first `due`.
        """
        if not self._waiting:
            return None
        position, _, history = self._waiting[0]
        if position >= self.finished + window * (1 if history else group_size):
            return None
        if not history and position >= due and position + group_size > self.added:
            return None
        group = [heapq.heappop(self._waiting)[1]]
        while (
            not history
            and len(group) < group_size
            and self._follows(position + len(group))
        ):
            group.append(heapq.heappop(self._waiting)[1])
        return Turn(position, group, history, window)

    def all_started(self, count: int) -> bool:
        return self.added == count and not self._waiting

    def hand_in(self, worked: Worked) -> None:
        self._worked[worked.turn.position] = worked

    def next_to_fold(self) -> Worked | None:
        return self._worked.pop(self.finished, None)

    def drop_work_beyond(self, window: int, group_size: int) -> None:
        """Frees the work that a narrower window has no room for, to be done again."""
        for position in list(self._worked):
            if position >= self.finished + window * group_size:
                self.put_back(self._worked.pop(position).turn)

    def clear(self) -> None:
        self._waiting.clear()
        self._worked.clear()

    def _follows(self, position: int) -> bool:
        if not self._waiting:
            return False
        first, _, history = self._waiting[0]
        return first == position and not history
