"""Sizes up a pass before any dataset is read, for workers to choose an engine by.

It looks at the whole cohort, so that all shards choose alike, whoever runs them.
"""

from tffrun.driver.assignment import Assignment
from tffrun.execution import recipes
from tffrun.plan.passes import Outlook
from tffrun.plan.values import Dataset, ResidentDataset

# For a dataset that cannot tell without being read, or that a client's graph makes.
_USUAL_LENGTH = _USUAL_BATCH = 10


def of(assignment: Assignment, num_workers: int) -> Outlook:
    clients = assignment.clients
    shared = ([value] for value in assignment.shared)
    own = zip(*(client.values for client in clients), strict=True)
    lengths, sizes = [], set[int]()
    for column in (*shared, *own):
        if datasets := [v for v in column if isinstance(v, Dataset | ResidentDataset)]:
            lengths.append(sum(map(_length, datasets)) / len(datasets))
            sizes |= frozenset.intersection(*map(_batch_sizes, datasets))
    share = -(-len(clients) // num_workers)
    steps = round(share * (sum(lengths) if lengths else _USUAL_LENGTH))
    steps = min(max(1, steps), 2**62) if assignment.reads_datasets else 0
    return Outlook(share, steps, tuple(sorted(sizes)))


def _length(dataset: Dataset | ResidentDataset) -> float:
    if isinstance(dataset, Dataset):
        return _USUAL_LENGTH if dataset.length is None else dataset.length
    return dataset.records / max(_batch_sizes(dataset), default=_USUAL_BATCH)


def _batch_sizes(dataset: Dataset | ResidentDataset) -> frozenset[int]:
    if isinstance(dataset, Dataset):
        return dataset.batch_sizes
    return frozenset().union(*map(recipes.batch_sizes_of, dataset.transforms))
