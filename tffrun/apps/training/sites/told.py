"""What each site has told of itself, and what the trainer says about that."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tffrun import errors
from tffrun.records.options import Column, Schema
from tffrun.records.records import listing
from tffrun.records.selection import Selection

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class KnownSite:
    """One site.

    Attributes:
        offer: What its worker said of itself on connecting.
        parts: Its answers on its training records and on its held-out ones.
    """

    name: str
    offer: Any
    schema: Schema
    parts: tuple[dict[str, Any], dict[str, Any]]

    @classmethod
    def ask(
        cls, holders: Any, name: str, offer: Any, schema: Schema, train: Selection
    ) -> "KnownSite":
        held_out = dataclasses.replace(train, held_out=True)
        parts = holders.ask(name, str(train)), holders.ask(name, str(held_out))
        return cls(name, offer, schema, parts)

    @property
    def least(self) -> int:
        """The fewest records over which it lets a total leave."""
        return int(self.offer.min_count) if self.offer.is_guarded else 1

    @property
    def takes_part(self) -> bool:
        return not (self.offer.is_guarded and self.parts[0]["is_small"])

    @property
    def digest(self) -> str:
        return str(self.offer.records_digest)

    @property
    def ids(self) -> set[str]:
        return {id_ for part in self.parts for id_ in part["sizes"]}

    def places(self, *, held_out: bool) -> "Places":
        """Returns those of one part of the records, by each client's id at the site."""
        sizes, counts = self.parts[held_out]["sizes"], self.parts[held_out]["counts"]
        return {
            id_: Place(self, id_, n, counts.get(id_, n)) for id_, n in sizes.items()
        }


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a client's training or held-out records are.

    Attributes:
        id: The client's id at the site.
        size: How many records the model gets.
        count: How many the site counts. A text that is cut into pieces counts once.
    """

    site: KnownSite
    id: str
    size: int
    count: int


Places = dict[str, Place]  # By a client's id.


def all_places(sites: Iterable[KnownSite], *, held_out: bool) -> Places:
    """Names each client by its site and its id there."""
    return {
        f"{site.name}/{id_}": place
        for site in sites
        for id_, place in site.places(held_out=held_out).items()
    }


def shortfalls(places: Iterable[Place]) -> dict[KnownSite, int]:
    """Returns how many records these lack at each site, for a total to leave it."""
    records: collections.Counter[KnownSite] = collections.Counter()
    for place in places:
        records[place.site] += place.count
    return {site: site.least - n for site, n in records.items() if n < site.least}


def fewest_sites(sites: Iterable[KnownSite]) -> int:
    """Returns how many a sum needs, for all of these to join it."""
    return max((site.offer.min_sites for site in sites), default=1)


def schema_of(holders: Any, name: str) -> Schema:
    return {n: Column(**fields) for n, fields in holders.ask(name)["schema"].items()}


def agreed(schemas: Mapping[str, Schema]) -> Schema:
    """Returns what holds at all sites."""
    told: dict[str, dict[str, Column]] = collections.defaultdict(dict)
    for site, schema in schemas.items():
        for name, column in schema.items():
            told[name][site] = column
    return {name: _agreed(name, by_site) for name, by_site in told.items()}


def withheld(sites: Collection[KnownSite]) -> list[dict[str, list[str]]]:
    """Returns the entry of encoding.json, and says what each site keeps back."""
    answers = [site.parts[0] for site in sites]
    if all(answer["is_small"] for answer in answers):
        raise errors.Error(
            "No site has as many labelled training records as its --min_count, so none "
            "can tell its columns' means. Check --label_column and --eval_fraction, or "
            "lower the workers' --min_count."
        )
    if unlabelled := sum(answer["unlabelled"] for answer in answers):
        _log.warning("Left out %d records that have no label.", unlabelled)
    for site in sites:
        say_withheld(site)
    return [
        {"clients": list(answer["sizes"]), "columns": answer["sparse"]}
        for answer in answers
        if answer["sparse"] or answer["is_small"]
    ]


def say_withheld(site: KnownSite) -> None:
    answer = site.parts[0]
    name, least = site.name, answer["min_count"]
    if answer["sparse"]:
        _log.warning(
            "At %s, fewer than %d training records have a value in %s. Sums would "
            "give those away, so the cells there count as empty.",
            *(name, least, listing(answer["sparse"])),
        )
    say_far(name, answer["far"], least)
    if answer["is_small"]:
        what = "the means and deviations" if site.takes_part else "the run"
        _log.warning(
            "%s has fewer than --min_count=%d training records. They are left out "
            "of %s.",
            *(name, least, what),
        )


def say_far(site: str, columns: Collection[str], least: int) -> None:
    if columns:
        _log.warning(
            "At %s, fewer than %d records have values in %s that stand out from all "
            "the others. Sums would give those away, so a number counts as the "
            "nearest of the others, and a date as empty.",
            *(site, least, listing(columns)),
        )


def _agreed(name: str, by_site: dict[str, Column]) -> Column:
    """A doubt at one site holds for all."""
    (first, ours), *others = by_site.items()
    columns = list(by_site.values())
    if doubtful := [column for column in columns if column.doubt]:
        return doubtful[0]
    for site, column in others:
        if column.kind != ours.kind:
            raise errors.Error(
                f"Column {name!r} holds {column} at {site}, and {ours} at {first}. See "
                "the workers' --date_columns and --text_columns."
            )
    codes = [set(column.missing) for column in columns]
    if set.union(*codes) != set.intersection(*codes):
        _log.warning(
            "The sites have different --missing_values for %r. Give tffrun-predict "
            "those of the site whose records it reads.",
            name,
        )
    orders = {column.order for column in columns} - {None}
    return dataclasses.replace(
        ours,
        order=orders.pop() if len(orders) == 1 else None,
        missing=tuple(sorted(set.intersection(*codes))),
    )
