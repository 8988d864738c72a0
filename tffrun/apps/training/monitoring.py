"""Follows one metric through a run, for the best round and for stopping early."""

from tffrun.apps.training import metric_names
from tffrun.apps.training.checkpoints import Row


class Monitor:
    """Only rounds that have the metric count. Of equal ones, the first is the best.

    Attributes:
        best: The best row so far.
    """

    def __init__(
        self, column: str | None, patience: int | None, history: list[Row]
    ) -> None:
        self.column, self._patience = column, patience
        self.best: Row | None = None
        self._since = 0
        for row in history:
            self.improves(row)

    @property
    def has_run_out(self) -> bool:
        return self._patience is not None and self._since >= self._patience

    def improves(self, row: Row) -> bool:
        """Takes the next round's row."""
        if not self.column or self.column not in row:
            return False
        sign = 1 if metric_names.is_better_high(self.column) else -1
        if self.best and sign * row[self.column] <= sign * self.best[self.column]:
            self._since += 1
            return False
        self.best, self._since = row, 0
        return True
