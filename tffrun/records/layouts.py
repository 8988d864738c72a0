"""Tells which levels of a folder name its splits, its clients and its classes.

For `scans/north/Train/benign/1.png`, the levels are `north`, `Train` and `benign`, and
their roles are `client/split/class`. That is also how --layout gives them.
"""

import dataclasses
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from tffrun import errors
from tffrun.records import split_names
from tffrun.records.options import ReadOptions
from tffrun.records.records import listing
from tffrun.records.split_names import TRAIN

Levels = tuple[str, ...]

# Hidden files, Excel's locks and Spark's markers hold no data.
_SKIPPED = ".", "~$", "__", "_SUCCESS", "_metadata", "_common_metadata"
_CLIENT_WORD = re.compile(
    "site|hospital|clinic|cent(er|re)|client|patient|subject|user|device|writer",
    re.IGNORECASE,
)
_SHARD = re.compile(r"\d+-of-\d+.*|part-\d{5}.*")


@dataclasses.dataclass(frozen=True)
class Meaning:
    """What a path says of the records under it."""

    split: str = TRAIN
    client: str | None = None
    label: str | None = None


def walk(folder: Path, levels: Levels = ()) -> Iterator[tuple[Levels, list[str]]]:
    """Yields each folder's path from `folder`, with the names of its visible files."""
    entries = [e for e in os.scandir(folder) if not e.name.startswith(_SKIPPED)]
    entries.sort(key=lambda entry: entry.name)
    yield levels, [entry.name for entry in entries if not entry.is_dir()]
    for entry in entries:
        # A link to a folder that holds it would never end.
        if entry.is_dir() and not folder.resolve().is_relative_to(
            Path(entry.path).resolve()
        ):
            yield from walk(Path(entry.path), (*levels, entry.name))


def settle(
    folder: Path, paths: Sequence[Levels], options: ReadOptions, *, of_clients: bool
) -> dict[Levels, Meaning]:
    """Returns what each path means. One that fits no reading is left out.

    Args:
        of_clients: Whether the last level is a file that holds many records, as a
            table does. Otherwise the paths are folders with a record in each file.
    """
    spelled = split_names.set_off({name for path in paths for name in path})
    own = {tuple(spelled.get(name, name) for name in path): path for path in paths}
    tree = _Tree(folder, list(own), options, of_clients)
    roles = tree.given_roles() or tree.found_roles()
    return {own[path]: meaning for path, meaning in tree.meanings(roles).items()}


def ambiguous(folder: Path, readings: Mapping[str, str]) -> errors.Error:
    """Takes what each value of --layout would mean."""
    shown = [f"  --layout={layout}  {meaning}" for layout, meaning in readings.items()]
    return errors.Error(
        "\n".join([f"{folder} can be read in several ways. Choose one:", *shown])
    )


def roles_in(path: Levels, meaning: Meaning) -> str:
    """Returns the --layout by which a path has that meaning."""
    known = {meaning.label: "class", meaning.client: "client"}
    names = (unicodedata.normalize("NFC", name) for name in path)
    return "/".join(
        "split" if split_names.parse(name)[0] else known.get(name, "*")
        for name in names
    )


