"""Reads the JSON files of LEAF, the benchmark for federated settings."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.apps.data import by_client, decoding, limits, sheets
from tffrun.apps.data.records import WAY_IN, Columns, ReadOptions, Source, listing

_log = logging.getLogger(__name__)

_TWEET_FIELDS = 5  # In Sent140: the id, date, query, user and text.
_BYTES_A_CHARACTER = 3  # While it is parsed.


def is_json(path: Path) -> bool:
    return sheets.unpacked(path).suffix.lower() == ".json"


def read(splits: Sequence[Sequence[Path]], options: ReadOptions) -> Source:
    """Takes the training files, and any test files."""
    return Source(
        *(
            by_client.gathered(_clients(paths, options), options, paths[0])
            for paths in splits
        )
    )


def _clients(
    paths: Sequence[Path], options: ReadOptions
) -> Iterator[tuple[Path, str, Columns]]:
    for path in paths:
        match _parsed(path):
            case {"users": list(users), "user_data": dict(data)}:
                for user in dict.fromkeys(map(str, users)):
                    where = f"{path}, client {user!r}"
                    yield path, user, _columns(data.pop(user, None), options, where)
                if data:
                    _log.warning(
                        "%s: left out %s, which 'users' does not list.",
                        path,
                        listing(data),
                    )
            case _:
                raise errors.Error(
                    f"{path} is not LEAF's JSON, which is an object with 'users' and "
                    f"'user_data'. {WAY_IN}"
                )


def _parsed(path: Path) -> Any:
    size = path.stat().st_size * _BYTES_A_CHARACTER
    limits.check_memory(size, path, "Split it into several files.")
    with decoding.opened(path, "JSON") as file:
        text = file.read()
    try:
        return json.loads(text, object_hook=_packed)
    except (ValueError, RecursionError) as error:
        raise errors.Error(f"{path} is not valid JSON: {error}. {WAY_IN}") from None


def _packed(entry: dict[str, Any]) -> dict[str, Any]:
    """Makes arrays as soon as a client is parsed, since lists take far more memory."""
    for name in "xy":
        if isinstance(entry.get(name), list):
            entry[name] = _array(entry[name], name)
    return entry


def _array(values: list[Any], name: str) -> np.ndarray | None:
    """Returns None unless the values are text, or numbers of one shape."""
    try:
        cells = np.array(values, object)
    except (ValueError, RuntimeError):
        return None
    kinds = set(map(type, cells.ravel().tolist()))
    if kinds == {str}:
        is_tweet = name == "x" and cells.shape[1:] == (_TWEET_FIELDS,)
        return cells[:, -1].copy() if is_tweet else cells
    if not kinds <= {int, float, bool, type(None)}:
        return None
    try:
        return cells.astype(np.int64 if kinds <= {int, bool} else np.float64)
    except OverflowError:
        return None


def _columns(entry: Any, options: ReadOptions, where: str) -> Columns:
    if not isinstance(entry, dict) or not entry.keys() >= {"x", "y"}:
        raise errors.Error(
            f"{where} is in 'users', but has no 'x' and 'y' in 'user_data'. {WAY_IN}"
        )
    for name in "xy":
        if not isinstance(entry[name], np.ndarray):
            raise errors.Error(
                f"{where}: {name!r} is not a list of texts, of numbers, or of arrays "
                f"of one shape. {WAY_IN}"
            )
    if not len(entry["x"]) and not len(entry["y"]):
        return {}
    return {"x": by_client.as_images(entry["x"], options.image_size), "y": entry["y"]}
