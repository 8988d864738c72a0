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
    if not (parts := list(_clients(paths, options))):
        raise errors.Error(f"{paths[0]} holds no records.")
    return sheets.joined(parts, paths[0], as_one=True)


def _clients(paths: Sequence[Path], options: ReadOptions) -> Iterator[Sheet]:
    for path in paths:
        match _parsed(path, options):
            case {"users": list(users), "user_data": dict(data)}:
                for user in dict.fromkeys(map(str, users)):
                    where = f"{path}, client {user!r}"
                    if arrays := _arrays(data.pop(user, None), options, where):
                        yield sheets.of_arrays(arrays, options, where).owned_by(user)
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


def _parsed(path: Path, options: ReadOptions) -> Any:
    size = path.stat().st_size * _BYTES_A_CHARACTER
    limits.check_memory(size, path, "Split it into several files.")
    text = file_bytes.read_text(path, options)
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


def _arrays(entry: Any, options: ReadOptions, where: str) -> dict[str, np.ndarray]:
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
    return {"x": examples.as_images(entry["x"], options.image_size), "y": entry["y"]}
