import contextlib

import pytest

from tests.cluster.certificates import issue
from tests.cluster.gated import GatedRound
from tests.cluster.links import FLAGS, Ports, Sites
from tests.cluster.proxy import Proxy, Switch
from tffrun.transport.certificates import new_member


@pytest.fixture
def gated(tmp_path):
    held = GatedRound(tmp_path)
    yield held
    held.release()


@pytest.fixture
def proxy():
    with contextlib.ExitStack() as opened:
        yield lambda target: opened.enter_context(contextlib.closing(Proxy(target)))


@pytest.fixture(scope="session")
def switches(start_shared_worker):
    """By name, those of two workers that dial out, and that tests share."""
    switches = {name: Switch(name) for name in ("north", "south")}
    for switch in switches.values():
        switch.worker = start_shared_worker(*switch.flags, *FLAGS)
    yield switches
    for switch in switches.values():
        switch.shut()


@pytest.fixture
def sites(switches, start_worker):
    with Sites(switches, start_worker) as opened:
        yield opened


@pytest.fixture
def ports(addresses, start_worker):
    with Ports(addresses, start_worker) as opened:
        yield opened


@pytest.fixture(params=["ports", "sites"])
def links(request):
    """Each kind of link in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def certificates(tmp_path, monkeypatch):
    authority = issue(tmp_path, "ca")
    issue(tmp_path, "worker", authority)
    issue(tmp_path, "driver", authority)
    issue(tmp_path, "stranger", issue(tmp_path, "other"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def roster(tmp_path, monkeypatch):
    """Writes a roster, and keys for any new names. roster.pem has three members."""

    def write(file, *names):
        for name in names:
            if not (tmp_path / f"{name}.pem").exists():
                for end, content in zip(("key", "pem"), new_member(name), strict=True):
                    (tmp_path / f"{name}.{end}").write_bytes(content)
        listed = [(tmp_path / f"{name}.pem").read_bytes() for name in names]
        (tmp_path / file).write_bytes(b"".join(listed))

    monkeypatch.chdir(tmp_path)
    write("roster.pem", "driver", "north", "south")
    return write
