"""A row for each group: as text to read, and as comparison.csv to compute with."""

from collections.abc import Sequence
from typing import Any

import tabulate

from tffrun.apps.comparing import groups
from tffrun.apps.comparing.figures import Figures, in_order
from tffrun.apps.tuning.seeds import Spread


def as_text(every: Sequence[Figures], metric: str, target: float | None) -> str:
    """Shows training metrics only if `metric` is one, or a group has no other."""
    shows_training = metric.startswith("train_") or not all(
        any(name.startswith("eval_") for name in each.final) for each in every
    )
    names = [n for n in _metrics(every) if shows_training or not n.startswith("train_")]
    header = [*every[0].group.settings, "runs", "last round", *names]
    if target is not None:
        header.append(f"rounds to {metric} {groups.text(target)}")
    rows = []
    for each in every:
        ends = [run.last_round for run in each.counted]
        row = [_printable(groups.text(v)) for v in each.group.settings.values()]
        row.append(each.count)
        row.append(" to ".join(map(str, sorted({min(ends), max(ends)}))))
        row += [_spread_text(each.final.get(name)) for name in names]
        if target is not None:
            row.append(_target_text(each.rounds_to(metric, target), len(ends)))
        rows.append(row)
    return tabulate.tabulate(rows, header, disable_numparse=True)


def rows(
    every: Sequence[Figures], metric: str, target: float | None
) -> list[dict[str, Any]]:
    found = []
    for each in every:
        ends = [run.last_round for run in each.counted]
        row: dict[str, Any] = {
            name: groups.text(value) if isinstance(value, list) else value
            for name, value in each.group.settings.items()
        }
        row["runs"] = len(each.counted)
        row["runs_left_out"] = len(each.group.runs) - len(each.counted)
        row |= {"last_round_min": min(ends), "last_round_max": max(ends)}
        for name in _metrics(every):
            row |= _spread_cells(name, each.final.get(name))
        if target is not None:
            rounds = each.rounds_to(metric, target)
            row |= {"target_metric": metric, "target": target}
            spread = Spread.of(rounds) if rounds else None
            row |= _spread_cells("rounds_to_target", spread)
            row["never_reached"] = None if rounds is None else len(ends) - len(rounds)
        row["folders"] = "; ".join(str(run.path) for run in each.counted)
        found.append(row)
    return found


def _metrics(every: Sequence[Figures]) -> list[str]:
    return in_order(name for each in every for name in each.final)


def _printable(text: str) -> str:
    """A line break or a terminal's escape in a setting must not act as one."""
    return text if text.isprintable() else repr(text)


def _spread_text(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    mean = _rounded(spread.mean, 4)
    if spread.deviation is None:
        return mean
    return f"{mean} ± {_rounded(spread.deviation, 2)}"


def _rounded(value: float, digits: int) -> str:
    """Without the exponent that 120 would get at two digits."""
    return f"{float(f'{value:.{digits}g}'):g}"


def _target_text(rounds: list[int] | None, runs: int) -> str:
    if rounds is None:
        return "-"
    if not rounds:
        return f"never ({runs} of {runs})"
    never = f" ({runs - len(rounds)} of {runs} never)" if len(rounds) < runs else ""
    return _spread_text(Spread.of(rounds)) + never


def _spread_cells(name: str, spread: Spread | None) -> dict[str, float | None]:
    mean, deviation = (spread.mean, spread.deviation) if spread else (None, None)
    return {f"{name}_mean": mean, f"{name}_std": deviation}
