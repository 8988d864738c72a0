"""Tells a site that uses another unit or spelling from one that honestly differs.

A children's hospital has other ages than the rest, but their spread does not shrink in
step with their mean. A change of unit multiplies both by the same factor.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tffrun.records.labelling import NO, YES
from tffrun.records.records import listing
from tffrun.records.statistics import Moments, Statistics, Summary

_FEWEST = 10  # Values, whose deviation says enough.
_MOST_ABBREVIATED = 20  # Among more values, some start alike by chance.
_NUMBERINGS = {0, 1}, {1, 2}, {-1, 1}  # Of two classes.


class Spread(NamedTuple):
    mean: float
    deviation: float

    def __str__(self) -> str:
        return f"{self.mean:.4g} ± {self.deviation:.3g}"

    @property
    def rough(self) -> "Spread":
        """With just enough digits to tell a unit by."""
        if not self.deviation:
            return Spread(0.0, 0.0)
        digits = -math.floor(math.log10(self.deviation / 3))
        return Spread(round(self.mean, digits), float(f"{self.deviation:.2g}"))


class Finding(NamedTuple):
    """One way in which a site differs.

    Attributes:
        kind: "unit", "spelling", "new class", or "population" if it may well be honest.
        text: It goes on from the column's name.
        theirs: For a spelling, the other sites' values.
    """

    column: str
    kind: str
    text: str
    theirs: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True)
class Pooled:
    """What a site compares itself with.

    Attributes:
        spreads: A column's usual mean and deviation, for each place of a vector.
        values: A column's categories or classes, each with how many sites have it.
        label_sets: Each site's classes.
        is_of_model: Whether those are a model's, which has no room for another class.
        moments: The count, mean and squares of a masked sum over all the sites. Without
            `spreads`, a site that stands out from those compares itself with the rest.
        asks_for_spreads: Whether a site is only to say where it stands out.
    """

    spreads: Mapping[str, list[Any]]
    values: Mapping[str, list[Any]]
    label_sets: Sequence[Sequence[Any]] = ()
    is_of_model: bool = False
    moments: Mapping[str, list[Any]] = dataclasses.field(default_factory=dict)
    asks_for_spreads: bool = False

    @classmethod
    def of(
        cls,
        sites: Collection[Statistics],
        told: Iterable[Mapping[str, Sequence[Spread]]],
        counted: Iterable[str],
        label: str,
    ) -> "Pooled":
        """Takes the middle one of a column's spreads, if most sites have `told` theirs.

        A mean would lean to a site that is off.
        """
        spreads = collections.defaultdict(list)
        for site in told:
            for name, own in site.items():
                spreads[name].append(own)
        values = {
            name: collections.Counter(v for s in sites for v in s.counts.get(name, ()))
            for name in counted
        }
        having = collections.Counter(name for site in sites for name in site.summaries)
        usual = {
            name: [_middle(place, having[name]) for place in zip(*each, strict=True)]
            for name, each in spreads.items()
        }
        return cls(
            usual,
            {name: list(each.items()) for name, each in values.items()},
            sorted(sorted(site.counts.get(label, ())) for site in sites),
        )


def spreads_in(found: Statistics) -> dict[str, list[Spread]]:
    return {
        name: spreads_of(summary.moments)
        for name, summary in found.summaries.items()
        if summary.moments
    }


def spreads_of(moments: tuple[Moments, ...]) -> list[Spread]:
    """Returns one for a number or an image, and one for each place of a vector.

    A deviation of 0 says that there is nothing to judge by.
    """
    own = _by_place(moments)
    deviations = np.where(own.count >= _FEWEST, own.deviation, 0.0)
    return list(map(Spread, np.ravel(own.mean).tolist(), np.ravel(deviations).tolist()))


def roughened(found: Statistics) -> Statistics:
    """Returns what a site compares. A driver could find exact figures by bisection."""

    def rough(moments: tuple[Moments, ...]) -> Summary:
        exact = np.ravel(_by_place(moments).count)
        counts = np.array([float(f"{n:.2g}") for n in exact])
        means, deviations = np.array([each.rough for each in spreads_of(moments)]).T
        squares = counts * deviations**2
        return Summary(moments=(Moments(counts, means, squares, counts),))

    summaries = {n: rough(s.moments) for n, s in found.summaries.items() if s.moments}
    return dataclasses.replace(found, summaries=summaries)


def moments_in(found: Statistics) -> dict[str, list[Any]]:
    """Returns what `Pooled.moments` takes."""
    return {
        name: [np.ravel(each).tolist() for each in vars(_by_place(s.moments)).values()]
        for name, s in found.summaries.items()
        if s.moments
    }


def standing_out(own: Statistics, pooled: Pooled) -> dict[str, list[Spread]]:
    """Returns rough spreads of the columns in which a site is unlike all together."""

    def is_unlike(ours: Spread, of_all: Spread) -> bool:
        gap = abs(ours.mean - of_all.mean)  # It may be wider beside a large mean.
        is_near = gap < np.clip(
            abs(of_all.mean) / 2, ours.deviation / 2, ours.deviation
        )
        is_as_wide = ours.deviation / 2 < of_all.deviation < 2 * ours.deviation
        return bool(ours.deviation) and not (is_near and is_as_wide)

    found = {}
    for name, spreads in spreads_in(own).items():
        if name in pooled.moments:
            of_all = spreads_of((Moments(*map(np.array, pooled.moments[name])),))
            marks = list(map(is_unlike, spreads, of_all))
            if any(marks):
                pairs = zip(spreads, marks, strict=True)
                found[name] = [s.rough if mark else Spread(0, 0) for s, mark in pairs]
    return found


def _by_place(moments: tuple[Moments, ...]) -> Moments:
    return moments[0].pooled() if moments[1:] else moments[0]


def _of_the_rest(own: Summary, of_all: list[Any]) -> list[Spread]:
    ours = _by_place(own.moments)
    less = Moments(-ours.count, ours.mean, -ours.squares, -ours.nonzero)
    rest = Moments(*map(np.array, of_all)) + less
    return spreads_of((dataclasses.replace(rest, squares=np.maximum(rest.squares, 0)),))


def findings(
    own: Statistics, pooled: Pooled, label: str, *, tells_spreads: bool = True
) -> Iterator[Finding]:
    """Takes what a site may tell, so a finding says nothing more of its records."""
    unusual = standing_out(own, pooled)
    for name, spreads in spreads_in(own).items():
        usual = pooled.spreads.get(name, ())
        if name in unusual:
            rest = _of_the_rest(own.summaries[name], pooled.moments[name])
            usual = [
                told if told[1] or not ours.deviation else others
                for told, ours, others in zip(
                    usual or [(0, 0)] * len(rest), unusual[name], rest, strict=True
                )
            ]
        if found := of_numbers(name, spreads, usual, is_rough=True):
            text = found.text if tells_spreads else found.text.partition(". ")[0]
            yield found._replace(text=text)
    for name in pooled.values:
        values = set(own.counts.get(name, ()))
        if found := _of_values(name, values, pooled, is_label=name == label):
            yield found


def _of_values(
    name: str, own: set, pooled: Pooled, *, is_label: bool
) -> Finding | None:
    """Compares a site's categories or classes with those of all sites."""
    sites = dict(pooled.values[name])
    new = own - sites.keys()
    ours, theirs = _spellings(own, sites, new if pooled.is_of_model else own)
    if is_label and not ours:
        theirs = _recoded(frozenset(own), pooled.label_sets)
        ours = sorted(own) if theirs else []
    if ours:
        text = f"has {listing(ours)}, where other sites have {listing(theirs)}"
        text = f"seems to be spelled otherwise. It {text}"
        return Finding(name, "spelling", text, theirs)
    if not is_label:
        return None
    if pooled.is_of_model and new:
        text = f"has {listing(sorted(new))}, for which the model has no class"
        return Finding(name, "new class", text)
    if own and sites.keys() - own and all(sites.get(value, 0) <= 1 for value in own):
        text = f"has only {listing(sorted(own))}, which no other site has"
        return Finding(name, "population", text)
    return None


