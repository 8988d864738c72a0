"""Asks workers how they are, and lays the answers out as a table."""

import concurrent.futures
import dataclasses
import html
from collections.abc import Sequence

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
    rows = _rows(statuses)
    widths = [
        max(len(row[column]) for row in rows if column < len(row) - 1)
        for column in range(len(rows[0]) - 1)
    ]
    return "\n".join(
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in rows
    )


def as_html(statuses: Sequence[WorkerStatus]) -> str:
    def line(row: list[str], tag: str) -> str:
        cells = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        return f"<tr>{cells}</tr>"

    header, *rows = _rows(statuses)
    return f"<table>{line(header, 'th')}{''.join(line(r, 'td') for r in rows)}</table>"


def _rows(statuses: Sequence[WorkerStatus]) -> list[list[str]]:
    header = ["worker", "devices", "tffrun", "TensorFlow", "running", "done"]
    header += ["cache", "engine"]
    return [header] + [
        [status.address, status.error]
        if status.error
        else [
            status.address,
            ", ".join(status.devices),
            status.tffrun_version,
            status.tensorflow_version,
            f"{status.running_clients}/{status.slots}",
            str(status.finished_clients),
            f"{status.cache_bytes >> 20}/{status.cache_budget >> 20} MB",
            f"{status.engine} ({status.why})" if status.why else status.engine or "-",
        ]
        for status in statuses
    ]
