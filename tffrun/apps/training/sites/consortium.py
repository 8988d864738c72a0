"""Runs each step with the sites that are there, and lets in those that come late."""

import dataclasses
import functools
import json
import logging
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tffrun import errors
from tffrun.apps.training import federation
from tffrun.apps.training.federation import Clients
from tffrun.apps.training.settings import Settings
from tffrun.apps.training.sites import told
from tffrun.apps.training.sites.clients import Handles
from tffrun.apps.training.sites.comparison import Comparison
from tffrun.apps.training.sites.site_federation import SiteFederation
from tffrun.apps.training.sites.told import KnownSite, Places
from tffrun.modeling.ranges import Ranges
from tffrun.modeling.scores import Scores
from tffrun.runs import run_folder
from tffrun.runs.seen_sites import Changed, SeenSites

T = TypeVar("T")

_POLL_SECONDS = 0.1
_MOST_LOSSES = 3  # Of one site in one step, which may be what crashes it.

_log = logging.getLogger(__name__)


def _run_name(settings: Settings) -> str:
    return Path(settings.out or "").name


def before_round_1(holders: Any, settings: Settings, work: Callable[[Any], T]) -> T:
    """Gives `work` the offers of the sites to survey."""
    with holders.stating(_run_name(settings), "the survey and checks before round 1"):
        holders.refresh()
        if holders.settings.quorum:
            return _with_quorum(holders, work)
        return work(holders.everyone())


def _with_quorum(holders: Any, work: Callable[[dict[str, Any]], T]) -> T:
    """Gives `work` the offers of the sites that are there, and again if one is lost.

    A try that fails leaves nothing behind at the driver, so no site counts twice.
    """
    quorum: int = holders.settings.quorum
    lost: list[str] = []
    while True:
        deadline, is_said = time.monotonic() + holders.settings.timeout, False
        while len(offers := _usable(holders.present(), lost, quorum)) < quorum:
            count = f"Only {len(offers)} of the --quorum={quorum} sites are there"
            if time.monotonic() > deadline:
                waited = f"{count}, after {holders.settings.timeout:g} s."
                raise errors.SiteLost(f"{waited}\n{holders.absent()}".strip())
            if not is_said:
                _log.warning("%s. Waiting up to %g s.", count, holders.settings.timeout)
            is_said = True
            time.sleep(_POLL_SECONDS)
        try:
            return work(offers)
        except errors.SiteLost as error:
            lost.append(error.site)
            if lost.count(error.site) >= _MOST_LOSSES:
                raise


def _usable(offers: dict[str, Any], lost: list[str], quorum: int) -> dict[str, Any]:
    """A site that was lost in this step sits it out, if the quorum allows that."""
    others = {name: offer for name, offer in offers.items() if name not in lost}
    return others if len(others) >= quorum else offers


def _files_for_sites(folder: run_folder.RunFolder) -> dict[str, bytes]:
    """Returns a finished run's files, without what they say of other sites' records."""
    paths = (folder.path / name for name in run_folder.DELIVERED)
    files = {path.name: path.read_bytes() for path in paths if path.exists()}
    encoding = json.loads(files[run_folder.ENCODING]) | {"withheld": []}
    settings = json.loads(files[run_folder.SETTINGS])
    settings["digests"] |= {"data": "", "eval_data": ""}
    files[run_folder.ENCODING] = json.dumps(encoding, indent=2).encode()
    files[run_folder.SETTINGS] = json.dumps(settings, indent=2).encode()
    return files


