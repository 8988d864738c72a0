"""Tells which levels of a folder name its splits, its clients and its classes.

For `scans/north/Train/benign/1.png`, the levels are `north`, `Train` and `benign`, and
their roles are `client/split/class`. That is also how --layout gives them.
"""

import dataclasses
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from tffrun import errors
from tffrun.records import split_names
from tffrun.records.options import ReadOptions
from tffrun.records.records import listing
from tffrun.records.split_names import TRAIN

ROLES = ("split", "client", "class", "*")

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
    plain = "client" if of_clients else "split/class"
    if given := options.layout or (None if options.finds_layout else plain):
        roles = given.split("/")
        if "split" in roles and not _has_splits(paths, roles.index("split")):
            roles.remove("split")  # As for the test folder alone.
        if found := _meanings(paths, roles, of_clients):
            return found
        if options.layout and not options.schema:
            raise errors.Error(
                f"--layout={given} has {len(roles)} levels, but {folder} has paths "
                f"such as {'/'.join(paths[0])!r}."
            )
    readings = _readings(paths, options, of_clients)
    if len(readings) > 1:
        shown = [
            f"  --layout={'/'.join(roles)}  {_summary(paths, roles, of_clients)}"
            for roles in readings
        ]
        raise errors.Error(
            "\n".join([f"{folder} can be read in several ways. Choose one:", *shown])
        )
    (roles,) = readings
    if len(roles) > 1 + ("split" in roles):
        said = f"--layout={'/'.join(roles)}: {_summary(paths, roles, of_clients)}"
        options.notes.say("layout", folder, f"{folder} is read as {said}")
    return _meanings(paths, roles, of_clients)


def _readings(
    paths: Sequence[Levels], options: ReadOptions, of_clients: bool
) -> list[list[str]]:
    """Returns the roles of the levels, in each way that the names allow."""
    depths = [len(path) for path in paths]
    depth = min(depths) if of_clients else min(filter(None, depths), default=0)
    for level in range(max(depths)):
        if _is_split_level(paths, level, is_last=level == max(depths) - 1):
            marked = [p for p in paths if p[level:] and split_names.parse(p[level])[0]]
            rests = [(*p[:level], _rest(p[level]), *p[level + 1 :]) for p in marked]
            found = _roles(rests, options, of_clients, is_whole=False)
            for roles in found:
                roles[level] = (
                    "split" if roles[level] == "*" else f"split+{roles[level]}"
                )
            return found
    found = _roles(
        [p for p in paths if len(p) >= depth], options, of_clients, is_whole=True
    )
    for level in range(depth):
        # With no `train` beside it, `test` may be a split, a class or a client.
        names = {path[level] for path in paths if path[level:]}
        parsed = {name: split_names.parse(name) for name in names}
        held_out = {
            name
            for name, (split, rest) in parsed.items()
            if split not in (None, TRAIN) and rest in ("", *names)
        }
        if held_out and len(names - held_out) > (0 if of_clients else 1):
            roles = [*found[0]]
            roles[level] = f"split+{roles[level]}"
            return [*found, roles]
    return found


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
    names = [{p[level] for p in paths if len(p) >= depth} for level in range(depth)]
    # A level with one name says nothing, and nor does a client's only file.
    sizes = [len({p[:n] for p in paths if len(p) >= depth}) for n in range(depth + 1)]
    telling = [
        level
        for level in range(depth)
        if (sizes[level + 1] > sizes[level] if of_clients else len(names[level]) > 1)
        and not all(map(_SHARD.fullmatch, names[level]))
    ]
    known = [n for n in range(depth) if names[n] <= {*options.classes}]
    if not telling and not of_clients:
        telling = [level for level in range(depth) if names[level] != {""}][-1:]

    def roles(client: int | None, label: int | None) -> list[str]:
        return [{client: "client", label: "class"}.get(n, "*") for n in range(depth)]

    if of_clients and options.client_column:
        return [roles(None, None)]
    if of_clients:
        alone = 0 if is_whole and len(set(paths)) == 1 else None
        choices = [n for n in telling if all(map(_CLIENT_WORD.search, names[n]))]
        choices = choices if len(choices) == 1 else telling
        return [roles(level, None) for level in choices] or [roles(alone, None)]
    clients = [n for n in telling if all(map(_CLIENT_WORD.search, names[n]))]
    labels = known[-1:] or [n for n in telling if n not in clients] or telling
    if len(labels) == len(telling) == 2:
        outer, inner = labels
        # A few names that come again in each folder are what classes usually are.
        if len(names[inner]) < len(names[outer]):
            labels = [inner]
    return [
        roles(next((n for n in [*clients, *telling] if n != label), None), label)
        for label in labels
    ] or [roles(None, None)]


def _meanings(
    paths: Sequence[Levels], roles: Sequence[str], of_clients: bool
) -> dict[Levels, Meaning]:
    at = {part: n for n, role in enumerate(roles) for part in role.split("+")}
    has_train = "split" in at and _has_splits(paths, at["split"])
    found = {}
    for path in paths:
        if len(path) < len(roles) or (of_clients and len(path) > len(roles)):
            continue
        names, split = [unicodedata.normalize("NFC", name) for name in path], TRAIN
        if "split" in at:
            marked, names[at["split"]] = split_names.parse(names[at["split"]])
            if not marked and has_train:
                continue
            split = marked or TRAIN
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
    return " and ".join(said) + "."


def _has_splits(paths: Sequence[Levels], level: int) -> bool:
    return any(p[level:] and split_names.parse(p[level])[0] == TRAIN for p in paths)


def _rest(name: str) -> str:
    return split_names.parse(name)[1]
