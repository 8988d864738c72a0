"""Follows one metric through a run, for the best round and for stopping early."""

from collections.abc import Iterable

from tffrun.modeling import metric_names

Row = dict[str, float]


class Monitor:
    """Of equal rounds, the first is the best.

    The evaluation after a run's last round may be off the schedule. It counts only
    while that round is the last, so that a resumed run ends as an unbroken one does.

    Attributes:
        best: The best row so far of those on the schedule.
    """

    def __init__(
        self,
        column: str | None,
        patience: int | None,
        eval_every: int,
        history: Iterable[Row],
    ) -> None:
        self.column, self._patience = column, patience
        self._every = eval_every if str(column).startswith("eval_") else 1
        self.best: Row | None = None
        self._since = 0
        for row in history:
            self.improves(row)

    @property
    def has_run_out(self) -> bool:
        return self._patience is not None and self._since >= self._patience

    def improves(self, row: Row) -> bool:
        """Takes the next round's row."""
        if self.column not in row or row["round"] % self._every:
            return False
        if not self._beats_best(row):
            self._since += 1
            return False
        self.best, self._since = row, 0
        return True

    def best_with(self, last: Row) -> Row | None:
        """The best row, if the run ends with that one."""
        return last if self.column in last and self._beats_best(last) else self.best

    def _beats_best(self, row: Row) -> bool:
        column = str(self.column)
        sign = 1 if metric_names.is_better_high(column) else -1
        return not self.best or sign * row[column] > sign * self.best[column]
