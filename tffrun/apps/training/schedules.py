"""How the clients' learning rate changes from round to round."""

import math
import re
from typing import Any

FORMS = (
    "constant, exponential[:FACTOR], step[:ROUNDS[:FACTOR]] or cosine[:ROUNDS], "
    "with a FACTOR above 0 and at most 1"
)

_ROUNDS, _FACTOR = r":[1-9]\d{0,7}", r":(1(\.0*)?|0?\.\d*[1-9]\d*)"
_SCHEDULE = re.compile(
    f"constant|exponential({_FACTOR})?|step({_ROUNDS}({_FACTOR})?)?|cosine({_ROUNDS})?"
)


def is_valid(schedule: Any) -> bool:
    return isinstance(schedule, str) and bool(_SCHEDULE.fullmatch(schedule))


def completed(schedule: str, rounds: int) -> str:
    """With all its numbers, so that a run stores what it was trained with."""
    kind, *given = schedule.split(":")
    defaults: dict[str, list[float]] = {
        "constant": [],
        "exponential": [0.99],
        "step": [math.ceil(rounds / 3), 0.1],
        "cosine": [rounds],
    }
    return ":".join(map(str, [kind, *given, *defaults[kind][len(given) :]]))


def share(schedule: str | None, warmup_rounds: int, round_: int) -> float:
    """Of the full rate, in a round counted from 1. Decay follows the warm-up."""
    if round_ <= warmup_rounds:
        return round_ / warmup_rounds
    if schedule in (None, "constant"):
        return 1.0
    kind, *texts = str(schedule).split(":")
    numbers, done = list(map(float, texts)), round_ - warmup_rounds - 1
    if kind == "cosine":
        length = max(numbers[0] - warmup_rounds, 1)
        return (1 + math.cos(math.pi * min(done / length, 1))) / 2
    return numbers[-1] ** (done // numbers[0] if kind == "step" else done)


def last_round(schedule: str | None) -> float:
    """After it, the rate is 0."""
    kind, _, rounds = str(schedule).partition(":")
    return int(rounds) if kind == "cosine" and rounds else math.inf
