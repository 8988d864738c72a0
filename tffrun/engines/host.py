"""The cores and memory that this process may use, which a container can limit."""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")

# A limit, its usage, and the page cache in that usage which the kernel can drop.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def cores() -> int:
    """Returns how many cores this process can keep busy. Part of one counts as one."""
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    else:
        count = os.cpu_count() or 1
    for group in _groups(_PROCESS, "cpu"):
        match _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]:
            case [quota, period] if quota.isdigit():
                count = min(count, math.ceil(int(quota) / int(period)))
    return count


def available_memory() -> int:
    """Returns how many more bytes this process can take, as of now."""
    memory = psutil.virtual_memory()
    available = memory.available
    for group in _groups(_PROCESS, "memory"):
        for limit_file, usage_file, cache_key in _MEMORY_FILES:
            limit = _number(group / limit_file)
            if limit is None or limit >= memory.total:
                continue
            words = _words(group / "memory.stat")
            cache = dict(zip(words[::2], words[1::2], strict=False)).get(cache_key, 0)
            used = max(0, (_number(group / usage_file) or 0) - int(cache))
            available = min(available, limit - used)
    return max(0, available)


@functools.cache
def _groups(process: Path, controller: str) -> list[Path]:
    """Returns the folders of the process's cgroup and those above. They all bind."""
    paths = {}  # By controller. Version 2 has one tree for all, with an empty name.
    for line in _text(process / "cgroup").splitlines():
        _, names, path = line.split(":", 2)
        paths.update(dict.fromkeys(names.split(","), PurePosixPath(path)))
    tree = controller if controller in paths else ""
    found = []
    for root, folder in _mounts(process, tree):
        # A container may have only its own part of the tree mounted.
        if tree in paths and paths[tree].is_relative_to(root):
            below = paths[tree].relative_to(root)
            found += [folder / part for part in (below, *below.parents)]
    return found


def _mounts(process: Path, tree: str) -> Iterator[tuple[str, Path]]:
    """Yields each cgroup of `tree` that is mounted, and where."""
    for line in _text(process / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split()
        names = {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, [])
        if tree in names:
            root, folder = map(_unescape, mount.split()[3:5])
            yield root, Path(folder)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _number(file: Path) -> int | None:
    text = _text(file).strip()
    return int(text) if text.isdigit() else None


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
