"""Names a run's data and model by what they held, and not only by their paths."""

import collections
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

from tffrun.apps.comparing.runs import Run
from tffrun.runs import code
from tffrun.runs.run_folder import FREE

# Each digest, and the setting that a difference in it is shown in.
_DIGESTS = {"data": "data", "eval_data": "eval_data", "model": "model"}
_DIGESTS |= {"inference": "model", "step": "model", "algorithm": "algorithm"}
# The digest of the data follows how it was read, and for a sample, how it was split.
_READING = (
    *("label_column", "client_column", "text_columns", "ignore_columns", "decimal"),
    *("date_columns", "date_format", "image_size", "task", "label_columns"),
    *("number_columns", "tokenize", "tokens", "sequence_length", "vocabulary_size"),
    *("feature_columns", "column_names", "rename_columns", "missing_values", "layout"),
    "latest_year",
)
_SPLITTING = (
    *("seed", "partition", "clients", "eval_fraction", "extra_classes", "eval_data"),
    *("survey_clients", "eval_sample"),
)

_log = logging.getLogger(__name__)


def settings_by_content(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each run's settings, with one name for one content, and two for two."""
    settings = [dict(run.settings) for run in runs]
    for digest_name, name in _DIGESTS.items():
        first_names: dict[str, str] = {}
        seen = collections.defaultdict(list)
        for run, own in zip(runs, settings, strict=True):
            if not own[name] or not (digest := _digest(run, digest_name)):
                continue
            own[name] = os.path.normpath(str(own[name]))
            # Only a file's digest has the model's weights, and tells all about it.
            if name.endswith("data") or (
                digest_name == name and own[name].endswith(".keras")
            ):
                own[name] = first_names.setdefault(digest, own[name])
            seen[own[name], _scope(run, digest_name)].append((own, digest))
        versions: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for (path, _), users in seen.items():
            if len({digest for _, digest in users}) > 1:
                for own, digest in users:
                    number = versions[path].setdefault(digest, len(versions[path]) + 1)
                    own[name] = f"{path} #{number}"
        for path in versions:
            _log.warning(
                "--%s=%s did not have the same content in all runs. Its versions are "
                "numbered, and kept apart.",
                name,
                path,
            )
    return settings


def _follows_seed(run: Run) -> bool:
    """Whether the digest of its data is that of a sample, or of a split."""
    return bool(run.settings["survey_clients"]) or run.settings["data"] == "workers"


def _digest(run: Run, name: str) -> str:
    digest = str(run.digests.get(name, ""))
    if name == "data" and run.settings["eval_data"] is None:
        digest += str(run.digests.get("eval_data", ""))  # Its own test split.
    return digest


def _scope(run: Run, name: str) -> str:
    """The same content has the same digest in runs of the same scope."""
    if name in code.OPS:
        # A step also follows the flags, such as --weight_decay.
        flags = {n: v for n, v in run.settings.items() if n not in (*FREE, "seed")}
        flags = {"scaling": flags["scaling"]} if name == "inference" else flags
        return json.dumps(
            [run.digests[code.VERSIONS], run.architecture, run.encoding, flags]
        )
    if name == "model":
        # A network's shape follows the encoding, and so the split or a noisy survey.
        is_file = str(run.settings[name]).endswith(".keras")
        return "" if is_file else json.dumps([run.architecture, run.encoding])
    names = _READING + _SPLITTING if _follows_seed(run) else _READING
    return json.dumps([run.settings[each] for each in names])
