"""What a private run plans to spend, and what it has spent."""

import collections
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

from tffrun import errors
from tffrun.apps.training import federation
from tffrun.apps.training.settings import Settings
from tffrun.modeling.encoding import Encoding
from tffrun.privacy import accounting
from tffrun.privacy.ledger import Entry, Ledger
from tffrun.privacy.releases import Release

_log = logging.getLogger(__name__)


class PlannedRounds:
    """The rounds that a run is to have. `sizes` has each client's training records."""

    def __init__(
        self, settings: Settings, clients: int, sizes: Mapping[str, int]
    ) -> None:
        assert settings.dp_delta
        self._settings, self._delta = settings, settings.dp_delta
        wanted = min(
            settings.clients_per_round or federation.CLIENTS_PER_ROUND, clients
        )
        self._rate, self._rounds = wanted / clients, settings.rounds
        is_pooled = settings.algorithm == "pooled"
        # Of two clients that take as many steps, the smaller spends more.
        counts = sorted([sum(sizes.values())] if is_pooled else sizes.values())
        self._sizes = {-(-n // settings.batch_size): n for n in reversed(counts)}
        # At sites, clients may be added to a round, so any may be in all of them.
        is_as_drawn = settings.data != "workers" and not is_pooled
        if settings.dp_sgd and is_as_drawn and wanted < clients:
            rounds = range(1, settings.rounds + 1)
            drawn = (
                federation.drawn(clients, wanted, settings.seed, r) for r in rounds
            )
            self._rounds = max(
                collections.Counter(i for d in drawn for i in d).values()
            )

    def epsilon(self, noise: float, *others: Release) -> float:
        each_round = [Release(noise, self._rate)]
        if steps := self._settings.dp_sgd:
            steps = dataclasses.replace(steps, noise=noise)
            each_round = list(map(steps.release, self._sizes.values()))
        units = ([*others, release.times(self._rounds)] for release in each_round)
        return accounting.worst_epsilon(units, self._delta)

    def noise(self, encoding: Encoding) -> float:
        """Returns the multiplier with which the rounds use up --dp_epsilon."""
        budget, surveys = self._settings.dp_epsilon or 0, _surveys(encoding)
        noise = accounting.noise_for(budget, lambda each: self.epsilon(each, *surveys))
        if noise is None:
            raise errors.Error(f"No noise is enough for --dp_epsilon={budget:g}.")
        _log.info(
            "For an epsilon of %g after %d rounds, the noise multiplier is %g.",
            *(budget, self._settings.rounds, noise),
        )
        return noise


class Budget:
    """Charges each try at a round to the run folder's ledger, before it is made."""

    def __init__(self, settings: Settings, ledger: Path) -> None:
        assert settings.dp_delta
        self._settings, self._delta = settings, settings.dp_delta
        self._ledger = Ledger(ledger, self._delta, settings.dp_epsilon)

    @property
    def epsilon(self) -> float:
        return self._ledger.epsilon

    def begin(self, encoding: Encoding) -> None:
        """For a run that has just made its survey."""
        if surveys := _surveys(encoding):
            self._ledger.spend([(None, survey) for survey in surveys])

    def resume(self, rounds: int) -> None:
        """For a run that has done that many rounds."""
        if self._ledger.path.exists():
            return
        if self._settings.choices.covers_encoding:
            raise errors.Error(
                f"{self._ledger.path} is missing, so it is unknown what privacy the "
                "run has spent. Put it back, or use another --out."
            )
        self._ledger.spend([(None, self._of_clients.times(rounds))])

    def spend_round(self, sizes: Mapping[str, int]) -> None:
        """Takes the round's clients. Raises `OverBudget` if it may not be run."""
        entries: list[Entry] = [(None, self._of_clients)]
        if steps := self._settings.dp_sgd:
            entries = [(client, steps.release(size)) for client, size in sizes.items()]
        self._ledger.spend(entries)

    def statement(self, *, has_scores: bool) -> str:
        settings = self._settings
        lines = [
            f"Privacy spent for each {settings.dp_unit}: epsilon {self.epsilon:.3g} at "
            f"delta {self._delta:g}."
        ]
        if settings.choices.covers_encoding:
            lines.append("It covers the model, with its means, categories and classes.")
        else:
            lines.append(
                "It covers the weights, but not the encoding that the run began with."
            )
        if settings.dp_unit == "client" and (rate := self._of_clients.rate) < 1:
            known = [each._replace(rate=1.0) for each in self._ledger.releases]
            without = accounting.epsilon(known, self._delta)
            lines.append(
                f"It assumes that the samples, at rate {rate:.3g}, stay secret. "
                f"Against someone who knows them it is {without:.3g}."
            )
        if has_scores:
            lines.append(
                "Held-out records are scored exactly, so it does not cover those."
            )
        return " ".join(lines)

    @property
    def _of_clients(self) -> Release:
        settings = self._settings
        noise = settings.dp_noise_multiplier
        assert noise and settings.clients_per_round and settings.clients
        return Release(noise, settings.clients_per_round / settings.clients)


def _surveys(encoding: Encoding) -> list[Release]:
    return [Release(*encoding.survey_release)] if encoding.survey_release else []
