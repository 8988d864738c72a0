"""How tuner processes reach the workers that they share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import tffrun
from tffrun import errors
from tffrun.transport import credentials


@dataclasses.dataclass(frozen=True)
class Pool:
    """Each tuner calls `connect`, with `environment` added to its own."""

    connect: Callable[[], tffrun.Cluster]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)


def of(cluster: tffrun.Cluster) -> Pool:
    """The workers of a cluster that this process keeps open."""
    endpoint = cluster._links[0].endpoint
    if endpoint.tls:
        raise errors.Error(
            "TLS credentials cannot go to another process. In place of the cluster, "
            "pass a function that makes them and calls tffrun.connect."
        )
    options = dataclasses.asdict(cluster._settings)
    return Pool(
        functools.partial(tffrun.connect, cluster.addresses, **options),
        {credentials.TOKEN_VARIABLE: endpoint.token or ""},
    )
