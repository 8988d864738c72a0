"""Evaluates a model on each client, many clients to a call."""

from collections.abc import Generator
from typing import Any

import tffrun
from tffrun.apps.training import prefetch
from tffrun.apps.training.client_work import ClientWork
from tffrun.apps.training.federation import Batching, Cohort
from tffrun.apps.training.personal import Personal
from tffrun.launch import progress
from tffrun.runs.seeds import Draw

# A call holds the records of this many rounds, and so of at most this many clients.
_COHORTS_A_CALL = 10
_CLIENTS_A_CALL = 500

TUNED = "finetuned"


def columns(work: ClientWork) -> list[str]:
    names = work.scoring.names
    found = [f"{part}_{n}" for part in ("train", "eval") for n in ("examples", *names)]
    tuned = [f"{TUNED}_{name}" for name in names if work.settings.finetune_epochs]
    return ["client", *found, *tuned]


def rows(
    work: ClientWork, weights: Any, shows_progress: bool
) -> Generator[dict, None, None]:
    """Yields each client's metrics on its training records and its held-out ones.

    Args:
        weights: Of the one model, or a dict of each client's by its id.
    """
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
            cohorts[TUNED] = data.train.fetch(both, batching, seed)
        return cohorts

    def scores(part: str, cohorts: dict[str, Cohort]) -> list:
        clients = cohorts[part]
        if part == TUNED:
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
                    seed if part == TUNED else Draw.EVALUATION.seed(settings.seed)
                ):
                    each = scores(part, cohorts) if clients.sizes else []
                for (id_, size), sums in zip(clients.sizes.items(), each, strict=True):
                    table[id_][f"{part}_examples"] = size
                    table[id_] |= work.scoring.report(sums, part)
            yield from ({"client": id_, **row} for id_, row in table.items() if row)
            bar.update(len(group))
