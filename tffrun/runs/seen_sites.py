"""The sites that a run has had, to tell one that returns from one that is new."""

import collections
import dataclasses
import json
from collections.abc import Collection, Mapping
from pathlib import Path

from tffrun import errors
from tffrun.runs import atomic

_FILE = "sites.json"


class Changed(errors.Error):
    """A site has other records than the run has trained on."""


@dataclasses.dataclass
class _Seen:
    """A site is known by the digest of its records, as its address may change.

    Attributes:
        shared: Its clients' ids that get `@` and its `first_name`, as another site has
            them too. With None all do, as for a site that joined late.
    """

    name: str
    first_name: str
    digest: str
    shared: list[str] | None = None


class SeenSites:
    """Only the thread that runs the rounds touches it."""

    def __init__(self, sites: Mapping[str, tuple[str, Collection[str]]]) -> None:
        """Takes the digest and the clients' ids of each site that is there at first."""
        holders = collections.Counter(id_ for _, ids in sites.values() for id_ in ids)
        self._sites = [
            _Seen(name, name, digest, sorted(id_ for id_ in ids if holders[id_] > 1))
            for name, (digest, ids) in sites.items()
        ]
        self._stored: list[dict] = []

    @property
    def names(self) -> list[str]:
        return [site.name for site in self._sites]

    def resume(self, folder: Path) -> bool:
        """Takes the sites that `save` has noted there. Returns False if it has none."""
        if not (path := folder / _FILE).exists():
            return False
        try:
            self._stored = json.loads(path.read_bytes())
            self._sites = [_Seen(**each) for each in self._stored]
        except (ValueError, TypeError):
            raise errors.Error(f"{path} is damaged. Delete it to go on.") from None
        return True

    def save(self, folder: Path, *, is_first: bool) -> None:
        if (content := list(map(dataclasses.asdict, self._sites))) != self._stored:
            with atomic.replacing(folder / _FILE) as draft:
                draft.write_text(json.dumps(content, indent=2))
            self._stored = content

    def strangers(self, digests: Mapping[str, str]) -> list[str]:
        """Takes the sites that are there, and returns those new to the run."""
        by_digest = {digest: name for name, digest in digests.items() if digest}
        for site in self._sites:
            if site.digest in by_digest:
                site.name = by_digest[site.digest]
        known = {(site.name, site.digest) for site in self._sites}
        new = [name for name, digest in digests.items() if (name, digest) not in known]
        if changed := [name for name in new if name in self.names]:
            raise Changed(f"the content of --data has changed at {', '.join(changed)}")
        return new

    def add(self, name: str, digest: str) -> None:
        self._sites.append(_Seen(name, name, digest))

    def client_ids(
        self, name: str, digest: str, ids: Collection[str]
    ) -> dict[str, str]:
        """Returns the run's id for each of a site's own. It stays for the whole run."""
        site = next(s for s in self._sites if (s.name, s.digest) == (name, digest))
        shared = set(ids if site.shared is None else site.shared)
        return {
            id_: f"{id_}@{site.first_name}" if id_ in shared else id_ for id_ in ids
        }
