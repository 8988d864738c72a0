"""What the hand-written loops share: FedAvg on two threads, with no RPC."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from benchmarks.speed.job import Job, Measurement, Round
from benchmarks.speed.workloads import Workload

_THREADS = 2

Clients = Sequence[tuple[np.ndarray, np.ndarray]]
Trainer = Callable[[list[np.ndarray]], tuple[Sequence[Any], Any]]
"""Trains its clients from these weights, in one call.

It gives the sum of their weights, each times its count of examples, and the sum of the
examples' losses.
"""


def measure(
    job: Job, make: Callable[[Workload, Clients], Trainer]
) -> Iterator[Measurement]:
    with futures.ThreadPoolExecutor(_THREADS) as pool:
        for workload in job.workloads:
            cohort = sorted(workload.cohort(job.examples()), key=lambda c: -len(c[1]))
            shares: list[list[Any]] = [[] for _ in range(_THREADS)]
            for client in cohort:
                min(shares, key=_examples).append(client)
            trainers = [make(workload, share) for share in shares]
            weights, rounds = job.initial_weights(workload), []
            for _ in range(job.rounds):
                start, count = time.perf_counter(), _examples(cohort)
                calls = [pool.submit(trainer, weights) for trainer in trainers]
                sums, losses = zip(*(call.result() for call in calls), strict=True)
                weights = [
                    sum(map(np.asarray, s)) / count for s in zip(*sums, strict=True)
                ]
                loss = sum(map(float, losses)) / count
                rounds.append(Round(time.perf_counter() - start, loss))
            yield Measurement(job.entry, workload.name, "same", rounds)


def joined(clients: Clients) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns all the pixels, all the labels, and where each client's begin."""
    pixels, labels = map(np.concatenate, zip(*clients, strict=True))
    return pixels, labels, np.cumsum([0, *(len(y) for _, y in clients)], dtype=np.int32)


def _examples(clients: Clients) -> int:
    return sum(len(labels) for _, labels in clients)
