"""Asks workers how they are, and lays the answers out as a table."""

import concurrent.futures
import dataclasses
from collections.abc import Sequence
from typing import Any

from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.connection import Connection, Unreachable
from tffrun.transport.endpoint import Endpoint


@dataclasses.dataclass(frozen=True)
class WorkerStatus:
    """One worker. If it did not answer, `error` says why and the rest is empty."""

    address: str
    error: str | None = None
    devices: tuple[str, ...] = ()
    tffrun_version: str = ""
    tensorflow_version: str = ""
    python_version: str = ""
    slots: int = 0
    running_shards: int = 0
    running_clients: int = 0
    finished_clients: int = 0
    cache_bytes: int = 0
    cache_budget: int = 0
    engine: str = ""
    why: str = ""


def describe(endpoint: Endpoint, timeout: float) -> pb.Description:
    connection = Connection(endpoint, timeout)
    connection.close()
    return connection.description


def ask(endpoints: Sequence[Endpoint], timeout: float) -> list[WorkerStatus]:
    def one(endpoint: Endpoint) -> WorkerStatus:
        try:
            answer = describe(endpoint, timeout)
        except Unreachable as problem:
            return WorkerStatus(endpoint.address, str(problem))
        names = [field.name for field in dataclasses.fields(WorkerStatus)][3:]
        figures = {name: getattr(answer, name) for name in names}
        return WorkerStatus(endpoint.address, None, tuple(answer.devices), **figures)

    with concurrent.futures.ThreadPoolExecutor(len(endpoints)) as threads:
        return list(threads.map(one, endpoints))


def as_text(statuses: Sequence[WorkerStatus]) -> str:
    return _table(statuses, tablefmt="plain")


def as_html(statuses: Sequence[WorkerStatus]) -> str:
    return _table(statuses, tablefmt="html", stralign=None)


def _table(statuses: Sequence[WorkerStatus], **style: Any) -> str:
    import tabulate  # Few of the programs that import tffrun show a table.

    rows = [_row(status) for status in statuses]
    names = dict.fromkeys(name for row in rows for name in row)
    header = sorted(names, key=lambda name: name == "error")  # It is long, so last.
    cells = [[row.get(name) for name in header] for row in rows]
    return str(tabulate.tabulate(cells, header, disable_numparse=True, **style))


def _row(status: WorkerStatus) -> dict[str, str]:
    if status.error:
        return {"worker": status.address, "error": status.error}
    why = f" ({status.why})" if status.why else ""
    return {
        "worker": status.address,
        "devices": ", ".join(status.devices),
        "tffrun": status.tffrun_version,
        "TensorFlow": status.tensorflow_version,
        "running": f"{status.running_clients}/{status.slots}",
        "done": str(status.finished_clients),
        "cache": f"{status.cache_bytes >> 20}/{status.cache_budget >> 20} MB",
        "engine": (status.engine or "-") + why,
    }
