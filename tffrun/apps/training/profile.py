"""Where a run's time went, and what is likeliest to shorten it."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import tabulate

# The stages of a run in their order, each with what helps if it takes the longest.
_STAGES = {
    "starting": "Most of this is loading TensorFlow. Workers that stay up, named in "
    "--workers, save their share of it.",
    "reading and surveying the data": "Store large data as a plain .npz or as Parquet, "
    "which are read by client, or lower --survey_clients.",
    "building the model": "This is paid once, however many --rounds follow.",
    "waiting for clients' records": "The driver reads more slowly than the workers "
    "train. Store the records ready to use, as in a plain .npz.",
    "rounds": "",
    "the first evaluation": "It includes building and compiling, which is paid once. "
    "For the rest, lower --eval_sample.",
    "evaluating": "Raise --eval_every, or lower --eval_sample.",
    "checkpoints and metrics": "Raise --checkpoint_every, or use a faster disk.",
    "evaluating each client": "Leave out --eval_clients until the last run.",
    "writing the model and the plot": "This is paid once, however long the run is.",
}
# The parts of the rounds, by their names in `Cluster.timings`.
_DRIVER = {
    "planning": ("planning", "This is paid in the first round only."),
    "sending": (
        "sending",
        "Do more work for each byte: raise --epochs, or use a smaller model.",
    ),
    "computing": ("waiting for workers", ""),
    "merging": (
        "merging",
        "The server's step is the limit. Raise --clients_per_round, or --epochs, to do "
        "more for each one.",
    ),
}
_WORKERS = {
    "worker_data": ("data", "Raise --batch_size, so that there are fewer batches."),
    "worker_compiling": (
        "compiling",
        "This is paid in the first rounds. For a short run, try --engine=tensorflow.",
    ),
    "worker_computing": (
        "computing",
        "Add workers or a GPU, or raise --batch_size, so that there are fewer steps.",
    ),
}


class Profile:
    """Sums the seconds of one run, on the thread that runs it. Print it."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._why: str | None = None

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, time.perf_counter() - start)

    def add(self, stage: str, seconds: float) -> None:
        assert stage in _STAGES
        self._seconds[stage] += seconds

    def has(self, stage: str) -> bool:
        return bool(self._seconds[stage])

    def add_round(self, timing: Any) -> None:
        """Takes the round's entry in `Cluster.timings`."""
        for part in _DRIVER | _WORKERS:
            self._seconds[part] += getattr(timing, part)
        self._why = timing.why

    def __str__(self) -> str:
        seconds = self._seconds
        total = sum(seconds[stage] for stage in _STAGES)
        rows = []
        for stage in filter(seconds.get, _STAGES):
            rows.append((f"  {stage}", stage))
            for part in filter(seconds.get, _DRIVER if stage == "rounds" else ()):
                rows.append((f"    {_DRIVER[part][0]}", part))
        lines = [f"Where {total:.1f} s went:", self._table(rows, total)]
        if busy := sum(seconds[part] for part in _WORKERS):
            rows = [(f"  {title}", part) for part, (title, _) in _WORKERS.items()]
            lines.append("The workers' time in the rounds, summed over their slots:")
            lines.append(self._table(rows, busy))
        return "\n".join([*lines, self._remedy()])

    def _table(self, rows: list[tuple[str, str]], total: float) -> str:
        """Takes each row's title, and the part whose seconds it shows."""
        cells = [
            (title, f"{self._seconds[p]:.2f} s", f"{self._seconds[p] / total:.0%}")
            for title, p in rows
        ]
        return tabulate.tabulate(
            cells,
            tablefmt="plain",
            colalign=("left", "right", "right"),
            preserve_whitespace=True,
        )

    def _remedy(self) -> str:
        """For the longest part. The wait for workers is shared out as their time is."""
        seconds = self._seconds
        busy = sum(seconds[part] for part in _WORKERS)
        parts = [(seconds[name], name, remedy) for name, remedy in _STAGES.items()]
        parts += [(seconds[part], *about) for part, about in _DRIVER.items()]
        for part, (name, remedy) in _WORKERS.items():
            if self._why and part == "worker_computing":
                remedy += f" The clients were not compiled: {self._why.rstrip('.')}."
            share = seconds["computing"] * seconds[part] / busy if busy else 0
            parts.append((share, f"the workers' {name}", remedy))
        _, name, remedy = max(part for part in parts if part[2])
        return f"The longest part is {name}. {remedy}"
