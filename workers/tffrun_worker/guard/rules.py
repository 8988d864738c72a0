"""What a site's flags ask of its worker."""

import dataclasses
import os
import re
import textwrap
import threading
from pathlib import Path

from tffrun import errors

MIN_COUNT = 5


class Forbidden(errors.Error):
    """A call breaks a rule. The message goes to the driver, so it quotes no record.

    Attributes:
        rule: One word, for the audit log.
    """

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(message)
        self.rule = rule


class Rehearsal:
    """Lists each computation that reads the records, in the form that --approved takes.

    Any thread may use it.
    """

    def __init__(self, path: str) -> None:
        self._path, self._lock = Path(path).expanduser(), threading.Lock()
        try:
            self._path.touch()
        except OSError as error:
            raise errors.Error(
                f"Cannot write to --rehearsal={path}: {error.strerror}."
            ) from None
        self._listed = set(_digests(path, "rehearsal"))

    def note(self, digest: str, purpose: str, claimed: str) -> None:
        says = (
            f"The driver calls this {claimed!r}, which nothing proves."
            if claimed
            else ""
        )
        comments = [*textwrap.wrap(purpose, 98), *textwrap.wrap(says, 98)]
        lines = ["", *(f"# {errors.printable(line)}" for line in comments), digest, ""]
        with self._lock:
            if digest not in self._listed:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write("\n".join(lines))
                self._listed.add(digest)


@dataclasses.dataclass(frozen=True)
class Rules:
    """Without `approved`, any computation that keeps the other rules may run."""

    is_guarded: bool = False
    approved: frozenset[str] | None = None
    min_count: int = MIN_COUNT
    rehearsal: Rehearsal | None = None
    min_sites: int = 1

    @classmethod
    def of(
        cls,
        is_guarded: bool,
        approved: str | None,
        min_count: int,
        rehearsal: str | None = None,
        min_sites: int | None = None,
    ) -> "Rules":
        """`approved` and `rehearsal` are the paths of files of digests."""
        given = {"approved": approved, "rehearsal": rehearsal, "min_sites": min_sites}
        for flag, value in given.items():
            if value is not None and not is_guarded:
                raise errors.Error(f"--{flag} needs --data, and no --noguarded.")
        return cls(
            is_guarded,
            None if approved is None else _digests(approved, "approved"),
            min_count,
            None if rehearsal is None else Rehearsal(rehearsal),
            min_sites or 1,
        )

    def check_approved(self, digest: str, purpose: str, claimed: str) -> None:
        """`purpose` is in the site's own words, and `claimed` in the driver's."""
        if self.approved is not None and digest not in self.approved:
            raise Forbidden(
                "approval",
                f"This site has not approved the computation with the digest {digest}. "
                f"{purpose[:1000]} The site can add that to its --approved file. A "
                "worker with --rehearsal, on made-up data, lists all the digests of a "
                "run. If one did, that run differed from this one, as in its worker's "
                '--client_column. See "What must agree" in docs/approving.md.',
            )
        if self.rehearsal:
            self.rehearsal.note(digest, purpose, claimed)


def state_folder_for(flag: str | None) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(flag or f"{home}/tffrun").expanduser()


def _digests(path: str, flag: str) -> frozenset[str]:
    try:
        text = Path(path).expanduser().read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise errors.Error(f"Cannot read --{flag}={path}: {error.strerror}.") from None
    found = set()
    for number, line in enumerate(text.splitlines(), 1):
        if not (digest := line.partition("#")[0].strip().lower()):
            continue
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise errors.Error(
                f"Line {number} of --{flag}={path} is no digest. Save the file as "
                "UTF-8, with 64 hexadecimal digits a line. A comment starts with #."
            )
        found.add(digest)
    return frozenset(found)
