"""Holds all drivers together to a site's --dp_epsilon, across runs and restarts.

Approval shows that a graph is the trainer's DP-SGD, for the batch size and the epochs
in its selection. The noise multiplier is no part of the graph: the site hands it the
one that it charges for.
"""

import bisect
import hashlib
import json
import logging
import secrets
from collections.abc import Sequence
from pathlib import Path

from tffrun import errors
from tffrun.privacy.ledger import Entry, Ledger, OverBudget
from tffrun.runs import atomic
from tffrun_worker.guard.rules import Forbidden

_MOST_ROUNDS = 4**10

_log = logging.getLogger(__name__)


class SiteBudget:
    """Any thread may use it.

    Attributes:
        salt: For the records' digest, with which a driver could test guesses at them.
    """

    def __init__(
        self, folder: Path, data: Path, clients: str, epsilon: float, delta: float
    ) -> None:
        """The ledger goes with the path `data`, so it outlasts changes to the file.

        It is kept by client, so `clients` has the flags that say what a client is.
        """
        name = hashlib.sha256(bytes(data.resolve())).hexdigest()[:16]
        self._ledger = Ledger(folder / f"privacy-{name}.jsonl", delta, epsilon)
        about = self._ledger.path.with_suffix(".json")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not about.exists():
                with atomic.replacing(about) as draft:
                    content = {"salt": secrets.token_hex(16), "clients": clients}
                    draft.write_text(json.dumps(content))
            stored = json.loads(about.read_bytes())
            spent = self._ledger.epsilon
        except OSError as error:
            raise errors.Error(
                f"Cannot keep the privacy ledger in {folder}: {error.strerror}. See "
                "--state_dir."
            ) from None
        if stored["clients"] != clients:
            raise errors.Error(
                f"The privacy ledger {self._ledger.path} is for the clients of "
                f"{stored['clients']}. Other clients would get the whole budget again."
            )
        self.salt: str = stored["salt"]
        _log.info(
            "Of --dp_epsilon=%g, %.3g is spent. The ledger is %s.",
            *(epsilon, spent, self._ledger.path),
        )

    def rounds_left(self, entries: Sequence[Entry]) -> int:
        """Returns how many times the budget has room for the entries of one round."""
        _check(entries)

        def is_over(rounds: int) -> bool:
            repeated = [(client, release.times(rounds)) for client, release in entries]
            return not self._ledger.affords(repeated)

        ceiling = 1
        while ceiling < _MOST_ROUNDS and not is_over(ceiling):
            ceiling *= 4
        return bisect.bisect_left(range(1, ceiling + 1), True, key=is_over)

    def spend(self, entries: Sequence[Entry]) -> None:
        _check(entries)
        try:
            self._ledger.spend(entries)
        except OverBudget as over:
            raise Forbidden("budget", f"At this site, {over}.") from None
        except (OSError, errors.Error) as error:
            _log.error("Cannot use %s: %s", self._ledger.path, error)
            raise Forbidden(
                "budget", "This site cannot write its privacy ledger."
            ) from None


def _check(entries: Sequence[Entry]) -> None:
    for _, release in entries:
        is_sound = 1e-30 <= release.noise <= 1e30 and 0 <= release.delta < 1
        if not (is_sound and release.steps >= 0 and 0 < release.rate <= 1):
            raise not_private()


def not_private() -> Forbidden:
    return Forbidden(
        "budget",
        "This site has a privacy budget, so only a run with --dp_unit=record may read "
        "its records, and it scores none of them.",
    )
