"""The options that every kind of cluster takes."""

import dataclasses

from tffrun import errors
from tffrun.driver import seeds
from tffrun.driver.asking import Patience
from tffrun.plan.passes import Choice, Options
from tffrun.transport import service

ENGINES = "auto", "compiled", "tensorflow"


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
    engine: str
    quorum: int | None = None

    def __post_init__(self) -> None:
        seeds.check(self.seed)
        for name, least in [
            ("timeout", 0),
            ("heartbeat_timeout", 2 * service.HEARTBEAT_SECONDS),
            ("default_num_clients", 0),
        ]:
            if not (value := getattr(self, name)) >= least:
                raise errors.Error(f"{name} must be at least {least:g}, not {value}.")
        if self.engine not in ENGINES:
            raise errors.Error(
                f"engine must be one of {', '.join(ENGINES)}, not {self.engine!r}."
            )
        if self.xla and self.engine == "tensorflow":
            raise errors.Error(
                "xla asks for the compiled engine, and engine=tensorflow rules it out. "
                "Give one of the two."
            )

    def check_quorum(self, workers: int) -> None:
        quorum = self.quorum
        if quorum is not None and not (
            isinstance(quorum, int) and 0 < quorum <= workers
        ):
            raise errors.Error(
                f"--quorum must be from 1 to the number of sites, which is {workers}, "
                f"and not {quorum!r}."
            )

    @property
    def patience(self) -> Patience:
        return Patience(self.timeout, self.heartbeat_timeout, not self.quorum)

    @property
    def options(self) -> Options:
        choice = Choice[self.engine.upper()]
        if choice is Choice.AUTO and not self.rewrites:
            choice = Choice.TENSORFLOW
        elif choice is Choice.AUTO and self.xla:
            choice = Choice.IF_POSSIBLE
        return Options(self.rewrites, choice)
