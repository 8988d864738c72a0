"""Draws the warm rounds' times as grouped bars, a panel for each way of use."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.speed.report import Table

TITLES = {
    "same": "The same datasets every round",
    "handles": "A fresh cohort every round, which tffrun gets from cluster.client_data",
}
_LABELS_AND_COLOURS = {
    "stock": ("Stock TFF", "#555555"),
    "stock_iterator": ("Stock TFF, iterator loop", "#aaaaaa"),
    "flower": ("Flower (PyTorch)", "#56b4e9"),
    "pfl": ("pfl (PyTorch)", "#0072b2"),
    "tffrun": ("tffrun", "#d55e00"),
    "tffrun_tensorflow": ("tffrun, TensorFlow engine", "#e69f00"),
    "by_hand_jax": ("Hand-written JAX", "#cc79a7"),
    "by_hand": ("Hand-written tf.function", "#009e73"),
}


def save(seconds_by_way: Mapping[str, Table], path: str) -> None:
    figure = Figure(figsize=(13, 0.4 + 3.2 * len(seconds_by_way)), layout="constrained")
    figure.suptitle("Seconds a round of FedAvg (lower is better)")
    panels = figure.subplots(len(seconds_by_way), squeeze=False).flat
    for axes, (way, seconds) in zip(panels, seconds_by_way.items(), strict=True):
        axes.set_title(TITLES[way], loc="left", fontsize=10)
        _draw(axes, seconds)
    figure.savefig(path, dpi=150)


def _draw(axes: Axes, seconds: Table) -> None:
    workloads = list(max(seconds.values(), key=len))
    groups = np.arange(len(workloads))
    width = 0.85 / len(_LABELS_AND_COLOURS)
    for place, (entry, row) in enumerate(seconds.items()):
        label, colour = _LABELS_AND_COLOURS[entry]
        places = groups[[workload in row for workload in workloads]]
        middles = places + (place - (len(seconds) - 1) / 2) * width
        bars = axes.bar(middles, list(row.values()), width, label=label, color=colour)
        weight = "bold" if entry == "tffrun" else "normal"
        axes.bar_label(bars, fmt="%.2f", fontsize=6, padding=2, weight=weight)
    axes.set_xticks(groups, workloads)
    axes.set_xlim(-0.5, len(workloads) - 0.5)
    axes.set_ylabel("seconds")
    axes.set_yscale("log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
