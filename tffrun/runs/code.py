"""Says whether the user's code is still that of a stored run or search.

A run's digests have `model`, which covers the shapes of the weights and a file's
content. For the user's own code they also have those of `modeling/digests.py`.
"""

import functools
import logging
import math
from collections.abc import Mapping

_warn_once = functools.cache(logging.getLogger(__name__).warning)

VERSIONS, FIRST_WEIGHTS = "versions", "first_weights"
# Each digest of traced ops, and what a difference in it means.
OPS = {
    "inference": "the content of --model has changed",
    "step": "--model or its loss computes something else in training",
    "algorithm": "--algorithm or --aggregator computes something else",
}
NAMES = (VERSIONS, FIRST_WEIGHTS, *OPS)


def changes(stored: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the first difference, as each digest also covers those before it."""
    found = [OPS[n] for n in OPS if n in stored and n in now and stored[n] != now[n]]
    if not have_same_weights(stored, now):
        found.append(
            "--model starts from other weights (keras.utils.set_random_seed makes "
            "those of a new model object repeat)"
        )
    if found and (upgraded := _upgraded(stored[VERSIONS], now[VERSIONS])):
        _warn_once(
            "Your code gives other ops or first weights than the folder has stored. "
            "That may be due to %s, so it goes on. If you have edited the code, use "
            "another --out.",
            upgraded,
        )
        return []
    return found[:1]


def have_same_weights(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Allows for another host's rounding. See `digests.of_weights`."""
    if FIRST_WEIGHTS not in one or FIRST_WEIGHTS not in other:
        return True
    ours, theirs = ([*map(float, each[FIRST_WEIGHTS].split())] for each in (one, other))
    return not math.dist(ours, theirs) > 1e-6 * ours[0]


def _upgraded(stored: str, now: str) -> str:
    """Lists the libraries that have another version now."""
    then, today = (dict(map(str.split, each.split(", "))) for each in (stored, now))
    return ", ".join(f"{n} {v}" for n, v in today.items() if then.get(n, v) != v)
