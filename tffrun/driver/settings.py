"""The options that every kind of cluster takes."""

import dataclasses

from tffrun import errors
from tffrun.driver import seeds
from tffrun.transport import service


@dataclasses.dataclass(frozen=True)
class Settings:
    """`tffrun.connect` says what each means."""

    timeout: float
    heartbeat_timeout: float
    default_num_clients: int
    simulate_secure_sums: bool
    rewrites: bool
    xla: bool
    seed: int | None

    def __post_init__(self) -> None:
        seeds.check(self.seed)
        for name, least in [
            ("timeout", 0),
            ("heartbeat_timeout", 2 * service.HEARTBEAT_SECONDS),
            ("default_num_clients", 0),
        ]:
            if not (value := getattr(self, name)) >= least:
                raise errors.Error(f"{name} must be at least {least:g}, not {value}.")
