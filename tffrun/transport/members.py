"""Which sites a listening driver takes, and under which names."""

import logging
from collections.abc import Collection

from tffrun import errors
from tffrun.transport import connection, links
from tffrun.transport.sites import Line, Site, SiteChannel

_MAX_NAME_LENGTH = 253  # That of a host's name.

_log = logging.getLogger(__name__)


class Refused(errors.Error):
    """A worker has proved itself, and is not let in. `is_final` if that will last."""

    def __init__(self, reason: str, *, is_final: bool) -> None:
        super().__init__(reason)
        self.is_final = is_final


def check_name(name: str) -> None:
    if not (name.strip() and name.isprintable() and len(name) <= _MAX_NAME_LENGTH):
        raise Refused(
            f"A worker's name must have 1 to {_MAX_NAME_LENGTH} printable characters, "
            f"and {name[:40]!r} does not",
            is_final=True,
        )


class Members:
    """The first `size` sites to come, of those in `names` if that is given.

    The network's thread changes it, and any thread may read it.

    Attributes:
        has_begun: Whether the driver has stopped waiting. Until then, a site that
            leaves gives up its place.
    """

    def __init__(self, size: int, names: Collection[str] = ()) -> None:
        self.size, self.names, self.has_begun = size, names, False
        self._sites: dict[str, Site] = {}  # Replaced whole, and never changed.

    @property
    def sites(self) -> dict[str, Site]:
        """By name, so that their order does not depend on who dialled first."""
        return {
            name: site
            for name, site in sorted(self._sites.items())
            if self.has_begun or site.line.is_up
        }

    async def begin(self) -> None:
        self._sites, self.has_begun = self.sites, True

    async def admit(self, line: Line) -> None:
        """Gives `line` its name, which a dead link must give up."""
        check_name(name := line.name)
        if self.names and name not in self.names:
            raise Refused(f"{name} is not one of the driver's --sites", is_final=False)
        while (site := self.sites.get(name)) and (old := site.line).is_up:
            if old.process != line.process and await _is_alive(old):
                raise Refused(
                    f"The name {name} is in use by a worker at {old.host}. Give each "
                    "worker a --name, or a certificate, of its own",
                    is_final=True,
                )
            old.hang_up()
        if site:
            site.line = line
        elif len(self.sites) == self.size:
            raise Refused(
                f"The driver has the {self.size} workers that it waited for, and "
                f"{name} is not one of them",
                is_final=False,
            )
        else:
            self._sites = {**self.sites, name: Site(line)}
            count = len(self._sites)
            _log.info(
                "%s dialled from %s: %d of %d.", name, line.host, count, self.size
            )
            self.has_begun |= count == self.size


async def _is_alive(line: Line) -> bool:
    """An answer may wait behind a large request, so any other reply counts too."""
    before = line.chunks_read
    try:
        await connection.describe(SiteChannel(Site(line)), links.PROBE_SECONDS)
    except connection.Unreachable as problem:
        return line.is_up and (problem.is_full or line.chunks_read > before)
    return True
