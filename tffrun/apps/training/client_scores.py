"""Evaluates a model on each client, many clients to a call, into clients.csv."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

import tffrun
from tffrun.apps.training import plots, prefetch
from tffrun.apps.training.client_work import ClientWork
from tffrun.apps.training.federation import Batching, Cohort
from tffrun.apps.training.personal import Personal
from tffrun.launch import progress
from tffrun.modeling import metric_names
from tffrun.runs.csv_files import write_table
from tffrun.runs.seeds import Draw

# A call holds the records of this many rounds, and so of at most this many clients.
_COHORTS_A_CALL = 10
_CLIENTS_A_CALL = 500

_TUNED = "finetuned"


def write(
    work: ClientWork, folder: Path, weights: Any, *, shows_progress: bool
) -> list[str]:
    """Writes clients.csv and clients.png, and returns lines for the run's summary.

    Args:
        weights: Of the one model, or a dict of each client's by its id.
    """
    names = work.scoring.names
    columns = ["client"]
    for part in ("train", "eval"):
        columns += [f"{part}_{name}" for name in ("examples", *names)]
    if work.settings.finetune_epochs:
        columns += [f"{_TUNED}_{name}" for name in names]
    shown = str(work.settings.monitor).partition("_")[2] or work.scoring.score
    spread: dict[str, list[float]] = {
        f"{part}_{shown}": [] for part in ("eval", _TUNED, "train")
    }

    def noted(row: dict) -> dict:
        for column in spread.keys() & row.keys():
            spread[column].append(row[column])
        return row

    with contextlib.closing(_rows(work, weights, shows_progress)) as rows:
        write_table(folder / "clients.csv", columns, map(noted, rows))
    if spread[f"eval_{shown}"]:
        del spread[f"train_{shown}"]
    titled = {metric_names.title(column): v for column, v in spread.items() if v}
    plots.spread(folder / "clients.png", titled, shown)
    return [
        f"Over {len(values)} clients, {title} has a mean of {np.mean(values):.4g}, and "
        f"goes from {np.min(values):.4g} to {np.max(values):.4g}."
        for title, values in titled.items()
    ]


def _rows(
    work: ClientWork, weights: Any, shows_progress: bool
) -> Generator[dict, None, None]:
    """Yields each client's metrics on its training records and its held-out ones."""
    data, settings, personal = work.data, work.settings, Personal(work)
    parts = {"train": data.train, "eval": data.held_out_by_client}
    members = {part: set(clients.ids) for part, clients in parts.items()}
    ids = list(dict.fromkeys([*parts["train"].ids, *parts["eval"].ids]))
    cohort = settings.clients_per_round or 1
    step = max(min(cohort * _COHORTS_A_CALL, _CLIENTS_A_CALL), cohort)
    groups = [ids[at : at + step] for at in range(0, len(ids), step)]
    seed = Draw.FINE_TUNING.seed(settings.seed)

    def fetch(group: list[str]) -> dict[str, Cohort]:
        cohorts = {
            part: clients.for_evaluation(
                [c for c in group if c in members[part]], work.evaluation_batch
            )
            for part, clients in parts.items()
        }
        if epochs := settings.finetune_epochs:
            both = [c for c in cohorts["eval"].sizes if c in cohorts["train"].sizes]
            batching = Batching(settings.batch_size, epochs, is_shuffled=True)
            cohorts[_TUNED] = data.train.fetch(both, batching, seed)
        return cohorts

    def scores(part: str, cohorts: dict[str, Cohort]) -> list:
        clients = cohorts[part]
        if part == _TUNED:
            held_out = dict(
                zip(cohorts["eval"].sizes, cohorts["eval"].datasets, strict=True)
            )
            own = [held_out[id_] for id_ in clients.sizes]
            return personal.score_tuned(
                weights, settings.client_lr, clients.datasets, own
            )
        if isinstance(weights, dict):
            return personal.score_own(
                [weights[c] for c in clients.sizes], clients.datasets
            )
        return personal.score_shared(weights, clients.datasets)

    showing = progress.bar(total=len(ids), unit="client", enabled=shows_progress)
    with showing as bar, prefetch.mapping(fetch, groups) as fetched:
        for group, cohorts in zip(groups, fetched, strict=True):
            table: dict[str, dict] = {client: {} for client in group}
            for part, clients in cohorts.items():
                with tffrun.seeded(
                    seed if part == _TUNED else Draw.EVALUATION.seed(settings.seed)
                ):
                    each = scores(part, cohorts) if clients.sizes else []
                for (id_, size), sums in zip(clients.sizes.items(), each, strict=True):
                    table[id_][f"{part}_examples"] = size
                    table[id_] |= work.scoring.report(sums, part)
            yield from ({"client": id_, **row} for id_, row in table.items() if row)
            bar.update(len(group))
