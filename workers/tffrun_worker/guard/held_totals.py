"""A site's side of a masked sum, and the rules that it holds the driver to.

A pass or a question leaves its totals here, and gives the driver an `Offer`. The driver
then shows all the sites' offers, and asks first for the share and then for the seal.
"""

import dataclasses
import threading
from collections.abc import Sequence

import cachetools
import numpy as np
from cryptography import x509

from tffrun import errors
from tffrun.privacy import masks
from tffrun.privacy.fixed_point import Layout
from tffrun.transport import certificates
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.credentials import Credentials
from tffrun_worker.guard.rules import Forbidden

_MOST_HELD, _ROUNDS_REMEMBERED = 64, 2**16


class Forgotten(errors.Error):
    """This process holds no totals for any of the offers."""


@dataclasses.dataclass
class _Held:
    """Totals that wait for their sum.

    Attributes:
        rounds: The names of the round that they belong to.
        offers: Those of all the sites. They are checked once, and cannot change.
        steps: Each list that they were asked in. Many would show single sites' digits.
    """

    totals: Sequence[np.ndarray] | None
    key: masks.SiteKey
    offer: pb.Offer
    rounds: frozenset[bytes]
    offers: list[pb.Offer] | None = None
    steps: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    is_unsealed: bool = False


class HeldTotals:
    """Any thread may use it.

    Two rules keep a driver from completing two sums of one round over different sites.
    A new offer for a round destroys the key of the one before, and with it the seal.
    Once a seal is told, the site joins no sum of that round over other sites.
    """

    def __init__(self, credentials: Credentials, min_sites: int) -> None:
        self._own, self._min_sites = credentials, min_sites
        self._held: cachetools.FIFOCache[bytes, _Held] = cachetools.FIFOCache(
            _MOST_HELD
        )
        self._sites_of_round: cachetools.FIFOCache[bytes, frozenset[str]]
        self._sites_of_round = cachetools.FIFOCache(_ROUNDS_REMEMBERED)
        self._lock = threading.Lock()

    def offer(
        self,
        totals: Sequence[np.ndarray],
        masking: pb.Masking,
        task: bytes,
        work: bytes,
        inputs: bytes = b"",
    ) -> pb.Offer:
        """Keeps totals that were made from this site's records.

        Args:
            task: A hash of what was computed, which is the same at all the sites.
            work: A hash of what this site's totals follow from. With --min_sites, the
                same work is the same round, whatever the driver calls it.
            inputs: A hash of how the records were selected and prepared.
        """
        forms = [(total.dtype.name, total.shape) for total in totals]
        key, own = masks.SiteKey(), self._own.own
        is_member = bool(own and certificates.is_member(own))
        offer = pb.Offer(
            site=certificates.name_in(own) if own and is_member else masking.site,
            key=key.public,
            task=masks.fingerprint(masking.round, task, repr(forms).encode()),
            inputs=inputs,
        )
        if is_member and (pair := self._own.pair):
            offer.signature = certificates.sign(pair, _signed(offer))
        rounds = {offer.task}
        if self._min_sites > 1:
            rounds.add(work)
        with self._lock:
            for name, earlier in list(self._held.items()):
                if earlier.rounds & rounds:
                    del self._held[name]
                elif earlier.is_unsealed:
                    earlier.totals = None  # They may be as large as a model.
            self._held[key.public] = _Held(totals, key, offer, frozenset(rounds))
        return offer

    def share(self, request: pb.Sum) -> np.ndarray:
        """The same request gets the same words. Other steps get other masks."""
        with self._lock:
            held = self._admitted(request)
            if (totals := held.totals) is None:
                raise Forgotten
        if request.steps and len(request.steps) != len(totals):
            raise errors.Malformed("A sum does not have a step for each total.")
        words = Layout.of(totals, request.steps).encode(totals)
        return _secrets(held, request).masked(words)

    def seal_parts(self, request: pb.Sum) -> Sequence[bytes]:
        with self._lock:
            held = self._admitted(request)
            sites = frozenset(offer.site for offer in request.offers)
            self._sites_of_round.update(dict.fromkeys(held.rounds, sites))
            held.is_unsealed = True
        return _secrets(held, request).seal_parts

    def _admitted(self, request: pb.Sum) -> _Held:
        offers = list(request.offers)
        held = next(filter(None, (self._held.get(each.key) for each in offers)), None)
        if held is None:
            raise Forgotten
        if held.offers is None:
            self._check(held.offer, offers)
            held.offers = offers
        if held.offers != offers:
            raise _refusal("one key was to be used with two lists of sites")
        if len(held.steps | {tuple(request.steps)}) > 2:
            raise _refusal("the same totals were asked for in a third size of step")
        held.steps.add(tuple(request.steps))
        sites = frozenset(offer.site for offer in offers)
        if any(self._sites_of_round.get(each, sites) != sites for each in held.rounds):
            raise _refusal(
                "it has been in a sum of the same round over other sites. The "
                "difference of the two would show some site's own total. Go on with "
                "the same sites. With --min_sites, the same work counts as the same "
                "round, until the site restarts"
            )
        return held

    def _check(self, own: pb.Offer, offers: list[pb.Offer]) -> None:
        names, keys = {each.site for each in offers}, {each.key for each in offers}
        if own not in offers or not len(names) == len(keys) == len(offers):
            raise _refusal("the list of sites has one twice, or has changed this one")
        if len(offers) < max(self._min_sites, 2):
            raise too_few_sites(max(self._min_sites, 2))
        roster = self._roster(own.site)
        for offer in (each for each in offers if each != own):
            name = errors.printable(offer.site)
            if roster is not None and offer.site not in roster:
                raise _refusal(
                    f"{name} is no site of its roster. Give every site the same roster"
                )
            if roster and not certificates.has_signed(
                roster[offer.site], _signed(offer), offer.signature
            ):
                raise _refusal(f"{name} has not signed the key that is shown for it")
            is_other = self._min_sites > 1 and offer.inputs != own.inputs
            if offer.task != own.task or is_other:
                raise _refusal(f"{name} was asked for something else than this site")

    def _roster(self, own_name: str) -> dict[str, x509.Certificate] | None:
        """Returns None if this site has no way to tell who the others are."""
        sites = self._own.sites()
        is_needed = self._min_sites > 1 and bool(self._own.roster())
        return sites if is_needed or sites.keys() - {own_name} else None


def too_few_sites(least: int) -> Forbidden:
    return Forbidden(
        "min_sites",
        f"This site lets a total leave only as part of a masked sum over {least} or "
        "more sites with records in it. See its --min_sites. Each aggregate must be a "
        "sum, as by tff.federated_sum or tff.federated_mean.",
    )


def _secrets(held: _Held, request: pb.Sum) -> masks.Secrets:
    context = [*map(_signed, request.offers), repr(list(request.steps)).encode()]
    try:
        keys = [offer.key for offer in request.offers]
        return held.key.agree(keys, masks.fingerprint(*context))
    except ValueError:
        raise _refusal("another site's key is not valid") from None


def _signed(offer: pb.Offer) -> bytes:
    fields = offer.site.encode(), offer.key, offer.task, offer.inputs
    return masks.fingerprint(b"tffrun offer", *fields)


def _refusal(reason: str) -> Forbidden:
    return Forbidden("masks", f"This site does not join the masked sum, as {reason}.")
