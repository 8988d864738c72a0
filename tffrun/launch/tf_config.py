"""Reads TF_CONFIG, the variable in which TensorFlow jobs describe their cluster.

    {"cluster": {"chief": ["c:8000"], "worker": ["a:8000", "b:8000"]},
     "task": {"type": "worker", "index": 1}}

The `worker` job runs tffrun-worker. The driver is the chief, or has no task.
"""

import dataclasses
import ipaddress
import json
import os
import re
import socket
from collections.abc import Iterable, Iterator
from typing import Any

from tffrun import errors

_CHIEF_JOBS = ("chief", "master")
_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[^]]*)\]|(?P<name>[\w.-]*))(?::(?P<port>[^:/]*))?"
)


@dataclasses.dataclass(frozen=True)
class Task:
    """One process of the cluster. An IPv6 `host` has no brackets."""

    job: str
    index: int
    host: str
    port: int

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def name(self) -> str:
        return f"{self.job} {self.index}"


@dataclasses.dataclass(frozen=True)
class TfConfig:
    """The tasks of every job, and the one that this process is, if any."""

    tasks: tuple[Task, ...]
    task: Task | None = None

    @property
    def workers(self) -> tuple[Task, ...]:
        return tuple(task for task in self.tasks if task.job == "worker")

    @property
    def chief(self) -> Task | None:
        return next((task for task in self.tasks if task.job in _CHIEF_JOBS), None)


def from_environment() -> TfConfig | None:
    """Parses TF_CONFIG. Returns None if it is unset, blank or lists no task."""
    text = os.environ.get("TF_CONFIG", "")
    if not text.strip():
        return None
    config = parse(text)
    return config if config.tasks else None


def parse(text: str) -> TfConfig:
    """Parses the text of a TF_CONFIG, or raises an `Error` that names the field."""
    try:
        document = json.loads(text, object_pairs_hook=_without_repeated_keys)
    except json.JSONDecodeError as error:
        raise errors.Error(
            f"TF_CONFIG is not valid JSON: {error.msg} (line {error.lineno}, column "
            f"{error.colno}). JSON needs double quotes, so in a shell put single "
            "quotes around the whole value."
        ) from None
    _require(document, dict, "the whole value", 'an object with a "cluster"')
    if document and "cluster" not in document:
        raise _invalid("cluster", f"is missing. Its keys are {', '.join(document)}.")

    tasks = tuple(_read_cluster(document.get("cluster", {})))
    _check_distinct_addresses(tasks)
    _check_one_chief(tasks)
    return TfConfig(tasks, _find_task(document.get("task", {}), tasks))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(text: str) -> tuple[str, int]:
    """Splits `host:port` or `[ipv6]:port`, or raises an `Error` that says why not."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or (match["ipv6"] is not None and not _is_ipv6(match["ipv6"])):
        raise errors.Error(
            f"{text!r} is not an address. Write host:port, or [address]:port for IPv6."
        )
    host, port = match["ipv6"] or match["name"], match["port"]
    if not host:
        raise errors.Error(f"{text!r} has no host. Write host:port.")
    if not port:
        example = f"{text.strip().rstrip(':')}:8000"
        raise errors.Error(f"{text!r} has no port. Write, for example, {example}.")
    if not (re.fullmatch("[0-9]{1,5}", port) and 1 <= int(port) <= 65535):
        raise errors.Error(f"{text!r} has a bad port. Use a number from 1 to 65535.")
    return host, int(port)


def mismatch(config: TfConfig) -> str | None:
    """Returns a warning if this host seems to be another worker than `config.task`.

    It says nothing without evidence: behind NAT no task looks local, and a name
    that does not resolve may be this host's.
    """
    task = config.task
    if task is None or _is_local(task.host) is not False:
        return None
    local = [worker for worker in config.workers if _is_local(worker.host)]
    if not local:
        return None
    candidates = " or ".join(f"{worker.name} ({worker.address})" for worker in local)
    return (
        f"TF_CONFIG says this is {task.name} ({task.address}), but this host seems to "
        f"be {candidates}. Check task.index: each process needs its own."
    )


def _read_cluster(cluster: Any) -> Iterator[Task]:
    _require(cluster, dict, "cluster", "an object of job names and address lists")
    for job, addresses in cluster.items():
        _require(addresses, list, f"cluster.{job}", 'a list of "host:port"')
        for index, address in enumerate(addresses):
            field = f"cluster.{job}[{index}]"
            _require(address, str, field, 'a string, "host:port"')
            try:
                host, port = split_address(address)
            except errors.Error as error:
                raise _invalid(field, f"is wrong: {error}") from None
            yield Task(job, index, host, port)


def _check_distinct_addresses(tasks: Iterable[Task]) -> None:
    owners: dict[tuple[str, int], Task] = {}
    for task in tasks:
        host = ipaddress.ip_address(task.host) if _is_ipv6(task.host) else task.host
        owner = owners.setdefault((str(host).lower(), task.port), task)
        if owner is not task:
            raise _invalid(
                _field(task),
                f"repeats {task.address}, the address of {_field(owner)}. Tasks on "
                "one host need a port each.",
            )


def _check_one_chief(tasks: Iterable[Task]) -> None:
    chiefs = [task for task in tasks if task.job in _CHIEF_JOBS]
    if len(chiefs) > 1:
        raise _invalid(
            _field(chiefs[1]), f"is a second chief. Keep only {_field(chiefs[0])}."
        )


def _find_task(entry: Any, tasks: tuple[Task, ...]) -> Task | None:
    if entry is None or entry == {}:
        return None
    _require(entry, dict, "task", 'an object with a "type" and an "index"')
    job = entry.get("type")
    _require(job, str, "task.type", "the name of a job")
    peers = [task for task in tasks if task.job == job]
    if not peers:
        jobs = ", ".join(dict.fromkeys(task.job for task in tasks)) or "none"
        raise _invalid("task.type", f"is {job!r}, but the jobs with tasks are: {jobs}.")

    # Only a job of one may leave its index out, or every host would be task 0.
    index = entry.get("index", 0 if len(peers) == 1 else None)
    # Templates often quote the number, and TensorFlow takes that.
    if isinstance(index, str) and re.fullmatch("-?[0-9]+", index):
        index = int(index)
    _require(index, int, "task.index", "a whole number")
    if not 0 <= index < len(peers):
        raise _invalid(
            "task.index",
            f"is {index}, but cluster.{job} has indexes from 0 to {len(peers) - 1}.",
        )
    return peers[index]


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object. Left to itself, `json` drops all but a key's last value."""
    result = {}
    for key, value in pairs:
        if key in result:
            raise _invalid(f"the key {key!r}", "is given twice. Merge the two.")
        result[key] = value
    return result


def _require(value: Any, kind: type, field: str, expected: str) -> None:
    if type(value) is not kind:  # `isinstance` would take true for an index.
        found = "missing" if value is None else json.dumps(value)
        raise _invalid(field, f"must be {expected}, but is {found}.")


def _invalid(field: str, problem: str) -> errors.Error:
    return errors.Error(f"In TF_CONFIG, {field} {problem}")


def _field(task: Task) -> str:
    return f"cluster.{task.job}[{task.index}]"


def _is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True


def _is_local(host: str) -> bool | None:
    """Whether an address of `host` can be bound here. None if it does not resolve."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    for family, kind, protocol, _, address in found:
        try:
            with socket.socket(family, kind, protocol) as probe:
                probe.bind(address)
        except OSError:
            continue
        return True
    return False
