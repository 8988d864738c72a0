"""A search's folder: what is where, who may write, and which search it belongs to."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.apps.training.settings import Settings
from tffrun.apps.tuning.search import Search
from tffrun.records import files
from tffrun.runs import code, migrations
from tffrun.runs.choices import Choices
from tffrun.runs.folder import Folder


@dataclasses.dataclass(frozen=True)
class Record:
    """All that the chief knows.

    Attributes:
        definition: That of the `Search`.
        digests: For what is compared by content, not by name.
        limit: The most trials that the search was last given.
        ranking: The rows of trials.csv.
        oracle: Its snapshot, once it has one.
        survey_clients: The default of that setting for the trials.
        choices: Those of the trials, so that later ones train as the first did.
        is_migrated: Whether `digests` are from a file in an older format.
    """

    definition: dict[str, Any]
    digests: dict[str, str]
    limit: int | None
    finished: bool = False
    ranking: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    oracle: dict[str, Any] | None = None
    survey_clients: int | None = None
    choices: dict[str, Any] = dataclasses.field(default_factory=lambda: vars(Choices()))
    is_migrated: bool = False


@dataclasses.dataclass(frozen=True)
class SearchFolder(Folder):
    RECORD = "search.json"
    FORMAT_VERSION = 6

    def run(self, trial: str | int, seed: int | None = None) -> Path:
        """The trial's run folder. Under --seeds, it has one for each."""
        path = self.path / "trials" / str(int(trial))
        return path if seed is None else path / f"seed-{seed}"

    def network(self, trial: str | int) -> Path:
        """What a hypermodel built for the trial, before training."""
        return self.run(trial).with_suffix(".keras")

    def traceback(self, trial: str | int) -> Path:
        return self.run(trial).with_suffix(".txt")

    def write(self, record: Record) -> None:
        self.write_json(self.RECORD, vars(record))

    def read(self, search: Search) -> Record | None:
        """Returns None for a new folder, and refuses one that holds anything else."""
        if self.is_new():
            return None
        record = self.load()
        was, now = record.definition, search.definition()
        self._refuse(
            f"{name} was {was.get(name, 'unset')} and is now {now.get(name, 'unset')}"
            for name in was | now
            if was.get(name) != now.get(name)
        )
        return record

    def as_begun(self, settings: Settings) -> Settings:
        """A trial's settings, with the defaults under which the search began."""
        if not (self.path / self.RECORD).exists():
            return settings
        record = self.load()
        choices = migrations.trial_choices(Choices(**record.choices), self.path)
        begun = dataclasses.replace(settings, choices=choices)
        return begun.filled(survey_clients=record.survey_clients)

    def finished(self, search: Search) -> Record | None:
        """The record, if the search has had all its trials."""
        record = self.read(search)
        done = record and record.finished and record.limit == search.limit
        return record if done else None

    @contextlib.contextmanager
    def claim(self, search: Search, digests: dict[str, str]) -> Iterator[Record]:
        """Locks the folder for a chief, and yields the record to go on from."""
        self.read(search)  # It refuses files that only look like a search's.
        with contextlib.ExitStack() as held:
            with self.writing():
                held.enter_context(self.locked())
                record = self.read(search)
                record = record or Record(search.definition(), digests, search.limit)
                self._refuse(
                    f"the content of {name} has changed"
                    for name in record.digests
                    if name not in code.NAMES
                    and not migrations.is_same_data(
                        record.digests.get(name, ""),
                        digests.get(name, ""),
                        is_migrated=record.is_migrated,
                    )
                )
                self._refuse(code.changes(record.digests, digests))
                record = dataclasses.replace(record, digests=digests, is_migrated=False)
                if record.limit != search.limit:
                    record = dataclasses.replace(
                        record, limit=search.limit, finished=False
                    )
                self.write(record)
            yield record

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Explains a failure to write."""
        try:
            yield
        except OSError as error:
            raise errors.Error(
                f"Cannot write to {self.path}: {error}. Once that is mended, run the "
                "same command again."
            ) from error

    def load(self) -> Record:
        with files.explained(self.path), self.reading(self.RECORD) as content:
            content = migrations.search_record(content)
            del content["format_version"]
            return Record(**content)

    def _refuse(self, changes: Iterable[str]) -> None:
        if listed := "; ".join(changes):
            raise errors.Error(
                f"{self.path} holds another search: {listed}. Put that back to resume "
                "it, or use another --out."
            )
