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
from typing import Any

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
    roles = _given_roles(folder, list(own), options, of_clients)
    roles = roles or _found_roles(folder, list(own), options, of_clients)
    return {own[p]: m for p, m in _meanings(list(own), roles, of_clients).items()}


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


def _given_roles(
    folder: Path, paths: Sequence[Levels], options: ReadOptions, of_clients: bool
) -> list[str] | None:
    """A run's --layout need not fit its other data, such as the test folder alone."""
    has_train = any(path[1:] and path[0].lower() == TRAIN for path in paths)
    plain = "client" if of_clients else "split/class" if has_train else "class"
    if not (given := options.layout or (None if options.finds_layout else plain)):
        return None
    roles, must_fit = given.split("/"), options.layout and not options.schema
    for level, role in enumerate(roles):
        names = sorted({path[level] for path in paths if path[level:]})
        is_marked = any(split_names.parse(name)[0] for name in names)
        if must_fit and "split" in role and not is_marked:
            raise errors.Error(
                f"--layout={given} needs names such as train and test, but that level "
                f"of {folder} has {listing(names, 4) or 'none'}. See --eval_data."
            )
    if "split" in roles and not _has_splits(paths, roles.index("split")):
        roles.remove("split")
    if _meanings(paths, roles, of_clients):
        return roles
    if must_fit:
        raise errors.Error(
            f"--layout={given} has {given.count('/') + 1} levels, but {folder} has "
            f"paths such as {'/'.join(paths[0])!r}."
        )
    return None


def _found_roles(
    folder: Path, paths: Sequence[Levels], options: ReadOptions, of_clients: bool
) -> list[str]:
    readings = {
        "/".join(roles): _summary(paths, roles, of_clients)
        for roles in _readings(paths, options, of_clients)
    }
    if len(readings) > 1:
        raise ambiguous(folder, readings)
    ((layout, summary),) = readings.items()
    roles = layout.split("/") if layout else []
    if lost := _lost_clients(paths, roles, of_clients):
        raise errors.Error(
            f"{folder.joinpath(*lost[0])} is in no split, unlike the other clients' "
            f"records. Put train in its name, or give --layout={layout} to skip it."
        )
    if len(roles) > 1 + ("split" in roles):
        said = f"{folder} is read as --layout={layout}: {summary}"
        options.notes.say("layout", folder, said)
    return roles


def _lost_clients(
    paths: Sequence[Levels], roles: Sequence[str], of_clients: bool
) -> list[Levels]:
    """Returns the paths of clients of which the reading would leave nothing."""
    at = _levels_of(roles)
    if "client" not in at or at["client"] > at.get("split", -1):
        return []
    kept = _meanings(paths, roles, of_clients)
    clients = {path[: at["client"] + 1] for path in kept}
    return [
        path
        for path in paths
        if len(path) > at["client"] + (of_clients and at["client"] < at["split"])
        and path[: at["client"] + 1] not in clients
    ]


def _readings(
    paths: Sequence[Levels], options: ReadOptions, of_clients: bool
) -> list[list[str]]:
    """Returns the roles of the levels, in each way that the names allow."""
    depths = [len(path) for path in paths]
    depth = min(depths) if of_clients else min(filter(None, depths), default=0)
    for level in range(max(depths)):
        if _is_split_level(paths, level, is_last=level == max(depths) - 1):
            trained = [path for path in paths if _has_splits([path], level)]
            rests = [(*p[:level], _rest(p[level]), *p[level + 1 :]) for p in trained]
            found = _roles(rests, options, of_clients, is_whole=False)
            return [_with_split(roles, level) for roles in found]
    deep = [path for path in paths if len(path) >= depth]
    found = _roles(deep, options, of_clients, is_whole=True)
    for level in range(depth):
        if _may_be_split_level({path[level] for path in deep}, of_clients):
            return [*found, _with_split(found[0], level)]
    return found


