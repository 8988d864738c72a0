"""Where a finished run's model arrives at a site: --model_dir."""

import datetime
import json
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.modeling.options import BUILT_IN
from tffrun.runs import atomic, run_folder
from tffrun.runs.csv_files import write_table

SCORES = "scores.csv"


class ModelFolder:
    """The site never loads what it keeps here. Any thread may use it.

    Args:
        reading: The worker's own flags for its data, for `tffrun-predict` to use too.
    """

    def __init__(self, path: str, reading: Mapping[str, Any]) -> None:
        self.path, self._reading = Path(path).expanduser(), reading
        self._lock = threading.Lock()
        if (self.path / "checkpoints").exists():
            raise errors.Error(
                f"--model_dir={path} is a run's own folder. Name another."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise errors.Error(
                f"Cannot write to --model_dir={path}: {error.strerror}."
            ) from None

    def keep(self, files: Mapping[str, bytes], scores: Mapping[str, float]) -> None:
        """Moves any earlier model to a folder of its own, so none is ever lost."""
        record = json.loads(files[run_folder.SETTINGS])
        settings = record["settings"]
        settings |= self._reading
        # tffrun-predict would import these. In brackets, it asks for --model instead.
        if settings["model"] not in BUILT_IN:
            settings["model"] = f"<{settings['model']}>"
        if ":" in str(settings["loss"]):
            settings["loss"] = f"<{settings['loss']}>"
        files = {**files, run_folder.SETTINGS: json.dumps(record, indent=2).encode()}
        with (
            self._lock,
            tempfile.TemporaryDirectory(
                prefix=atomic.DRAFT_PREFIX, dir=self.path
            ) as scratch,
        ):
            drafts = Path(scratch)  # A full disk shows before anything is moved.
            for name, content in files.items():
                with atomic.replacing(drafts / name) as draft:
                    draft.write_bytes(content)
            if scores:
                write_table(drafts / SCORES, list(scores), [scores])
            self._put_away()
            # Without its settings a folder counts as no run, so they come last.
            for draft in sorted(
                drafts.iterdir(), key=lambda p: p.name == run_folder.SETTINGS
            ):
                draft.rename(self.path / draft.name)

    def _put_away(self) -> None:
        names = [run_folder.SETTINGS, *run_folder.DELIVERED, SCORES]
        if present := [n for n in dict.fromkeys(names) if (self.path / n).exists()]:
            (earlier := self.path / "earlier").mkdir(exist_ok=True)
            now = f"{datetime.datetime.now():%Y-%m-%d-%H%M%S}-"
            folder = Path(tempfile.mkdtemp(prefix=now, dir=earlier))
            folder.chmod(earlier.stat().st_mode)
            for name in present:
                (self.path / name).rename(folder / name)
