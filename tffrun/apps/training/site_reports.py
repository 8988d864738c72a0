"""Adds up what the workers report of their records: sizes, and common values."""

import collections
import dataclasses
import functools
import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tffrun.apps.data.records import listing
from tffrun.apps.training import checkpoints, run_folder
from tffrun.apps.training.encoding import counting, features, survey, tokens
from tffrun.apps.training.encoding.encoding import Withheld
from tffrun.apps.training.questions import Question
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reports:
    """On the records that `question` is about. `holders` are those of workers' data."""

    holders: Any
    question: Question
    settings: Settings

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The number of records, by client."""
        return {c: n for each in self._sized.values() for c, n in each.sizes.items()}

    def withheld(self, columns: Collection[str]) -> list[Withheld]:
        """A run under way keeps to what it began with, so its data stays the same."""
        if (stored := _stored_encoding(self.settings.out)) is not None:
            return [Withheld(**site) for site in stored.get("withheld", [])]
        if self.settings.predates_format_3:
            return []
        withheld = []
        for site, answer in self._sized.items():
            sparse = [name for name in answer.sparse if name in columns]
            if sparse:
                _log.warning(
                    "At %s, fewer than %d training records have a value in %s. Sums "
                    "would give those away, so the cells there count as empty.",
                    *(site, answer.min_count, listing(sparse)),
                )
            elif answer.is_small:
                _log.warning(
                    "%s has fewer than %d training records. They are trained on, but "
                    "left out of the columns' means and deviations.",
                    *(site, answer.min_count),
                )
            if sparse or answer.is_small:
                withheld.append(Withheld(sorted(answer.sizes), sparse))
        return withheld

    def counts(self, values: counting.Values) -> counting.Counts:
        totals: counting.Counts = {n: collections.Counter() for n in values.columns}
        for site, answer in self._ask(self.question.about(values)).items():
            for name, column in zip(values.columns, answer.columns, strict=True):
                told = map(survey.plain, [*column.texts, *column.numbers])
                for value, count in zip(told, column.counts, strict=True):
                    totals[name][value] += count
                if column.rare and not self.question.held_out:
                    _say_rare(site, name, values, column.rare, answer.min_count)
        found = {name: dict(sorted(each.items())) for name, each in totals.items()}
        return found if values.target else self._as_begun(found, bool(values.tokens))

    @functools.cached_property
    def _sized(self) -> dict[str, Any]:
        return self._ask(self.question)

    def _ask(self, question: Question) -> dict[str, Any]:
        return self.holders.ask(**dataclasses.asdict(question))

    def _as_begun(self, found: counting.Counts, are_tokens: bool) -> counting.Counts:
        """Counts that give a run under way the values that it began with.

        Its model has a place for each, though some may be too rare to be reported now.
        A value that it lacks is a change of the data, which the digest then shows.
        """
        if (stored := _stored_encoding(self.settings.out)) is None:
            return found
        most = self.settings.vocabulary_size
        most = most or (features.VOCABULARY_SIZE if are_tokens else survey.FEW)
        kept = {}
        for name, counts in found.items():
            if are_tokens:
                listed = stored.get("texts", {}).get(name, {}).get("vocabulary", [])
                own = listed[len(tokens.RESERVED) :]
            else:
                listed = own = stored.get("categories", {}).get(name, [])
            was_left_out = not (own or are_tokens)
            is_same = was_left_out or len(listed) >= most or counts.keys() <= set(own)
            ranked = {value: len(own) - place for place, value in enumerate(own)}
            kept[name] = ranked if is_same else counts
        return kept


def _stored_encoding(out: Any) -> dict[str, Any] | None:
    if out is None:
        return None
    folder = run_folder.RunFolder(Path(out).expanduser())
    try:
        if checkpoints.paths(folder.checkpoints):
            return dict(json.loads((folder.path / run_folder.ENCODING).read_text()))
    except (
        OSError,
        ValueError,
        TypeError,
    ):  # Claiming the folder explains it.
        pass
    return None


def _say_rare(
    site: str, name: str, values: counting.Values, rare: int, min_count: int
) -> None:
    if values.target:
        _log.warning(
            "At %s, %d of the values of the label %r are in fewer than %d records. "
            "They have left that site, which a guarded worker would have refused.",
            *(site, rare, name, min_count),
        )
    else:
        _log.info(
            "At %s, %d of the %s of %r are in fewer than %d training records, and were "
            "not reported. Those that no site reports count as other.",
            *(site, rare, values.tokens or "values", name, min_count),
        )
