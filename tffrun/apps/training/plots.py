"""A run's pictures: its curves, and how a score is spread over the clients."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tffrun.runs import atomic
from tffrun.runs.checkpoints import Row


def curves(path: Path, history: list[Row], measures: Sequence[str]) -> None:
    from matplotlib import figure, ticker

    across = 2 if len(measures) in (2, 4) else 3
    down = math.ceil(len(measures) / across)
    canvas = figure.Figure(figsize=(5 * across, 4 * down), layout="constrained")
    for place, measure in enumerate(measures, 1):
        axes = canvas.add_subplot(down, across, place)
        parts = [("train", "clients, while training", "C0"), ("eval", "held out", "C1")]
        for part, label, colour in parts:
            name = f"{part}_{measure}"
            points = {row["round"]: row[name] for row in history if name in row}
            if points:
                style = ".-" if len(points) <= 50 else "-"
                axes.plot(
                    list(points), list(points.values()), style, c=colour, label=label
                )
        axes.set(xlabel="round", ylabel=measure)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    _save(canvas, path)


def spread(path: Path, scores: Mapping[str, Sequence[float]], measure: str) -> None:
    """Each line has the clients from the lowest score to the highest."""
    from matplotlib import figure, ticker

    canvas = figure.Figure(figsize=(6, 4), layout="constrained")
    axes = canvas.add_subplot()
    for (label, values), style in zip(scores.items(), ["-", "--"], strict=False):
        edges = np.linspace(0, 1, len(values) + 1)
        axes.plot(
            edges,
            np.sort([min(values), *values]),
            style,
            drawstyle="steps-pre",
            label=label,
        )
    axes.set(
        xlabel=f"clients, from the lowest {measure} to the highest", ylabel=measure
    )
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    _save(canvas, path)


def _save(canvas: Any, path: Path) -> None:
    for axes in canvas.axes:
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    with atomic.replacing(path) as draft:
        canvas.savefig(draft, dpi=120)
