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
    if not (VERSIONS in stored and VERSIONS in now):
        return []
    if stored[VERSIONS] != now[VERSIONS]:
        _warn_once(
            "The run was stored with %s, and this is %s. So only the shapes of its "
            "model's weights can be compared, and an edit to its code goes unnoticed.",
            *(stored[VERSIONS], now[VERSIONS]),
        )
        return []
    for name in (name for name in OPS if name in stored and name in now):
        if stored[name] != now[name]:
            return [OPS[name]]
    if not have_same_weights(stored, now):
        return [
            "--model starts from other weights (keras.utils.set_random_seed makes "
            "those of a new model object repeat)"
        ]
    return []


def have_same_weights(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Allows for another host's rounding. See `digests.of_weights`."""
    if FIRST_WEIGHTS not in one or FIRST_WEIGHTS not in other:
        return True
    ours, theirs = ([*map(float, each[FIRST_WEIGHTS].split())] for each in (one, other))
    return not math.dist(ours, theirs) > 1e-6 * ours[0]
