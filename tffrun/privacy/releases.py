"""What differential privacy accounts for."""

import dataclasses
from typing import NamedTuple


class Release(NamedTuple):
    """Sums of clipped values with Gaussian noise, over a Poisson sample each.

    Attributes:
        noise: Its standard deviation, over the L2 norm to which a unit is clipped.
        rate: The chance that a unit is in a step's sample.
        delta: The chance of showing a unit outright, as by naming its category.
    """

    noise: float
    rate: float = 1.0
    steps: int = 1
    delta: float = 0.0

    def times(self, count: int) -> "Release":
        """Returns what it amounts to if it is made that many times."""
        return Release(self.noise, self.rate, self.steps * count, self.delta * count)


@dataclasses.dataclass(frozen=True)
class DpSgd:
    """What a client does in one round of DP-SGD. Its number of records is public."""

    noise: float
    batch_size: int
    epochs: int = 1
    most_steps: int | None = None

    def release(self, records: int) -> Release:
        steps = self.epochs * -(-records // self.batch_size)
        rate = min(self.batch_size / max(records, 1), 1.0)
        return Release(self.noise, rate, min(steps, self.most_steps or steps))
