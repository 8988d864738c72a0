"""A run's folder: who may write to it, and which settings it belongs to."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.runs import checkpoints, code, migrations
from tffrun.runs.choices import Choices
from tffrun.runs.folder import Folder

SETTINGS = "settings.json"
ENCODING = "encoding.json"
UNFINISHED = "unfinished.txt"
BUDGET_SPENT = "budget_spent.txt"
LEDGER = "privacy.jsonl"
# What a site gets of a finished run, as far as the run has it.
DELIVERED = (
    *(f"{name}.{end}" for name in ("model", "best") for end in ("keras", "weights.h5")),
    *(SETTINGS, ENCODING, "metrics.csv"),
)

# These may change when a run goes on. The weights do not depend on them.
FREE = (
    *("rounds", "eval_clients", "checkpoint_every", "out", "metrics", "patience"),
    *("finetune_epochs", "may_differ"),
)


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run has stored about itself, in today's format.

    Attributes:
        settings: Every flag, with the value that the run used.
        digests: For the settings that are compared by content, and not by name, and
            those of `code.py`.
        encoding: The content of encoding.json, if the run has written that.
        is_migrated: Whether its files are in an older format.
        is_noise_derived: Whether --dp_noise_multiplier was not given, but followed
            from --dp_epsilon.
    """

    settings: dict[str, Any]
    choices: Choices
    digests: dict[str, str]
    encoding: dict[str, Any] | None = None
    is_migrated: bool = False
    is_noise_derived: bool = False


@dataclasses.dataclass(frozen=True)
class RunFolder(Folder):
    """`defaults` are those of the settings, for any that a run's release lacked."""

    RECORD = SETTINGS
    FORMAT_VERSION = 6

    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def ledger(self) -> Path:
        return self.path / LEDGER

    @property
    def model(self) -> Path:
        return self.path / "model.keras"

    def read(self) -> Record:
        """Raises OSError for a missing file, and `errors.Error` for a damaged one."""
        with self.reading(SETTINGS) as content:
            content = migrations.run_record(content)
            record = Record(
                {**self.defaults, **content["settings"]},
                Choices(**content["choices"]),
                dict(content["digests"]),
                is_migrated=content.get("is_migrated", False),
                is_noise_derived=content.get("is_noise_derived", False),
            )
        if not (self.path / ENCODING).exists():
            return record
        with self.reading(ENCODING) as content:
            return dataclasses.replace(record, encoding=migrations.encoding(content))

    def under_way(self) -> Record | None:
        """Returns the record of a run that can go on, and refuses a foreign folder."""
        if self.is_new():
            return None
        record = self.read()
        if checkpoints.paths(self.checkpoints):
            return record
        if self.model.exists():
            raise errors.Error(
                f"{self.path} holds a model but no checkpoint to go on from. Use "
                "another --out."
            )
        return None

    @contextlib.contextmanager
    def claim(self, record: Record) -> Iterator[None]:
        """Locks the folder, writes its record, and explains a full disk."""
        import tensorflow as tf

        try:
            self.under_way()  # It refuses files that only look like a run's.
            with self.locked():
                if earlier := self.under_way():
                    self.refuse_changes(earlier, record.settings, record.digests)
                content = {
                    "settings": record.settings,
                    "choices": vars(record.choices),
                    "digests": record.digests,
                    "is_noise_derived": record.is_noise_derived,
                }
                self.write_json(SETTINGS, content)
                if record.encoding:
                    self.write_json(ENCODING, record.encoding)
                yield
        except (OSError, tf.errors.OpError) as error:
            reason = error.strerror if isinstance(error, OSError) else error.message
            raise errors.Error(
                f"Cannot write to {self.path}: {reason}. {self.last_good()} Once that "
                "is mended, run the same command again."
            ) from error

    def refuse_changes(
        self, earlier: Record, settings: Mapping[str, Any], digests: Mapping[str, str]
    ) -> None:
        """Raises unless a run with these settings and digests is the earlier one."""
        changes = []
        for name, value in settings.items():
            was = earlier.settings.get(name)
            if name in digests and name not in code.NAMES:
                changed = not migrations.is_same_data(
                    earlier.digests.get(name, ""),
                    digests[name],
                    is_migrated=earlier.is_migrated,
                )
            else:
                changed = name not in FREE and was != value
            if changed and was != value:
                changes.append(f"--{name} was {was} and is now {value}")
            elif changed:  # Without --eval_data, the held-out records are in --data.
                changes.append(
                    f"the content of --{name if value else 'data'} has changed"
                )
        if changes := changes or code.changes(earlier.digests, digests):
            raise self.refusal("; ".join(dict.fromkeys(changes)))
        done = checkpoints.round_of(checkpoints.paths(self.checkpoints)[-1])
        if done > settings.get("rounds", done):
            raise errors.Error(
                f"{self.path} has done {done} rounds, more than "
                f"--rounds={settings['rounds']}. Raise it to go on, or use another "
                "--out."
            )

    def refusal(self, changes: str) -> errors.Error:
        return errors.Error(
            f"{self.path} holds a run with other settings: {changes}. Put them back to "
            "resume it, or use another --out."
        )

    def last_good(self) -> str:
        """Returns a sentence for the message with which a run stops."""
        for path in checkpoints.paths(self.checkpoints)[-1:]:
            return f"The last good checkpoint is {path}."
        return "There is no checkpoint yet."