@dataclasses.dataclass(frozen=True)
class _Tree:
    """The paths in a folder, whose levels need roles. `settle` explains the fields."""

    folder: Path
    paths: Sequence[Levels]
    options: ReadOptions
    of_clients: bool

    def meanings(self, roles: Sequence[str]) -> dict[Levels, Meaning]:
        """Returns what each path means, if it fits these roles."""
        at = _levels_of(roles)
        has_train = "split" in at and TRAIN in _splits_at(self.paths, at["split"])
        found = {}
        for path in self.paths:
            names, split = [unicodedata.normalize("NFC", name) for name in path], TRAIN
            if at.get("split", len(path)) < len(path):
                marked, names[at["split"]] = split_names.parse(names[at["split"]])
                if not marked and has_train:
                    continue
                split = marked or TRAIN
            # A held-out table needs no client, as with test.csv beside train/north.csv.
            fits = len(path) == len(roles) or split != TRAIN
            if not (fits if self.of_clients else len(path) >= len(roles)):
                continue
            names += [""] * len(roles)
            named = {role: names[level] for role, level in at.items()}
            client, label = named.get("client"), named.get("class")
            found[path] = Meaning(split, client or None, label)
        return found

    def given_roles(self) -> list[str] | None:
        """Returns the roles in --layout, or those of a run that finds no layouts.

        A run's --layout need not fit its other data, such as the test folder alone.
        """
        paths, given = self.paths, self.options.layout
        must_fit = given and not self.options.schema
        if not given:
            if self.options.finds_layout:
                return None
            has_train = any(path[1:] and path[0].lower() == TRAIN for path in paths)
            of_records = "split/class" if has_train else "class"
            given = "client" if self.of_clients else of_records
        roles = given.split("/")
        for level, role in enumerate(roles):
            if must_fit and "split" in role and not any(_splits_at(paths, level)):
                names = listing(sorted(_names_at(paths, level)), 4) or "none"
                raise errors.Error(
                    f"--layout={given} needs names such as train and test, but that "
                    f"level of {self.folder} has {names}. See --eval_data."
                )
        if "split" in roles and TRAIN not in _splits_at(paths, roles.index("split")):
            roles.remove("split")
        if self.meanings(roles):
            return roles
        if must_fit:
            raise errors.Error(
                f"--layout={given} has {given.count('/') + 1} levels, but "
                f"{self.folder} has paths such as {'/'.join(paths[0])!r}."
            )
        return None

    def found_roles(self) -> list[str]:
        """Returns the roles that the names allow, or raises if they allow several."""
        readings = self._readings()
        summaries = {"/".join(roles): self._summary(roles) for roles in readings}
        if len(summaries) > 1:
            raise ambiguous(self.folder, summaries)
        roles, layout = readings[0], "/".join(readings[0])
        if lost := self._lost_clients(roles):
            raise errors.Error(
                f"{self.folder.joinpath(*lost[0])} is in no split, unlike the other "
                f"clients' records. Put train in its name, or give --layout={layout} "
                "to skip it."
            )
        if len(roles) > 1 + ("split" in roles):
            said = f"{self.folder} is read as --layout={layout}: {summaries[layout]}"
            self.options.notes.say("layout", self.folder, said)
        return roles

    def _lost_clients(self, roles: Sequence[str]) -> list[Levels]:
        """Returns the paths of clients of which the reading would leave nothing."""
        at = _levels_of(roles)
        if "client" not in at or at["client"] > at.get("split", -1):
            return []
        end = at["client"] + 1
        kept = {path[:end] for path in self.meanings(roles)}
        least = end + 1 if self.of_clients and at["client"] < at["split"] else end
        return [p for p in self.paths if len(p) >= least and p[:end] not in kept]

    def _readings(self) -> list[list[str]]:
        """Returns the roles of the levels, in each way that the names allow."""
        paths, depths = self.paths, [len(path) for path in self.paths]
        for at in range(max(depths)):
            if _is_split_level(_names_at(paths, at), is_last=at == max(depths) - 1):
                trained = [
                    (*path[:at], split_names.parse(path[at])[1], *path[at + 1 :])
                    for path in paths
                    if TRAIN in _splits_at([path], at)
                ]
                found = self._roles(trained, is_whole=False)
                return [_with_split(roles, at) for roles in found]
        depth = min(filter(None, depths), default=0)
        deep = [path for path in paths if len(path) >= depth]
        found = self._roles(deep, is_whole=True)
        for at in range(depth):
            if _may_be_split_level(_names_at(deep, at), self.of_clients):
                return [*found, _with_split(found[0], at)]
        return found

    def _roles(self, paths: Sequence[Levels], *, is_whole: bool) -> list[list[str]]:
        """Returns the possible roles of the levels that name no split.

        Args:
            is_whole: Whether the data has no splits, so that a lone table is a client.
        """
        depth = min(map(len, paths))
        if not self.of_clients:  # Files may lie loose beside the folders.
            depth = min((len(p) for p in paths if p and p[-1]), default=depth)
        paths = [path for path in paths if len(path) >= depth]
        names = [_names_at(paths, level) for level in range(depth)]
        if not self.of_clients:
            found = _client_and_class_levels(names, self.options.classes)
        elif self.options.client_column:
            found = []
        elif is_whole and len(paths) == 1 and not _SHARD.fullmatch(paths[0][-1]):
            found = [{0: "client"}]
        else:
            found = [{level: "client"} for level in _client_levels(paths, names)]
        return [[roles.get(n, "*") for n in range(depth)] for roles in found or [{}]]

    def _summary(self, roles: Sequence[str]) -> str:
        found = self.meanings(roles).values()
        trained = [each for each in found if each.split == TRAIN]
        names: dict[str, set] = {
            "the classes": {each.label for each in trained},
            "the clients": {each.client for each in trained},
            "the held-out split": {each.split for each in found} - {TRAIN},
        }
        said = [
            f"{what} {listing(sorted(given), 4)}"
            for what, values in names.items()
            if (given := set(filter(None, values)))
        ]
        return (" and ".join(said) or "only what is named train") + "."


