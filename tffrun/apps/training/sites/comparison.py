"""Has each site compare its columns and labels with the pooled ones."""

import dataclasses
import json
import logging
from collections.abc import Collection, Mapping
from typing import Any

from tffrun import errors
from tffrun.modeling import labels
from tffrun.modeling.encoding import Encoding
from tffrun.records import agreement
from tffrun.records.agreement import Finding, Pooled
from tffrun.records.records import column_name
from tffrun.records.selection import Selection
from tffrun.records.statistics import Question, Statistics

_log = logging.getLogger(__name__)

_ALL_SITES = 10**6  # A model's spelling outvotes any site that comes later.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`may_differ` names the columns in which a difference does not stop the run."""

    holders: Any
    selection: Selection
    encoding: Encoding
    may_differ: Collection[str]

    def among(self, measured: Mapping[str, Statistics]) -> None:
        """Takes what each site has told in the survey."""
        pooled = Pooled.of(measured.values(), self._values, self.encoding.target.label)
        self._run(list(measured), pooled, measured)

    def with_model(self, sites: Collection[str]) -> None:
        """For sites that come after the survey."""
        encoding, target = self.encoding, self.encoding.target
        scales = encoding.numbers | {n: a.scale for n, a in encoding.arrays.items()}
        if target.label_scale and target.label_scale.mean == target.label_mean:
            scales[target.label] = target.label_scale
        spreads = {name: scale.spreads for name, scale in scales.items()}
        values = {
            n: [(v, _ALL_SITES) for v in each] for n, each in self._values.items()
        }
        # The model's classes count as those of two sites that agree.
        self._run(
            sites,
            Pooled(spreads, values, [target.classes or []] * 2, is_of_model=True),
            {},
        )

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
        arrays = [
            name for name, each in encoding.arrays.items() if each.dtype != "uint8"
        ]
        amount = [target.label] if target.task == "regression" else []
        return dataclasses.replace(
            question,
            summarised=[*encoding.numbers, *arrays, *amount],
            counted=[*encoding.categories, *question.counted],
        )

    def _run(
        self, sites: Collection[str], pooled: Pooled, measured: Mapping[str, Statistics]
    ) -> None:
        asked = (
            str(self.selection),
            json.dumps(vars(self._question), sort_keys=True),
            json.dumps(vars(pooled)),
        )
        excused, faults = set(map(column_name, self.may_differ)), []
        for site in sites:
            for found in self.holders.ask(site, *asked)["findings"]:
                column, kind, text, _ = finding = Finding(*found)
                line = f"At {site}, column {column!r} {errors.printable(text)}"
                line += f"{_as_at(finding, pooled, measured)}."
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


def _as_at(finding: Finding, pooled: Pooled, measured: Mapping[str, Statistics]) -> str:
    """Names a site on the other side. Of two, either may be the one that is off."""
    name, usual = finding.column, pooled.spreads.get(finding.column)
    for site, own in measured.items():
        if own.counts.get(name, {}).keys() & finding.theirs:
            return f", as at {site}"
        if name not in pooled.values and agreement.spreads_in(own).get(name) == usual:
            return f", as at {site}"
    return ""
