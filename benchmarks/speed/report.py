"""Turns measurements into medians, ratios and tables."""

import collections
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import tabulate

from benchmarks.speed.job import Measurement

Table = Mapping[str, Mapping[str, float]]
"""A figure for each entry, and within it for each workload."""

_STOCK_LOOPS = ("stock", "stock_iterator")


def warm_seconds(run: Measurement) -> float:
    """The making of the cohort's datasets counts."""
    return statistics.median(r.seconds + r.making_seconds for r in run.rounds[1:])


def whole_seconds(run: Measurement) -> float:
    return sum(r.seconds for r in run.rounds)


def medians(
    runs: Sequence[Measurement], way: str, figure: Callable[[Measurement], float]
) -> Table:
    """Returns the median of `figure` over the repeats."""
    samples = collections.defaultdict(lambda: collections.defaultdict(list))
    for run in runs:
        # Stock has no handles, so its script keeps the plain datasets.
        is_plain = way == "handles" and run.entry in _STOCK_LOOPS
        if run.way == ("fresh" if is_plain else way):
            samples[run.entry][run.workload].append(figure(run))
    return {
        entry: {workload: statistics.median(values) for workload, values in row.items()}
        for entry, row in samples.items()
    }


def speedups(seconds: Table) -> Table:
    """Returns how many times faster tffrun is than each of the others."""
    if "tffrun" not in seconds:
        return {}
    ours = seconds["tffrun"]
    others = {entry: row for entry, row in seconds.items() if entry != "tffrun"}
    if all(loop in seconds for loop in _STOCK_LOOPS):
        better = {w: min(seconds[loop][w] for loop in _STOCK_LOOPS) for w in ours}
        others = {"stock's better loop": better, **others}
    return {
        entry: {workload: seconds / ours[workload] for workload, seconds in row.items()}
        for entry, row in others.items()
    }


def tables(runs: Sequence[Measurement], ways: Sequence[str]) -> Iterator[str]:
    """Yields the report, a Markdown table at a time. `ways` is in the order run."""

    def timing(title: str, seconds: Table) -> Iterator[str]:
        yield _format(title, seconds, "{:.3f}")
        if ratios := speedups(seconds):
            yield _format("Speed-up of tffrun over each:", ratios, "{:.2f}")

    # Only the way that ran first met a runtime that had not seen the computation.
    first = medians(runs, ways[0], lambda run: run.rounds[0].seconds)
    yield from timing(f"Seconds for the first round, {ways[0]} cohorts:", first)
    whole = medians(runs, ways[0], whole_seconds)
    yield from timing(f"Seconds for all rounds, {ways[0]} cohorts:", whole)
    for way in ways:
        title = f"Seconds a warm round, {way} cohorts"
        yield from timing(f"{title}:", medians(runs, way, warm_seconds))
        losses = medians(runs, way, lambda run: run.rounds[-1].loss)
        title = f"Training loss in the last round, {way} cohorts:"
        yield _format(title, losses, "{:.4f}", with_mean=False)


def _format(title: str, table: Table, style: str, *, with_mean: bool = True) -> str:
    columns = list(max(table.values(), key=len, default=()))
    if with_mean:  # Of the rows that have every workload.
        table = {
            entry: {**row, "geomean": statistics.geometric_mean(row.values())}
            if len(row) == len(columns)
            else row
            for entry, row in table.items()
        }
        columns.append("geomean")
    rows = [
        [entry, *(style.format(row[name]) if name in row else "" for name in columns)]
        for entry, row in table.items()
    ]
    text = tabulate.tabulate(
        rows,
        ["", *columns],
        "pipe",
        disable_numparse=True,
        colglobalalign="right",
        colalign=["left"] if rows else None,
    )
    return f"{title}\n\n{text}"