def _with_split(roles: list[str], level: int) -> list[str]:
    role = "split" if roles[level] == "*" else f"split+{roles[level]}"
    return [*roles[:level], role, *roles[level + 1 :]]


def _may_be_split_level(names: set[str], of_clients: bool) -> bool:
    """Without its twin beside it, `test` may be a split, a class or a client."""
    parsed = [split_names.parse(name) for name in names]
    others = sum(split is None for split, _ in parsed)
    if of_clients:
        return 0 < others < len(names)
    # As classes, `train` and `blood_test` are nothing to ask about.
    is_bare = (s not in (None, TRAIN) and rest in ("", *names) for s, rest in parsed)
    return others > 1 and any(is_bare)


def _is_split_level(paths: Sequence[Levels], level: int, *, is_last: bool) -> bool:
    names = {path[level] for path in paths if path[level:]}
    parsed = [split_names.parse(name) for name in names]
    trained = {rest for split, rest in parsed if split == TRAIN}
    held_out = {rest for split, rest in parsed if split not in (None, TRAIN)}
    if trained and all(split for split, _ in parsed):
        return True
    # `train` can also be a class, beside `car` and `ship`.
    return bool(trained & held_out) or ("" in trained and not is_last)


def _roles(
    paths: Sequence[Levels], options: ReadOptions, of_clients: bool, *, is_whole: bool
) -> list[list[str]]:
    """Returns the possible roles of the levels that name no split.

    Args:
        is_whole: Whether the data has no splits. Only then is a lone table a client.
    """
    depth = min(map(len, paths))
    if not of_clients:  # Files may lie loose beside the folders.
        depth = min((len(path) for path in paths if path and path[-1]), default=depth)
    paths = [path for path in paths if len(path) >= depth]
    names = [{path[level] for path in paths} for level in range(depth)]
    if of_clients:
        clients = [] if options.client_column else _client_levels(paths, names)
        is_lone = is_whole and len(set(paths)) == 1 and not options.client_column
        if is_lone and not _SHARD.fullmatch(paths[0][-1]):
            clients = [0]
        pairs: list[Any] = [(level, None) for level in clients]
    else:
        pairs = _client_and_class_levels(names, options.classes)
    return [
        [{client: "client", label: "class"}.get(level, "*") for level in range(depth)]
        for client, label in pairs or [(None, None)]
    ]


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
) -> list[Any]:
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
    return [
        (next((n for n in [*of_clients, *varying] if n != label), None), label)
        for label in of_classes
    ]


def _levels_of(roles: Sequence[str]) -> dict[str, int]:
    return {part: n for n, role in enumerate(roles) for part in role.split("+")}


def _meanings(
    paths: Sequence[Levels], roles: Sequence[str], of_clients: bool
) -> dict[Levels, Meaning]:
    at = _levels_of(roles)
    has_train = "split" in at and _has_splits(paths, at["split"])
    found = {}
    for path in paths:
        names, split = [unicodedata.normalize("NFC", name) for name in path], TRAIN
        if at.get("split", len(path)) < len(path):
            marked, names[at["split"]] = split_names.parse(names[at["split"]])
            if not marked and has_train:
                continue
            split = marked or TRAIN
        # A held-out table needs no client, as with test.csv beside train/north.csv.
        fits = len(path) == len(roles) or split != TRAIN
        if not (fits if of_clients else len(path) >= len(roles)):
            continue
        names += [""] * len(roles)
        client, label = (names[at[r]] if r in at else None for r in ("client", "class"))
        found[path] = Meaning(split, client or None, label)
    return found


def _summary(paths: Sequence[Levels], roles: Sequence[str], of_clients: bool) -> str:
    found = _meanings(paths, roles, of_clients).values()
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


def _has_splits(paths: Sequence[Levels], level: int) -> bool:
    return any(p[level:] and split_names.parse(p[level])[0] == TRAIN for p in paths)


def _rest(name: str) -> str:
    return split_names.parse(name)[1]
