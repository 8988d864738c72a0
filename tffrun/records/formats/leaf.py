"""Reads the JSON files of LEAF, the benchmark for federated settings."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.records import limits, sheets
from tffrun.records.formats import examples, file_bytes
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.records import listing
from tffrun.records.sheets import Sheet

_log = logging.getLogger(__name__)

_TWEET_FIELDS = 5  # In Sent140: the id, date, query, user and text.
_BYTES_A_CHARACTER = 3  # While it is parsed.


def deliver(paths: Sequence[Path], options: ReadOptions) -> Sheet:
    """Takes the files of one split."""
    parts = [sheet for path in paths for sheet in _clients(path, options)]
    if not parts:
        raise errors.Error(f"{paths[0]} holds no records.")
    return sheets.joined(parts, paths[0], as_one=True)


def _clients(path: Path, options: ReadOptions) -> Iterator[Sheet]:
    users, data = _parsed(path, options)
    for user in dict.fromkeys(map(str, users)):
        where = f"{path}, client {user!r}"
        x, y = _arrays(data.pop(user, None), where)
        if len(x) or len(y):
            arrays = {"x": examples.as_images(x, options.image_size), "y": y}
            yield sheets.of_arrays(arrays, options, where).owned_by(user)
    if data:
        unlisted = listing(data)
        _log.warning("%s: left out %s, which 'users' does not list.", path, unlisted)


def _parsed(path: Path, options: ReadOptions) -> tuple[list[Any], dict[str, Any]]:
    """Returns the file's `users` and `user_data`."""
    size = path.stat().st_size * _BYTES_A_CHARACTER
    limits.check_memory(size, path, "Split it into several files.")
    text = file_bytes.decode(path, options)[0]
    try:
        content = json.loads(text, object_hook=_packed)
    except (ValueError, RecursionError) as error:
        raise errors.Error(f"{path} is not valid JSON: {error}. {WAY_IN}") from None
    match content:
        case {"users": list(users), "user_data": dict(data)}:
            return users, data
    raise errors.Error(
        f"{path} is not LEAF's JSON, which is an object with 'users' and 'user_data'. "
        f"{WAY_IN}"
    )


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


def _arrays(entry: Any, where: str) -> tuple[np.ndarray, np.ndarray]:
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
    return entry["x"], entry["y"]
