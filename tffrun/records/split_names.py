"""The names that people give to the training part of data and to held-out parts."""

import collections
import re
from collections.abc import Collection, Iterable

from tffrun.records.options import ReadOptions
from tffrun.records.records import listing

TRAIN = "train"

# Of several held-out splits, the first of these is used.
_SPELLINGS = {
    TRAIN: "train(?:ing)?|(?-i:(?<=[a-z])Tr)",
    "test": "test(?:ing)?|t10k|(?-i:(?<=[a-z])Ts)",
    "holdout": "h[eo]ld[-_ ]?out",
    "validation": "val(?:id(?:ation|ate)?)?|dev",
    "evaluation": "eval(?:uation)?",
}
_WORD = "|".join(f"(?P<{split}>{pattern})" for split, pattern in _SPELLINGS.items())
_ANYWHERE = re.compile(_WORD, re.IGNORECASE)
_MARK = re.compile(
    rf"(?:^|[-_. =]+|(?-i:(?<=[a-z])(?=[A-Z])))(?:{_WORD})(?:[-_ ]?(?:set|data))?"
    r"(?:$|[-_. ]+|(?=\d))",
    re.IGNORECASE,
)


def parse(name: str) -> tuple[str | None, str]:
    """Returns the split that a name marks, if any, and the rest of the name.

    For example, "X_Test" gives ("test", "X") and "north" gives (None, "north").
    """
    if not (marks := list(_MARK.finditer(name))):
        return None, name
    mark = marks[-1]
    rest = filter(None, [name[: mark.start()], name[mark.end() :]])
    return mark.lastgroup, "_".join(rest)


def set_off(names: Iterable[str]) -> dict[str, str]:
    """Respells names in which only a twin shows a split's word, so that it parses.

    Beside "datatraining", "datatest" becomes "data_test". "latest" has no twin.
    """
    twins = collections.defaultdict(list)
    for name in names:
        if word := _ANYWHERE.search(name):
            before, after = name[: word.start()], name[word.end() :]
            twins[before.casefold(), after.rstrip("0123456789").casefold()].append(word)
    return {
        word.string: _ANYWHERE.sub(r"_\g<0>_", word.string, count=1).strip("_")
        for words in twins.values()
        if {word.lastgroup for word in words} > {TRAIN}
        for word in words
        if not parse(word.string)[0]
    }


def used(splits: Collection[str | None], options: ReadOptions, where: object) -> list:
    """Returns the training split and one held-out split, and names any others."""
    found = [split for split in _SPELLINGS if split in splits]
    chosen, others = found[:2], found[2:]
    if others:
        said = f"the {chosen[-1]} split is held out, and {listing(others)} is not used"
        options.notes.say("splits", str(where), f"{where}: {said}.")
    return chosen