class Consortium:
    """All the sites of a run. Only the thread that runs the rounds touches it.

    Args:
        sites: Those of the survey.
        most_clients: In a round, if the sites that are there have that many.
        held_out: The held-out records, if the driver has them.
    """

    def __init__(
        self,
        settings: Settings,
        sites: dict[str, KnownSite],
        seen: SeenSites,
        handles: Handles,
        comparison: Comparison,
        ranges: Ranges | None,
        most_clients: int | None,
        held_out: Clients | None,
    ) -> None:
        self._settings, self._sites, self._seen = settings, dict(sites), seen
        self._handles, self._comparison, self._ranges = handles, comparison, ranges
        self._most_clients, self._held_out = most_clients, held_out
        self._holders, self._warn_once = handles.holders, functools.cache(_log.warning)
        self.has_quorum = bool(self._holders.settings.quorum)
        # With a quorum, such a site may yet come.
        self._is_censored = self.has_quorum or any(s.least > 1 for s in sites.values())
        encoding = handles.encoding
        self._selection = dataclasses.replace(
            comparison.selection,
            categories=sorted(encoding.categories),
            is_amount=encoding.target.task == "regression",
        )
        for name in seen.strangers({name: site.digest for name, site in sites.items()}):
            comparison.with_model([name])
            seen.add(name, sites[name].digest)
        self._check(sites.values())
        self.first = self._latest = self._federation(sorted(sites))

    def attempt(
        self, work: Callable[[SiteFederation], T], purpose: str, round_: int
    ) -> T:
        def once(offers: dict[str, Any]) -> T:
            with self._stating("a check of a site that has come", round_):
                self._admit(offers)
            names = sorted(offers if self.has_quorum else self._sites)
            if names != list(self._latest.sites):
                _log.info("Round %d goes on with %s.", round_, ", ".join(names))
                is_first = names == list(self.first.sites)
                self._latest = self.first if is_first else self._federation(names)
            with self._stating(purpose, round_):
                return work(self._latest)

        with self._holders.one_round():
            if self.has_quorum:
                return _with_quorum(self._holders, once)
            present = self._holders.present()
            return once({n: present[n] for n in self._sites if n in present})

    def check_affords(self, rounds: range) -> None:
        if not (plan := self._settings.dp_sgd):
            return
        selection = str(dataclasses.replace(self._selection, dp_sgd=plan))
        for name in self._sites.keys() & self._holders.present().keys():
            try:
                with self._stating("a check of the site's privacy budget", 0):
                    answer = self._holders.ask(name, selection)
            except errors.SiteLost:
                continue  # The first round deals with that.
            left = answer.get("rounds_left", len(rounds))
            if left < len(rounds):
                most = rounds.start - 1 + left
                fewer = f", or this noise and --rounds={most}" if most else ""
                raise errors.Error(
                    f"The privacy budget of {name} has room for {left} of the "
                    f"{len(rounds)} rounds to come. Use more noise in a new run{fewer}."
                )

    def deliver(
        self, folder: run_folder.RunFolder, scores: Scores, round_: int
    ) -> list[str]:
        """Sends each site the model, if it wants it. Returns lines for the summary."""
        files, scoring = _files_for_sites(folder), json.dumps(vars(scores))
        present, served = self._holders.present(), []
        for name in sorted(self._seen.names):
            try:
                if name not in present or name not in self._sites:
                    raise errors.SiteLost(f"{name} is not there.")
                wanted = files if present[name].takes_models else {}
                with self._stating("the finished model", round_):
                    self._holders.deliver(name, wanted, scoring)
                if wanted:
                    served.append(name)
            except errors.Error as error:
                _log.warning(
                    "%s It gets the model if you repeat this command with it.", error
                )
        return [f"The model is now also at {', '.join(served)}."] if served else []

    def _stating(self, purpose: str, round_: int) -> Any:
        return self._holders.stating(_run_name(self._settings), purpose, round_)

    def _admit(self, offers: dict[str, Any]) -> None:
        """Checks each site that this process has not met, as the survey would."""
        try:
            new = self._seen.strangers({n: o.records_digest for n, o in offers.items()})
        except Changed as changed:
            raise errors.Error(
                f"Since the run began, {changed}. Put the records back, or use "
                "another --out."
            ) from None
        for name in offers.keys() - self._sites.keys():
            first = next(iter(self._sites.values()))
            self._holders.check_alike({first.name: first.offer} | offers)
            schema = told.schema_of(self._holders, name)
            told.agreed({first.name: first.schema, name: schema})
            selection = self._comparison.selection
            site = KnownSite.ask(self._holders, name, offers[name], schema, selection)
            told.say_withheld(site)
            if name in new:
                self._comparison.with_model([name])
            self._check([site])
            if name in new:
                self._seen.add(name, site.digest)
            self._sites[name] = site

    def _check(self, sites: Collection[KnownSite]) -> None:
        if self._settings.dp_sgd:  # These checks would tell of records without noise.
            return
        if self._selection.is_amount:
            for site in sites:
                answer = self._holders.ask(site.name, str(self._selection))
                far = [n for n in answer["far"] if n not in site.parts[0]["far"]]
                told.say_far(site.name, far, answer["min_count"])
        if not self._ranges:
            return
        # A site with --min_sites cannot be checked alone. A round still finds its ids.
        sites = [s for s in sites if s.takes_part and s.offer.min_sites <= 1]
        for held_out in (False, True):
            places = told.all_places(sites, held_out=held_out)
            short = told.shortfalls(places.values())
            self._handles.refuse_stray_ids(
                self._ranges,
                dataclasses.replace(self._selection, held_out=held_out),
                {id_: p for id_, p in places.items() if p.site not in short},
                is_censored=self._is_censored,
            )

    def _federation(self, names: list[str]) -> SiteFederation:
        sites = {name: self._sites[name] for name in names}
        trained = self._trained(self._places(sites.values(), held_out=False))
        by_client = self._places(sites.values(), held_out=True)
        scored = self._scored(by_client)

        def clients(places: Places, **how: Any) -> Clients:
            selection = dataclasses.replace(self._selection, **how)
            return self._handles.clients(selection, places)

        def for_sums(sums: Sequence[str]) -> Clients:
            return clients(scored, held_out=True, sums=sums)

        all_held_out = clients(by_client, held_out=True)
        sizes = {id_: scored[id_].size for id_ in sorted(scored)}
        sample = dataclasses.replace(all_held_out, ids=list(sizes), sizes=sizes)
        return SiteFederation(
            self._settings,
            self._handles.encoding,
            clients(trained, dp_sgd=self._settings.dp_sgd),
            self._held_out or sample,
            all_held_out if scored and not self._held_out else Clients.none(),
            most_clients=self._most_clients,
            is_censored=self._is_censored,
            all_sites=self,
            sites=sites,
            trained=trained,
            scored=scored,
            for_sums=None if self._held_out else for_sums,
        )

    def _places(self, sites: Collection[KnownSite], *, held_out: bool) -> Places:
        """Returns those of one part of the records, by the run's ids."""
        places: Places = {}
        for site in sites:
            own = site.places(held_out=held_out)
            ids = self._seen.client_ids(site.name, site.digest, own)
            places |= {ids[id_]: place for id_, place in own.items()}
        return places

    def _trained(self, places: Places) -> Places:
        """Leaves out the clients whose update could not leave their site."""
        kept = {id_: place for id_, place in places.items() if place.site.takes_part}
        if not self._settings.samples_in_secret:
            return kept
        # To add clients to a round would spoil the sampling that is accounted for.
        if few := {id_ for id_, p in kept.items() if 0 < p.count < p.site.least}:
            self._warn_once(
                "Left out %d clients with fewer records than their site's --min_count.",
                len(few),
            )
        return {id_: place for id_, place in kept.items() if id_ not in few}

    def _scored(self, places: Places) -> Places:
        """Takes the sample, and leaves out a site with too few records in it."""
        settings = self._settings
        ids = federation.sample(sorted(places), settings.eval_sample, settings.seed)
        sample = {id_: places[id_] for id_ in ids}
        kept = {id_: p for id_, p in sample.items() if p.size and p.site.takes_part}
        short = told.shortfalls(kept.values())
        for site in short:
            self._warn_once(
                "%s has fewer than --min_count=%d held-out records, so it is left out "
                "of the scores.",
                *(site.name, site.least),
            )
        scored = {id_: place for id_, place in kept.items() if place.site not in short}
        sites = {place.site for place in scored.values()}
        if 0 < len(sites) < (least := told.fewest_sites(sites)):
            self._warn_once(
                "Fewer than --min_sites=%d sites have held-out records to score.", least
            )
            return {}
        return scored