def _with_split(roles: list[str], level: int) -> list[str]:
    role = "split" if roles[level] == "*" else f"split+{roles[level]}"
    return [*roles[:level], role, *roles[level + 1 :]]


def _is_split_level(names: set[str], *, is_last: bool) -> bool:
    parsed = [split_names.parse(name) for name in names]
    trained = {rest for split, rest in parsed if split == TRAIN}
    held_out = {rest for split, rest in parsed if split not in (None, TRAIN)}
    if trained and all(split for split, _ in parsed):
        return True
    # `train` can also be a class, beside `car` and `ship`.
    return bool(trained & held_out) or ("" in trained and not is_last)


def _may_be_split_level(names: set[str], of_clients: bool) -> bool:
    """Without its twin beside it, `test` may be a split, a class or a client."""
    parsed = [split_names.parse(name) for name in names]
    others = sum(split is None for split, _ in parsed)
    if of_clients:
        return 0 < others < len(names)
    # As classes, `train` and `blood_test` are nothing to ask about.
    is_bare = (s not in (None, TRAIN) and rest in ("", *names) for s, rest in parsed)
    return others > 1 and any(is_bare)


def _client_levels(paths: Sequence[Levels], names: Sequence[set[str]]) -> list[int]:
    """For tables. A level that does not branch says nothing, like a lone file."""
    branches = [len({path[:n] for path in paths}) for n in range(len(names) + 1)]
    varying = [
        level
        for level, own in enumerate(names)
        if branches[level + 1] > branches[level] and not all(map(_SHARD.fullmatch, own))
    ]
    named_so = [n for n in varying if all(map(_CLIENT_WORD.search, names[n]))]
    return named_so if len(named_so) == 1 else varying


def _client_and_class_levels(
    names: Sequence[set[str]], classes: Collection[str]
) -> list[dict[int, str]]:
    """For images and texts. `classes` are those of the training data, if known."""
    levels = range(len(names))
    varying = [
        n
        for n in levels
        if len(names[n]) > 1 and not all(map(_SHARD.fullmatch, names[n]))
    ]
    varying = varying or [n for n in levels if names[n] != {""}][-1:]
    of_clients = [n for n in varying if all(map(_CLIENT_WORD.search, names[n]))]
    of_classes = [n for n in levels if names[n] <= {*classes}][-1:]
    of_classes = of_classes or [n for n in varying if n not in of_clients] or varying
    if len(of_classes) == len(varying) == 2:
        outer, inner = of_classes
        # A few names that come again in each folder are what classes usually are.
        if len(names[inner]) < len(names[outer]):
            of_classes = [inner]
    readings = []
    for label in of_classes:
        others = [n for n in (*of_clients, *varying) if n != label]
        readings.append({label: "class"} | dict.fromkeys(others[:1], "client"))
    return readings


def _levels_of(roles: Sequence[str]) -> dict[str, int]:
    return {part: n for n, role in enumerate(roles) for part in role.split("+")}


def _names_at(paths: Sequence[Levels], level: int) -> set[str]:
    return {path[level] for path in paths if level < len(path)}


def _splits_at(paths: Sequence[Levels], level: int) -> set[str | None]:
    return {split_names.parse(name)[0] for name in _names_at(paths, level)}
