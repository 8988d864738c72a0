"""What a site's flags ask of its worker."""

import dataclasses
import re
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


@dataclasses.dataclass(frozen=True)
class Rules:
    """Without `approved`, any computation that keeps the other rules may run."""

    is_guarded: bool = False
    approved: frozenset[str] | None = None
    min_count: int = MIN_COUNT

    @classmethod
    def of(cls, is_guarded: bool, approved: str | None, min_count: int) -> "Rules":
        """`approved` is the path of a file of digests."""
        if approved is None:
            return cls(is_guarded, None, min_count)
        if not is_guarded:
            raise errors.Error("--approved needs --data, and no --noguarded.")
        return cls(True, _digests(approved), min_count)

    def check_approved(self, digest: str) -> None:
        if self.approved is not None and digest not in self.approved:
            raise Forbidden(
                "approval",
                f"This site has not approved the computation with the digest {digest}. "
                "It can add that to its --approved file. A rehearsal on made-up data "
                "with --audit_log gives all the digests of a run. If one was made, "
                "it differed from this run, as in its worker's --client_column. See "
                '"What must agree" in docs/sites.md.',
            )


def _digests(path: str) -> frozenset[str]:
    try:
        text = Path(path).expanduser().read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise errors.Error(
            f"Cannot read --approved={path}: {error.strerror}."
        ) from None
    found = set()
    for number, line in enumerate(text.splitlines(), 1):
        if not (digest := line.partition("#")[0].strip().lower()):
            continue
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise errors.Error(
                f"Line {number} of --approved={path} is no digest. Save the file as "
                "UTF-8, with 64 hexadecimal digits a line. A comment starts with #."
            )
        found.add(digest)
    return frozenset(found)
