"""Has each site compare its columns and labels with the pooled ones."""

import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tffrun import errors
from tffrun.modeling import labels
from tffrun.modeling.encoding import Encoding
from tffrun.records import agreement
from tffrun.records.agreement import Finding, Pooled, Spread
from tffrun.records.records import column_name
from tffrun.records.selection import Selection
from tffrun.records.statistics import Question, Statistics

_log = logging.getLogger(__name__)

_ALL_SITES = 10**6  # A model's spelling outvotes any site that comes later.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`may_differ` names the columns in which a difference does not stop the run.

    In a private run, sites compare their answers to the `noisy` survey.
    """

    holders: Any
    selection: Selection
    encoding: Encoding
    may_differ: Collection[str]
    noisy: Question | None

    def among(self, measured: Mapping[str, Statistics], total: Statistics) -> None:
        """Takes what each site has told in the survey, and the sum over all of them.

        The sum hides each site's means. So a site tells them, roughly, only for a
        column in which it stands out from that sum.
        """
        moments = agreement.moments_in(total)
        probe = Pooled({}, {}, moments=moments, asks_for_spreads=True)
        spreads = {
            site: {
                name: [Spread(*each) for each in places]
                for name, places in self._ask(site, probe)["spreads"].items()
            }
            for site in measured
        }
        label = self.encoding.target.label
        pooled = Pooled.of(measured.values(), spreads.values(), self._values, label)
        pooled = dataclasses.replace(pooled, moments=moments)
        as_at = functools.partial(_as_at, pooled, measured, spreads)
        self._run(measured, pooled, as_at)

    def with_model(self, sites: Collection[str]) -> None:
        """For sites that come after the survey. A private run cannot ask them."""
        if self.selection.dp_unit:
            return
        encoding, target = self.encoding, self.encoding.target
        scales = encoding.numbers | {n: a.scale for n, a in encoding.arrays.items()}
        if target.label_scale and target.label_scale.mean == target.label_mean:
            scales[target.label] = target.label_scale
        spreads = {name: scale.spreads for name, scale in scales.items()}
        values = {
            n: [(v, _ALL_SITES) for v in each] for n, each in self._values.items()
        }
        # The model's classes count as those of two sites that agree.
        pooled = Pooled(spreads, values, [target.classes or []] * 2, is_of_model=True)
        self._run(sites, pooled, as_at=lambda _: "")

    @property
    def _values(self) -> dict[str, list]:
        values: dict[str, list] = dict(self.encoding.categories)
        target = self.encoding.target
        if target.task == "classification" and not target.one_hot:
            ignored = [] if target.ignored is None else [target.ignored]
            values[target.label] = [*(target.classes or ()), *ignored]
        return values

    @property
    def _question(self) -> Question:
        """It is the same for a site that comes late, so one approval serves both."""
        encoding, target = self.encoding, self.encoding.target
        question = Question(label=target.label)
        if target.task in ("classification", "tags"):
            question = labels.counting(target)
        arrays = [n for n, array in encoding.arrays.items() if array.dtype != "uint8"]
        amount = [target.label] if target.task == "regression" else []
        return dataclasses.replace(
            question,
            summarised=[*encoding.numbers, *arrays, *amount],
            counted=[*encoding.categories, *question.counted],
        )

    def _ask(self, site: str, pooled: Pooled) -> Any:
        question = json.dumps(vars(self.noisy or self._question), sort_keys=True)
        usual = json.dumps(vars(pooled))
        return self.holders.ask(site, str(self.selection), question, usual)

    def _run(
        self, sites: Collection[str], pooled: Pooled, as_at: Callable[[Finding], str]
    ) -> None:
        excused, faults = set(map(column_name, self.may_differ)), []
        for site in sites:
            for found in self._ask(site, pooled)["findings"]:
                column, kind, text, _ = finding = Finding(*found)
                line = f"At {site}, column {column!r} {errors.printable(text)}"
                line += f"{as_at(finding)}."
                if kind == "new class":
                    raise errors.Error(
                        f"{line} A new run can name it in --extra_classes."
                    )
                if kind == "population" or column in excused:
                    _log.warning("%s", line)
                else:
                    faults.append((column, f"\n  {line}"))
        if faults:
            columns, lines = zip(*faults, strict=True)
            raise errors.Error(
                f"The sites' records do not agree:{''.join(lines)}\nHave the site "
                "that is off convert its records. If they truly differ, give "
                f"--may_differ={','.join(dict.fromkeys(columns))}."
            )


def _as_at(
    pooled: Pooled,
    measured: Mapping[str, Statistics],
    spreads: Mapping[str, Mapping[str, list[Spread]]],
    finding: Finding,
) -> str:
    """Names a site on the other side. Of two, either may be the one that is off."""
    name, usual = finding.column, pooled.spreads.get(finding.column)
    for site, own in measured.items():
        if own.counts.get(name, {}).keys() & finding.theirs:
            return f", as at {site}"
        if usual and name not in pooled.values and spreads[site].get(name) == usual:
            return f", as at {site}"
    return ""
