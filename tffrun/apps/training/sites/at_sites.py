"""Clients whose records stay on the workers.

Each site selects, splits and measures its own records with `records.site`. The driver
adds up what they tell, and sends graphs only to encode, check, train and evaluate.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

from tffrun import errors
from tffrun.apps.training import at_driver, hosting, population
from tffrun.apps.training.federation import CLIENTS_PER_ROUND, Federation
from tffrun.apps.training.population import Host
from tffrun.apps.training.settings import Settings
from tffrun.apps.training.sites import told
from tffrun.apps.training.sites.clients import Handles
from tffrun.apps.training.sites.comparison import Comparison
from tffrun.apps.training.sites.consortium import Consortium
from tffrun.apps.training.sites.surveying import Answers, Surveyor
from tffrun.apps.training.sites.told import KnownSite, Places
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.ranges import Ranges
from tffrun.modeling.survey import Ask, Survey
from tffrun.records.options import Schema
from tffrun.records.private_statistics import Privacy
from tffrun.records.records import column_name, digest, listing
from tffrun.records.selection import Selection
from tffrun.records.sources import EVAL_FRACTION
from tffrun.runs.run_folder import Record, RunFolder
from tffrun.runs.seeds import Draw
from tffrun.runs.seen_sites import Changed, SeenSites


class AtSites:
    """A `Population`. Takes `Cluster.holders`, and the offers of the sites."""

    schema: Schema

    def __init__(
        self,
        holders: Any,
        offers: dict[str, Any],
        settings: Settings,
        host: Host,
        answers: Answers | None = None,
    ) -> None:
        self._holders, self._host = holders, host
        holders.check_alike(offers)
        _check_min_sites(offers, holders.settings.quorum)
        _refuse_own_results(settings, offers, holders.settings.quorum)
        settings = _within_budgets(settings, offers)
        schemas = {name: told.schema_of(holders, name) for name in offers}
        options, offered = population.read_options(settings), told.agreed(schemas)
        options.check(offered, "Workers' data")
        self.schema = {n: c for n, c in offered.items() if not options.ignores(n)}
        settings, labelling = population.label_of(settings, self.schema)
        settings = settings.filled(partition="natural", survey_clients=0)
        if settings.eval_data is None and not settings.choices.finds_layout:
            settings = settings.filled(eval_fraction=EVAL_FRACTION)
        self._columns = labelling.schema(self.schema)

        fraction = 0.0 if settings.eval_data is not None else settings.eval_fraction
        seed = Draw.HOLD_OUT.seed(settings.seed)
        rule, booleans = settings.choices.split, settings.choices.booleans
        self._selection = train = Selection(
            sorted(self.schema),
            labelling,
            rule,
            fraction,
            seed,
            booleans=booleans,
            dp_unit=str(settings.dp_unit) if settings.hides_records else "",
        )
        if unknown := set(map(column_name, settings.may_differ)) - {*self._columns}:
            raise errors.Error(
                f"--may_differ names {listing(unknown)}, but the columns are "
                f"{listing(self._columns)}."
            )
        self._sites = {
            name: KnownSite.ask(holders, name, offer, schemas[name], train)
            for name, offer in offers.items()
        }
        sites = self._sites.values()
        self._answers = answers or Answers()
        self._surveyor = Surveyor(holders, offers, self._answers)
        self.seen = SeenSites({site.name: (site.digest, site.ids) for site in sites})
        self.withheld = told.withheld(sites)
        places = told.all_places(sites, held_out=False)
        self.clients = len(places)
        self.sizes = {id_: place.size for id_, place in places.items()}
        if settings.samples_in_secret:
            _check_secret_samples(settings, sites, places)
        units = sum(self.sizes.values()) if settings.dp_sgd else self.clients
        self.units_together = units / len(sites)
        is_apart = any(site.parts[0]["has_own_split"] for site in sites)

        self._test = None
        held_out: Ask = functools.partial(
            self._surveyor.ask, dataclasses.replace(train, held_out=True)
        )
        if settings.eval_data is not None:
            options = dataclasses.replace(options, most_bytes=None)
            found = population.read_held_out(settings, options, self.schema)
            self._test = at_driver.labelled(found, labelling, "the held-out data")
            clients = at_driver.as_clients(self._test, settings)
            self._evaluated, _ = at_driver.sample_of(
                clients, settings.eval_sample or 0, settings
            )
            held_out, is_apart = at_driver.asking(self._evaluated, self._columns), True
        elif not is_apart:
            settings = settings.filled(eval_fraction=EVAL_FRACTION)
        self.settings = settings
        ask = functools.partial(self._surveyor.ask, train)
        self.survey = Survey(self._columns, labelling.label, ask, held_out, is_apart)
        self.digests = {
            "data": "sites:" + digest(sorted(site.digest for site in sites)),
            "eval_data": self._test.digest() if self._test else "",  # type: ignore[union-attr]
        }

    def compare(self, encoding: Encoding) -> None:
        """Raises if the sites of the survey differ in a unit or in a spelling."""
        surveyor, comparison = self._surveyor, self._comparison(encoding)
        if surveyor.noisy or not self._selection.dp_unit:
            comparison.among(surveyor.measured, surveyor.total)
        comparison.with_model(self._sites.keys() - surveyor.measured.keys())

    def settle(self, privacy: Privacy) -> Privacy:
        self._answers.privacy = self._answers.privacy or privacy
        return self._answers.privacy

    def resume(self, folder: RunFolder, begun: Record) -> None:
        """With a quorum, the run may go on with other sites than it has had."""
        if not self.seen.resume(folder.checkpoints):
            return
        digests = {name: site.digest for name, site in self._sites.items()}
        try:
            new = self.seen.strangers(digests)
        except Changed as changed:
            raise folder.refusal(str(changed)) from None
        absent = [name for name in self.seen.names if name not in self._sites]
        if (new or absent) and not self._holders.settings.quorum:
            changes = [f"{n} is new" for n in new] + [f"{n} is absent" for n in absent]
            raise errors.Error(
                f"For {folder.path}, the content of --data has changed: "
                f"{', '.join(changes)}. Give --quorum to go on with other sites, or "
                "use another --out."
            )
        self.digests["data"] = begun.digests["data"]
        self.clients = begun.settings["clients"]

    def federate(
        self, settings: Settings, encoding: Encoding, ranges: Ranges | None
    ) -> Federation:
        if encoding.preprocess:
            raise errors.Error(
                "Workers cannot run the model's preprocessor. Give them records that "
                "it has been applied to, and build the model with preprocessor=None."
            )
        held_out = None
        if self._test is not None:
            encoder = hosting.Encoder(encoding, self._host, ranges, is_sampled=False)
            encoder.check(self._evaluated, "held-out")
            held_out = encoder.in_groups(self._evaluated, "held-out")
        most = None if settings.algorithm == "local" else CLIENTS_PER_ROUND
        return Consortium(
            settings,
            self._sites,
            self.seen,
            Handles(self._holders, self._columns, encoding),
            self._comparison(encoding),
            ranges,
            self.settings.clients_per_round or most,
            held_out,
        ).first

    def _comparison(self, encoding: Encoding) -> Comparison:
        excused, noisy = self.settings.may_differ, self._surveyor.noisy
        return Comparison(self._holders, self._selection, encoding, excused, noisy)


def _within_budgets(settings: Settings, offers: dict[str, Any]) -> Settings:
    """Holds no record out, where its exact score would undo what is to be private."""
    if budgeted := [name for name, offer in offers.items() if offer.has_budget]:
        if not settings.dp_sgd or settings.eval_fraction:
            raise errors.Error(
                f"{listing(budgeted)} has a privacy budget. So the run needs "
                "--dp_unit=record, and can be scored only on --eval_data."
            )
    elif population.usual_eval_fraction(settings):
        return settings
    if settings.eval_data is not None:
        return settings
    return settings.filled(eval_fraction=0)


def _check_secret_samples(
    settings: Settings, sites: Collection[KnownSite], places: Places
) -> None:
    """A sample cannot be added to, so a site must accept any that may be drawn."""
    if all(place.count < place.site.least for place in places.values()):
        raise errors.Error(
            "No client has as many training records as its site's --min_count, and "
            "differential privacy samples each by itself. Use larger clients, or have "
            "the sites lower their --min_count."
        )
    clients, wanted = len(places), settings.clients_per_round or CLIENTS_PER_ROUND
    if told.fewest_sites(sites) > 1 and wanted < clients:
        raise errors.Error(
            "A secret sample of clients may be at fewer sites than a site's "
            f"--min_sites. Give --clients_per_round={clients}, or --dp_unit=record."
        )


def _check_min_sites(offers: dict[str, Any], quorum: int | None) -> None:
    name = max(offers, key=lambda each: offers[each].min_sites)
    least = offers[name].min_sites
    guarded = sum(offer.is_guarded for offer in offers.values())
    if least > max(guarded, 1) or least > (quorum or least):
        have = f"--quorum is {quorum}" if guarded >= least else f"there are {guarded}"
        raise errors.Error(
            f"{name} has --min_sites={least}, so each sum needs that many guarded "
            f"sites, but {have}."
        )


def _refuse_own_results(
    settings: Settings, offers: dict[str, Any], quorum: int | None
) -> None:
    needs = {
        "--algorithm=local": settings.algorithm == "local",
        "--finetune_epochs": settings.finetune_epochs,
        "--eval_clients": settings.eval_clients,
    }
    if not (flag := next(filter(needs.get, needs), None)):
        return
    if guarded := [name for name, offer in offers.items() if offer.is_guarded]:
        raise errors.Error(
            f"{flag} needs each client's own result, and a guarded worker lets only "
            f"totals leave. These are guarded: {listing(guarded)}. Leave the flag out."
        )
    if quorum:
        raise errors.Error(f"{flag} needs every client, so cannot go with --quorum.")