def of_numbers(
    name: str, own: Sequence[Spread], usual: Sequence[Any], *, is_rough: bool = False
) -> Finding | None:
    """Takes a spread for each place of a column, and returns the gravest difference."""
    pairs = zip(own, usual, strict=True) if len(own) == len(usual) else ()
    found = filter(None, (_difference(name, a, Spread(*b), is_rough) for a, b in pairs))
    return max(found, key=lambda each: each.kind == "unit", default=None)


def _difference(
    name: str, own: Spread, usual: Spread, is_rough: bool
) -> Finding | None:
    if not (own.deviation and usual.deviation):
        return None
    shown = (own.rough, usual.rough) if is_rough else (own, usual)
    figures = "Its values are {}, where {} is usual".format(*shown)
    is_apart = abs(own.mean - usual.mean) > 1.5 * (own.deviation + usual.deviation)
    if _is_rescaled(own, usual, is_apart) or _is_temperature(own, usual):
        return Finding(name, "unit", f"seems to be in another unit. {figures}")
    if is_apart:
        return Finding(name, "population", f"differs a lot. {figures}")
    return None


def _is_rescaled(own: Spread, usual: Spread, is_apart: bool) -> bool:
    if _is_flag(own) and _is_flag(usual):
        return False
    of_spread = math.log(own.deviation / usual.deviation)
    of_size = math.log(math.hypot(*own) / math.hypot(*usual))
    if min(abs(of_spread), abs(of_size)) > math.log(25) and of_spread * of_size > 0:
        return True
    if own.mean * usual.mean <= 0:
        return False
    of_mean = math.log(own.mean / usual.mean)
    # Populations do differ in shape, which matters less beside a large factor.
    leeway = 0.55 if abs(of_mean) > math.log(12) else 0.3
    is_in_step = abs(of_spread - of_mean) < min(leeway, abs(of_mean) / 2.5)
    return is_in_step and abs(of_mean) > math.log(1.7 if is_apart else 8)


