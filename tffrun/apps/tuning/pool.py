"""How tuner processes reach the workers that they share."""

import dataclasses
from collections.abc import Callable, Mapping

import tffrun
from tffrun.launch import connect


@dataclasses.dataclass(frozen=True)
class Pool:
    """Each tuner calls `connect`, with `environment` added to its own."""

    connect: Callable[[], tffrun.Cluster]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)


def of(cluster: tffrun.Cluster) -> Pool:
    """The workers of a cluster that this process keeps open."""
    return Pool(*connect.invitation(cluster))
