"""Limits on cores and memory, read from made-up cgroup trees."""

import os
import types

import psutil
import pytest

from tffrun.engines import host

GB = 2**30
UNLIMITED = 9223372036854771712  # As version 1 writes it.


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Writes cgroups for a host with 64 cores, and 100 of its 128 GB available."""
    memory = types.SimpleNamespace(total=128 * GB, available=100 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(host, "_PROCESS", tmp_path)

    def write(membership, mounts, files):
        lines = [
            f"36 27 0:32 {root} {tmp_path}/{folder} rw shared:9 - {kind} none {options}"
            for root, folder, kind, options in [("/", "disk", "ext4", "rw"), *mounts]
        ]
        files = {"cgroup": membership, "mountinfo": "\n".join(lines), **files}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.fixture
def version_2(tree):
    return lambda files: tree("0::/pod/box", [("/", "v2", "cgroup2", "rw")], files)


@pytest.mark.parametrize(
    "own, parent, expected",
    [
        ("max", "max", 64),
        (200_000, "max", 2),
        (250_000, 800_000, 3),
        (800_000, 400_000, 4),
        (10_000, "max", 1),
        (9_900_000, "max", 64),
    ],
)
def test_cores_follow_the_tightest_quota(version_2, own, parent, expected):
    version_2(
        {"v2/pod/box/cpu.max": f"{own} 100000", "v2/pod/cpu.max": f"{parent} 100000"}
    )

    assert host.cores() == expected


@pytest.mark.parametrize(
    "limits, gigabytes",
    [
        ({"box/memory.max": "max"}, 100),
        ({"box/memory.max": 8 * GB}, 6),
        ({"box/memory.max": 8 * GB, "box/memory.high": 4 * GB}, 2),
        ({"box/memory.max": 8 * GB, "memory.max": 10 * GB}, 1),
        ({"box/memory.max": 120 * GB}, 100),
        ({"box/memory.max": 1 * GB}, 0),
    ],
)
def test_memory_is_what_the_tightest_limit_leaves(version_2, limits, gigabytes):
    files = {
        "memory.current": 9 * GB,
        "box/memory.current": 5 * GB,
        "box/memory.stat": f"anon {2 * GB}\ninactive_file {3 * GB}",
        **limits,
    }
    version_2({f"v2/pod/{name}": content for name, content in files.items()})

    assert host.available_memory() == gigabytes * GB


def test_memory_is_read_afresh(version_2):
    for used in (1, 3):
        version_2({"v2/memory.max": 8 * GB, "v2/memory.current": used * GB})

        assert host.available_memory() == (8 - used) * GB


@pytest.mark.parametrize(
    "root, below", [("/", "docker/box/"), ("/docker/box", "")], ids=["host", "docker"]
)
@pytest.mark.parametrize(
    "quota, limit, cores, gigabytes",
    [(150_000, 8 * GB, 3, 6), (-1, UNLIMITED, 64, 100)],
)
def test_version_1_binds_too(tree, root, below, quota, limit, cores, gigabytes):
    tree(
        "4:memory:/docker/box\n3:cpuset:/\n2:cpu,cpuacct:/docker/box\n0::/",
        [
            (root, r"the\040cpu", "cgroup", "rw,cpu,cpuacct"),
            (root, "memory", "cgroup", "rw,memory"),
            ("/", "unified", "cgroup2", "rw"),
        ],
        {
            f"the cpu/{below}cpu.cfs_quota_us": quota,
            f"the cpu/{below}cpu.cfs_period_us": 50_000,
            f"memory/{below}memory.limit_in_bytes": limit,
            f"memory/{below}memory.usage_in_bytes": 5 * GB,
            f"memory/{below}memory.stat": f"total_inactive_file {3 * GB}",
        },
    )

    assert (host.cores(), host.available_memory()) == (cores, gigabytes * GB)


def test_without_cgroups_the_host_is_the_limit(tree):
    assert (host.cores(), host.available_memory()) == (64, 100 * GB)