def _is_flag(spread: Spread) -> bool:
    """Whether the values seem to be 0 and 1, of which one site may have far more."""
    return math.isclose(
        spread.deviation**2, spread.mean * (1 - spread.mean), rel_tol=0.3
    )


def _is_temperature(own: Spread, usual: Spread) -> bool:
    """Whether one is in degrees Celsius, and the other in Fahrenheit or in kelvins."""
    celsius, other = sorted([own, usual])
    reach = celsius.deviation + other.deviation
    return other.mean - celsius.mean > 10 * reach and any(
        abs(factor * celsius.mean + offset - other.mean) < reach
        for factor, offset in [(1.8, 32), (1, 273.15)]
    )


def _middle(spreads: Iterable[Spread], sites: int) -> Spread:
    ordered = sorted((s for s in spreads if s.deviation), key=lambda s: math.hypot(*s))
    if 2 * len(ordered) <= sites:
        return Spread(0.0, 0.0)
    return ordered[(len(ordered) - 1) // 2]


def _spellings(own: set, sites: Mapping[Any, int], suspects: set) -> tuple[list, list]:
    """Returns those of `suspects` that other sites spell otherwise, and how.

    Of two spellings, it blames the one that fewer sites have.
    """
    lacking = sorted(sites.keys() - own, key=str)
    # A lone N or F can be a grade or a sex, unless the column has a yes too.
    has_both = _has_yes_and_no(own) or _has_yes_and_no(lacking)
    meanings = {_meaning(value, reads_letters=has_both): value for value in lacking}
    pairs = _abbreviations(own, lacking)
    for value in own:
        if (meaning := _meaning(value, reads_letters=has_both)) in meanings:
            pairs[value] = meanings[meaning]
    ours = [v for v in suspects & pairs.keys() if sites.get(v, 0) <= sites[pairs[v]]]
    ours.sort(key=str)
    return ours, [pairs[value] for value in ours]


def _meaning(value: Any, *, reads_letters: bool) -> Any:
    if not isinstance(value, str):
        return value
    words = re.sub(r"[\s_]+", "", value.casefold()).rstrip(".!")
    if len(words) > 1 or reads_letters:
        return "yes" if words in YES else "no" if words in NO else words
    return words


def _abbreviations(own: set, others: list) -> dict:
    """Finds pairs such as M and male, if there are two or more, and few others."""

    def is_pair(a: Any, b: Any) -> bool:
        short, long = sorted([str(a).casefold(), str(b).casefold()], key=len)
        return short.isalpha() and long.isalpha() and long.startswith(short)

    if len(own) > _MOST_ABBREVIATED:
        return {}
    matches = {a: [b for b in others if is_pair(a, b)] for a in own}
    pairs = {a: found[0] for a, found in matches.items() if len(found) == 1}
    are_most = len(set(pairs.values())) > max(1, min(len(own), len(others)) / 2)
    return pairs if are_most else {}


def _recoded(own: frozenset, label_sets: Sequence[Sequence[Any]]) -> list:
    """Returns other sites' classes, if this site's seem to be other codes for them."""
    sites = collections.Counter(map(frozenset, label_sets))
    # A site that only lacks some of another's classes says nothing either way.
    whole = {each for each in {*sites, own} if not any(each < b for b in sites)}
    others = [each for each in whole - {own} if sites[each] >= sites[own]]
    if own not in whole or not others:
        return []
    usual = max(others, key=lambda each: (sites[each], sorted(each)))
    if all(each in _NUMBERINGS for each in whole):
        return sorted(usual)
    is_yes_or_no = any(_has_yes_and_no(each) for each in (own, usual))
    is_agreed = sites[usual] > 1 and len(whole) == 2
    is_alike = own.isdisjoint(usual) and len(own) == len(usual) > 1
    return sorted(usual) if is_alike and (is_yes_or_no or is_agreed) else []


def _has_yes_and_no(values: Iterable[Any]) -> bool:
    return {_meaning(value, reads_letters=True) for value in values} >= {"yes", "no"}
