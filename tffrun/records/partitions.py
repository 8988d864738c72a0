"""Deals records out to clients, where the data's own are not used."""

import math

import numpy as np
import pandas as pd

from tffrun import errors

_MOST_CLASSES = 100
_MOST_TO_SHARE_OUT = 20_000
_BANDS = 10
_RECORDS_A_GROUP = 100


def deal(
    partition: str, labels: np.ndarray, clients: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Each client's rows, for `iid`, `shards` or `dirichlet:ALPHA`. None is empty."""
    kind, _, alpha = partition.partition(":")
    if len(labels) < clients * (2 if kind == "shards" else 1):
        raise errors.Error(
            f"{len(labels)} records are too few for --clients={clients} with "
            f"--partition={partition}."
        )
    order, labels = rng.permutation(len(labels)), _one_each(labels)
    if kind == "iid":
        dealt = np.array_split(order, clients)
    elif kind == "shards":
        dealt = _shards(order, labels, clients, rng)
    else:
        dealt = _dirichlet(order, labels, clients, float(alpha), rng)
    digits = len(str(clients - 1))
    return {f"{number:0{digits}}": np.sort(rows) for number, rows in enumerate(dealt)}


def as_clients(count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Random groups of rows, to sample from held-out records that have no clients."""
    return deal("iid", np.empty(count), math.ceil(count / _RECORDS_A_GROUP), rng)


def alike(
    labels: np.ndarray,
    train_labels: np.ndarray,
    train_rows: dict[str, np.ndarray],
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Each record joins the client of a random training record of a like label."""
    rows = np.concatenate(list(train_rows.values()))
    owners = np.repeat(np.arange(len(train_rows)), list(map(len, train_rows.values())))
    both = np.concatenate([_one_each(train_labels)[rows], _one_each(labels)])
    known, wanted = np.split(pd.factorize(both, sort=True)[0], [len(rows)])
    order = np.argsort(known, kind="stable")
    first = np.searchsorted(known[order], wanted, "left")
    end = np.searchsorted(known[order], wanted, "right")
    places = np.minimum(rng.integers(first, np.maximum(end, first + 1)), len(rows) - 1)
    chosen, ids = owners[order[places]], list(train_rows)
    by_owner = pd.Series(chosen).groupby(chosen).indices
    return {ids[owner]: own for owner, own in by_owner.items()}


def _one_each(labels: np.ndarray) -> np.ndarray:
    """For a label of several values, its first tag or class, or its first value."""
    if labels.ndim == 1:
        return labels
    flat = labels.reshape(len(labels), -1)
    return flat.argmax(1) if np.isin(flat, (0, 1)).all() else flat[:, 0]


def _shards(
    order: np.ndarray, labels: np.ndarray, clients: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """McMahan et al. 2017: sort by label, and give each client two shards."""
    ranks, _ = pd.factorize(labels[order], sort=True)
    shards = np.array_split(order[np.argsort(ranks, kind="stable")], 2 * clients)
    pairs = rng.permutation(2 * clients).reshape(clients, 2)
    return [np.concatenate([shards[first], shards[second]]) for first, second in pairs]


def _dirichlet(
    order: np.ndarray,
    labels: np.ndarray,
    clients: int,
    alpha: float,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Shares each class out in proportions drawn from Dirichlet(alpha)."""
    classes, values = pd.factorize(labels[order], sort=True)
    is_continuous = labels.dtype.kind == "f" and len(values) > _MOST_CLASSES
    if is_continuous or len(values) > _MOST_TO_SHARE_OUT:
        classes = classes * _BANDS // len(values)
    owners = np.empty(len(order), int)
    for members in (classes == each for each in range(classes.max() + 1)):
        shares = rng.dirichlet(np.full(clients, alpha))
        owners[members] = rng.choice(clients, members.sum(), p=shares)
    sizes = np.bincount(owners, minlength=clients)
    dealt = np.split(order[np.argsort(owners, kind="stable")], np.cumsum(sizes)[:-1])
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        dealt[empty], dealt[largest] = np.split(dealt[largest], [1])
        sizes[largest] -= 1
    return dealt
