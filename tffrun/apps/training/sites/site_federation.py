"""The clients of the sites that are there at one time."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from tffrun.apps.training.federation import Clients, Cohort, Federation
from tffrun.apps.training.sites import told
from tffrun.apps.training.sites.told import KnownSite, Place, Places
from tffrun.modeling.scores import Scores
from tffrun.runs.checkpoints import SITE_COLUMNS, Row
from tffrun.runs.run_folder import RunFolder
from tffrun.runs.seeds import Draw

T = TypeVar("T")


class Sites(Protocol):
    """All the sites of a run."""

    has_quorum: bool

    def attempt(
        self, work: Callable[["SiteFederation"], T], purpose: str, round_: int
    ) -> T:
        """Has the sites that are there do `work`, which may take several tries."""

    def check_affords(self, rounds: range) -> None: ...

    def deliver(self, folder: RunFolder, scores: Scores, round_: int) -> list[str]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class SiteFederation(Federation):
    """A `Federation` whose rounds go to whichever sites are there by then.

    Attributes:
        trained: The places of `train`'s clients.
        scored: Those of `held_out`'s, if they are at the sites.
        for_sums: Makes the held-out clients for a pass that returns these sums. It is
            None if the driver has the held-out records.
    """

    all_sites: Sites
    sites: Mapping[str, KnownSite]
    trained: Places
    scored: Places
    for_sums: Callable[[Sequence[str]], Clients] | None

    @property
    def columns(self) -> Sequence[str]:
        return SITE_COLUMNS if self.all_sites.has_quorum else ()

    @property
    def may_score_again(self) -> bool:
        """A site with --min_sites would refuse, unless all the same sites are there."""
        return told.fewest_sites(self.sites.values()) <= 1

    def check_affords(self, rounds: range) -> None:
        self.all_sites.check_affords(rounds)

    def cohort(self, round_: int) -> list[str]:
        return self._with_enough_records(self._at_enough_sites(round_), round_)

    def _at_enough_sites(self, round_: int) -> list[str]:
        """Adds clients of other sites, if those that are drawn are at too few.

        An aggregator of the user's may have secure sums, which take two sites.
        """
        chosen = super().cohort(round_)
        least = told.fewest_sites(self.sites.values())
        least = max(least, 2 if self.settings.aggregator else 1)
        if least == 1 or self.settings.samples_in_secret:
            return chosen
        sites = {self.trained[id_].site for id_ in chosen if self.trained[id_].count}
        for id_, place in self._in_random_order(round_):
            if len(sites) >= least:
                break
            if place.site not in sites and place.count:
                sites.add(place.site)
                chosen.append(id_)
        return sorted(chosen)

    def _in_random_order(self, round_: int) -> Iterator[tuple[str, Place]]:
        ids, rng = self.train.ids, Draw.COHORT.rng(self.settings.seed, round_)
        return ((ids[at], self.trained[ids[at]]) for at in rng.permutation(len(ids)))

    def _with_enough_records(self, chosen: list[str], round_: int) -> list[str]:
        """Adds clients where a site's would be too few records for a total to leave."""
        places = (self.trained[id_] for id_ in chosen)
        if not (lacking := told.shortfalls(place for place in places if place.count)):
            return chosen
        taken = set(chosen)
        for id_, place in self._in_random_order(round_):
            if lacking.get(place.site, 0) > 0 and id_ not in taken:
                taken.add(id_)
                lacking[place.site] -= place.count
                if max(lacking.values()) <= 0:
                    break
        return sorted(taken)

    def train_round(
        self, round_: int, planned: Cohort, train: Callable[[Cohort], T]
    ) -> tuple[T, Row]:
        # A site keeps its clients in a second try. The difference of two totals from
        # the same weights could be one client's.
        chosen: dict[str, list[str]] = {}
        is_private = self.settings.samples_in_secret  # It may not draw twice.

        def once(now: SiteFederation) -> tuple[T, Row]:
            drawn = [*planned.sizes] if now is self else now.cohort(round_)
            site_of = {id_: now.trained[id_].site.name for id_ in drawn}
            for name in now.sites:
                if name not in chosen or not (chosen[name] or is_private):
                    chosen[name] = [id_ for id_ in drawn if site_of[id_] == name]
            ids = sorted(id_ for name in now.sites for id_ in chosen[name])
            is_as_planned = now is self and ids == drawn
            cohort = planned if is_as_planned else now.for_training(round_, ids)
            shown = now.trained if is_private else cohort.sizes  # A sample is secret.
            return train(cohort), self._row("sites", [now.trained[i] for i in shown])

        return self.all_sites.attempt(once, "training", round_)

    def evaluate_round(
        self, round_: int, evaluate: Callable[[Federation], T]
    ) -> tuple[T, Row]:
        if self.for_sums is None:
            return super().evaluate_round(round_, evaluate)

        def once(now: SiteFederation) -> tuple[T, Row]:
            return evaluate(now), self._row("sites_evaluated", now.scored.values())

        return self.all_sites.attempt(once, "evaluation", round_)

    def to_score(self, sums: Sequence[str]) -> Clients:
        return self.for_sums(sums) if self.for_sums else self.held_out

    def deliver(self, folder: RunFolder, scores: Scores, round_: int) -> list[str]:
        return self.all_sites.deliver(folder, scores, round_)

    def _row(self, column: str, places: Iterable[Place]) -> Row:
        names = ";".join(sorted({place.site.name for place in places}))
        return {column: names} if self.all_sites.has_quorum and names else {}
