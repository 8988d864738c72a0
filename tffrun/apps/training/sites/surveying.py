"""Puts the survey's questions to the sites, and adds up their answers."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Any

from tffrun.records import summing
from tffrun.records.private_statistics import Privacy
from tffrun.records.selection import Selection
from tffrun.records.statistics import Question, Statistics

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Answers:
    """What a job keeps from one try at the survey to the next, if a site is lost.

    Attributes:
        sums: By selection and question, the sum over the sites and what each has told.
            No question is put twice, as the difference would be the lost site's answer.
        privacy: That of a private run's survey, which a site answers only once.
    """

    sums: dict[tuple[str, str], tuple[Statistics, dict[str, Statistics]]] = (
        dataclasses.field(default_factory=dict)
    )
    privacy: Privacy | None = None


class Surveyor:
    """If two or more sites are guarded, their numbers come as one masked sum.

    Attributes:
        total: Of all the questions on training records.
        measured: Each site's part of that. Its numbers are 0 if they were masked.
        noisy: A private run's one question.
    """

    def __init__(
        self, holders: Any, offers: Mapping[str, Any], answers: Answers
    ) -> None:
        self._holders, self._offers, self._sums = holders, offers, answers.sums
        self.total = Statistics()
        self.noisy: Question | None = None
        self.measured: dict[str, Statistics] = {}

    def ask(self, selection: Selection, question: Question) -> Statistics:
        if question.privacy:
            self.noisy = question
        asked = str(selection), json.dumps(vars(question), sort_keys=True)
        if asked not in self._sums:
            to_report = None if selection.held_out else question
            self._sums[asked] = self._put(*asked, to_report)
        total, told = self._sums[asked]
        if not selection.held_out:
            self.total += total
            for site in filter(told.__contains__, self._offers):
                self.measured[site] = self.measured.get(site, Statistics()) + told[site]
        return total

    def _put(
        self, selection: str, text: str, question: Question | None
    ) -> tuple[Statistics, dict[str, Statistics]]:
        """Asks each site. With a `question`, it logs what was too rare to be told."""
        guarded = [site for site, offer in self._offers.items() if offer.is_guarded]
        told, hidden = {}, []
        for site in self._offers:
            is_masked = site in guarded and len(guarded) > 1
            answer = self._holders.ask(site, selection, text, wants_outline=is_masked)
            told[site] = Statistics.from_json(answer["statistics"])
            if is_masked and answer["has_numbers"]:
                hidden.append(site)
            for name, rare in answer["rare"].items():
                if rare and question:
                    _say_rare(site, name, question, rare, answer["min_count"])
        if len(hidden) == 1:  # The other sites are too small to take part.
            alone = hidden.pop()
            answer = self._holders.ask(alone, selection, text)
            told[alone] = Statistics.from_json(answer["statistics"])
        total = sum((told[site] for site in told if site not in hidden), Statistics())
        if hidden:
            common = sum((told[site] for site in hidden), Statistics())
            outline, like = json.dumps(common.to_json()), summing.digits(common, common)
            digits = self._holders.add_up(hidden, selection, text, outline, like)
            total += summing.filled(common, digits)
        return total, told


def _say_rare(site: str, name: str, question: Question, rare: int, least: int) -> None:
    if question.label_form:
        _log.warning(
            "At %s, %d of the values of the label %r are in fewer than %d records. "
            "They have left that site, which a guarded worker would have refused.",
            *(site, rare, name, least),
        )
    else:
        what, fate = "values", "They count as empty cells there."
        if name in question.tokenized:
            what, fate = question.unit, "Those that no site reports count as unknown."
        _log.info(
            "At %s, %d of the %s of %r are in fewer than %d training records, and were "
            "not reported. %s",
            *(site, rare, what, name, least, fate),
        )
