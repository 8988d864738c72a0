"""Each group's mean curve, with a band of one deviation to either side."""

import logging
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import figure, style, ticker

from tffrun.apps.comparing import groups
from tffrun.apps.comparing.figures import Figures
from tffrun.modeling import metric_names
from tffrun.runs import atomic

# Okabe and Ito's palette for colour-blind readers, without its faint yellow.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#000000", "#D55E00", "#56B4E9", "#CC79A7")
_DASHES = ("-", "--", "-.", ":")
# A shape of its own tells a curve from the others in grey, so these limit the curves.
_MARKERS = "os^DvPX*<>"
_STYLE = {"text.parse_math": False, "font.size": 11}
_ACRONYMS = ("auc", "pr_auc", "mae", "rmse", "f1")
_TITLES = {"r2": "R²", "top5": "top-5 accuracy"}

_log = logging.getLogger(__name__)


def save(
    path: Path, every: Sequence[Figures], metric: str, target: float | None
) -> None:
    with style.context(["default", _STYLE]), atomic.replacing(path) as draft:
        draw(every, metric, target).savefig(draft, dpi=300, bbox_inches="tight")


def draw(every: Sequence[Figures], metric: str, target: float | None) -> Any:
    shown = _best([each for each in every if metric in each.final], metric)
    canvas = figure.Figure(figsize=(6.4, 4))
    axes = canvas.subplots()
    lines = [_draw_curve(axes, each, metric, at) for at, each in enumerate(shown)]
    # One curve among several groups is still named by what sets it apart.
    named = shown if len(shown) > 1 else every
    names = groups.labels([each.group for each in named])
    labels = [
        textwrap.fill(f"{name} (n={each.count})", 70)
        for name, each in zip(names, named, strict=True)
        if any(each is one for one in shown)
    ]
    if target is not None:
        lines.append(axes.axhline(target, color="0.45", linewidth=0.8, zorder=1))
        labels.append(f"target, {groups.text(target)}")
    axes.set(xlabel="Round", ylabel=_title(metric), xlim=(0, None))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    has_bands = any(len(each.counted) > 1 for each in shown)
    axes.legend(
        lines,
        labels,
        title="Mean ± standard deviation over seeds" if has_bands else None,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.15),  # Below the axes, where it hides no curve.
        ncols=2 if max(map(len, labels)) <= 30 else 1,
        frameon=False,
        handlelength=3.5,
        fontsize=10,
        title_fontsize=10,
    )
    return canvas


def _draw_curve(axes: Any, each: Figures, metric: str, number: int) -> Any:
    curve, colour = each.curve(metric), _COLOURS[number % len(_COLOURS)]
    if len(each.counted) > 1:
        low, high = (
            [point.mean + sign * (point.deviation or 0) for point in curve.values()]
            for sign in (-1, 1)
        )
        if len(curve) == 1:  # A band over one round has no width.
            axes.vlines(list(curve), low, high, color=colour)
        axes.fill_between(list(curve), low, high, color=colour, alpha=0.18, linewidth=0)
    step = max(len(curve) // 8, 1)
    (line,) = axes.plot(
        list(curve),
        [point.mean for point in curve.values()],
        color=colour,
        linestyle=_DASHES[number % len(_DASHES)],
        marker=_MARKERS[number],
        markersize=5,
        markevery=(number % step, step),  # Staggered, so that close curves all show.
    )
    return line


def _best(every: list[Figures], metric: str) -> list[Figures]:
    if len(every) <= len(_MARKERS):
        return every
    _log.warning(
        "The plot shows the best %d of %d groups. Name fewer runs to choose others.",
        *(len(_MARKERS), len(every)),
    )
    is_high = metric_names.is_better_high(metric)
    ranked = sorted(every, key=lambda each: each.final[metric].mean, reverse=is_high)
    return ranked[: len(_MARKERS)]


def _title(metric: str) -> str:
    part, _, name = metric.partition("_")
    if not name:
        return metric.capitalize()
    side = "Held-out" if part == "eval" else "Training"
    words = name.upper() if name in _ACRONYMS else _TITLES.get(name, name)
    return f"{side} {words.replace('_', ' ')}"
