"""The driver's side of a masked sum. `privacy/masks.py` explains shares and seals.

Each site has computed its totals and made an `Offer`. The driver asks all of them for
their shares. With a quorum, it asks for the seals only once it has every share. So a
site that is lost before that leaves nothing that could be read, even if its share still
comes, and the round can go on without it. Without a quorum, one request does for both.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from typing import TypeVar

import numpy as np

from tffrun import errors
from tffrun.driver import asking, claims
from tffrun.driver.asking import Patience
from tffrun.driver.timing import Timing
from tffrun.execution.cancellation import Cancellation
from tffrun.plan import keys
from tffrun.privacy import masks
from tffrun.privacy.fixed_point import Layout, Overflow
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport import service
from tffrun.transport.links import Link

T = TypeVar("T")

_MOST_AT_ONCE, _MOST_TRIES, _TICK_SECONDS = 32, 3, 0.05

_round: contextvars.ContextVar[bytes] = contextvars.ContextVar("round")


class _Forgotten(errors.Error):
    """A site no longer has the totals of its offer, as after a restart."""


@contextlib.contextmanager
def one_round() -> Iterator[None]:
    """Tells sites that the block's calls are tries at one round of the trainer's.

    A sum with NaN in it is then no error but is NaN, for the trainer to judge.
    """
    token = _round.set(keys.random())
    try:
        yield
    finally:
        _round.reset(token)


def until_summed(compute_and_sum: Callable[[bytes], T]) -> T:
    """Calls it with the round's name, and again if a site has forgotten its totals."""
    name = _round.get(None) or keys.random()
    for _ in range(_MOST_TRIES - 1):
        with contextlib.suppress(_Forgotten):
            return compute_and_sum(name)
    return compute_and_sum(name)


@dataclasses.dataclass(frozen=True)
class MaskedSum:
    """The sum of the totals that the sites of these offers hold."""

    offers: Mapping[Link, pb.Offer]
    patience: Patience
    cancel: Cancellation = dataclasses.field(default_factory=Cancellation)
    timing: Timing = dataclasses.field(default_factory=Timing)

    def add_up(
        self, layout: Layout, note: Callable[[Layout], object] = lambda _: None
    ) -> list[np.ndarray]:
        """`note` gets a better layout for these totals, if they need one."""
        if self.patience.waits_for_sites:
            words = self._at_once(layout)
        else:
            words = self._unsealed(layout, self._shares(layout)[0])
        if (suited := layout.suited(words)) != layout:
            note(layout := suited)
            words = self._at_once(layout)
        try:
            sums, are_finite = layout.decode(words)
        except Overflow as overflow:
            raise errors.ComputationError(str(overflow)) from None
        if not are_finite and _round.get(None) is None:
            raise errors.ComputationError(
                "A site's part of a masked sum is NaN or infinite. The masks hide "
                "which site it is."
            )
        return sums

    def _at_once(self, layout: Layout) -> np.ndarray:
        with self._with_these_sites() as patience:
            return masks.unseal(*self._shares(layout, patience, wants_seal=True))

    def _shares(
        self,
        layout: Layout,
        patience: Patience | None = None,
        *,
        wants_seal: bool = False,
    ) -> tuple[np.ndarray, dict[int, Sequence[bytes]]]:
        """Returns their sum, and any seals by the places of their sites."""
        request = pb.Sum(steps=layout.steps, wants_share=True, wants_seal=wants_seal)
        total = np.zeros(layout.words, np.int64)
        told: dict[int, Sequence[bytes]] = {}
        for place, (answer, share) in self._answers(request, patience or self.patience):
            told[place] = answer.seal_parts
            if share is None or len(share) != total.nbytes:
                site = list(self.offers)[place].endpoint
                raise errors.Error(f"The share of {site} does not fit the sum.")
            total += np.frombuffer(share.data, np.int64)
            self.timing.bytes_received += len(share)
        return total, told

    def _unsealed(self, layout: Layout, total: np.ndarray) -> np.ndarray:
        request = pb.Sum(steps=layout.steps, wants_seal=True)
        with self._with_these_sites() as patience:
            answers = self._answers(request, patience, spare=1)
            told = {place: answer.seal_parts for place, (answer, _) in answers}
        return masks.unseal(total, told)

    @contextlib.contextmanager
    def _with_these_sites(self) -> Iterator[Patience]:
        """Once a seal may have been told, no quorum can go on with other sites."""
        try:
            yield dataclasses.replace(self.patience, waits_for_sites=True)
        except errors.SiteLost as lost:
            if self.patience.waits_for_sites:
                raise
            raise errors.Error(
                f"{lost}\nThe sites had begun to unseal a sum, so this round cannot go "
                "on with others."
            ) from None

    def _answers(
        self, request: pb.Sum, patience: Patience, spare: int = 0
    ) -> Iterator[tuple[int, asking.Reply]]:
        """Yields each site's place and answer as it comes, but for the last `spare`."""
        request.offers.extend(self.offers.values())
        request.claims.CopyFrom(claims.current())
        over, missing = Cancellation(), len(self.offers) - spare
        threads = futures.ThreadPoolExecutor(_MOST_AT_ONCE, "tffrun-sum")
        places = {
            threads.submit(
                asking.ask, link, service.SUM, request, (), patience, over
            ): place
            for place, link in enumerate(self.offers)
        }
        try:
            while missing:
                self.cancel.check()
                done, _ = futures.wait(places, _TICK_SECONDS, futures.FIRST_COMPLETED)
                for future in list(done)[:missing]:
                    place = places.pop(future)
                    try:
                        yield place, self._remembered(place, future.result())
                        missing -= 1
                    except (errors.SiteLost, _Forgotten):
                        if (spare := spare - 1) < 0:
                            raise
        finally:
            over.cancel()
            threads.shutdown(wait=False, cancel_futures=True)

    def _remembered(self, place: int, reply: asking.Reply) -> asking.Reply:
        if reply.answer.content == service.FORGOTTEN:
            raise _Forgotten(
                f"The site {list(self.offers)[place].endpoint} keeps losing its totals "
                "before they are summed. See whether it restarts."
            )
        return reply


def guarded(links: Sequence[Link], owners: Collection[str | None]) -> list[Link]:
    """Returns the sites among `owners` that mask their totals. It takes two."""
    found = [x for x in links if x.is_guarded and x.endpoint.address in owners]
    return found if len(found) > 1 else []
