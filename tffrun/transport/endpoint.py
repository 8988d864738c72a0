"""How to reach one worker."""

import dataclasses
from collections.abc import Callable

from tffrun.transport.credentials import Credentials
from tffrun.transport.sites import Site


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """A worker's address, and the credentials to present there."""

    address: str
    credentials: Credentials = dataclasses.field(default_factory=Credentials)
    task: str = ""  # Its name in a cluster's description, such as "worker 1".
    relocate: Callable[[], str] | None = None  # For a worker that may move.
    site: Site | None = None  # For one that has dialled. Its name is then its address.

    def __str__(self) -> str:
        return f"{self.address} ({self.task})" if self.task else self.address
