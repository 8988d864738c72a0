"""Who gets in when workers dial out. These workers only describe themselves."""

import contextlib
import queue
import shutil
import socket
import subprocess
from concurrent import futures
from pathlib import Path

import grpc
import portpicker
import pytest

import tffrun
from tests.cluster.proxy import Switch
from tests.workers import TOKEN, wait_until
from tffrun.transport import certificates as making
from tffrun.transport import framing, links, listener, ports, service, version
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.credentials import Credentials
from tffrun_worker import access, dialler

HEADERS = [version.header()]


@pytest.fixture
def address():
    return f"127.0.0.1:{portpicker.pick_unused_port()}"


@pytest.fixture
def dial(address, monkeypatch):
    monkeypatch.setattr(dialler, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(dialler, "_LONGEST_PAUSE_SECONDS", 0.05)

    def dial(name, token=None, tls=None, *, to=address, slots=1):
        def describe(*_):
            site.asked += 1
            return framing.chunks(pb.Description(slots=slots))

        own = access.trusting_drivers(Credentials.of(token, tls), (), "")
        site = dialler.Dialler(to, name, own, any_host=False)
        site.asked = 0
        site.serve({service.DESCRIBE: describe})
        started.callback(site.stop)
        return site

    with contextlib.ExitStack() as started:
        yield dial


def files(ca, cert, key):
    return tffrun.Certificates(cert, key, ca)


def member(name, ca="roster.pem"):
    return files(ca, f"{name}.pem", f"{name}.key")


def slots(cluster):
    return {worker.address: worker.error or worker.slots for worker in cluster.status()}


def refusal(site):
    try:
        site.check()
    except tffrun.Error as error:
        return str(error)


@contextlib.contextmanager
def calling(address, method):
    """Gives a function that sends a message, and the call."""
    outbox = queue.SimpleQueue()
    with grpc.insecure_channel(address) as channel:
        call = channel.stream_stream(method)(iter(outbox.get, None), metadata=HEADERS)
        try:
            yield (lambda message: outbox.put(message.SerializeToString())), call
        finally:
            outbox.put(None)


@contextlib.contextmanager
def mock_driver(address, tls, **methods):
    routes = {k: grpc.stream_stream_rpc_method_handler(v) for k, v in methods.items()}
    handler = grpc.method_handlers_generic_handler(service.DRIVER, routes)
    server = grpc.server(futures.ThreadPoolExecutor(), [handler])
    ports.bind(server, address, tls)
    server.start()
    try:
        yield
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize("first, second", ["ab", "ba"])
def test_workers_are_in_the_order_of_their_names(address, dial, first, second, caplog):
    caplog.set_level("INFO")
    dial(first)
    with futures.ThreadPoolExecutor() as threads:
        threads.submit(
            lambda: wait_until(lambda: "1 of 2" in caplog.text) and dial(second)
        )
        with tffrun.listen(address, workers=2) as cluster:
            assert cluster.addresses == ["a", "b"]


def test_site_finds_each_new_driver_and_says_so(address, dial, caplog):
    caplog.set_level("INFO")
    dial("north", TOKEN)
    for count in (1, 2):
        with tffrun.listen(address, token=TOKEN) as cluster:
            assert slots(cluster) == {"north": 1}
            assert caplog.text.count(f"The driver at {address} came") == count
        wait_until(lambda: caplog.text.count(f"{address} went") == count)  # noqa: B023


@pytest.mark.parametrize(
    "ours, theirs, reason",
    [
        (TOKEN, "another token that is long", "the tokens differ"),
        (TOKEN, None, "the driver needs a token, and the worker has none"),
        (None, TOKEN, "the worker has a token, and the driver has none"),
    ],
)
def test_tokens_that_differ_are_reported_on_both_sides(
    address, dial, ours, theirs, reason, caplog
):
    dial("north", ours)
    stranger = dial("south", theirs)

    with tffrun.listen(address, token=ours) as cluster:
        wait_until(lambda: f"go on trying: {reason}" in caplog.text)
        assert slots(cluster) == {"north": 1}

    assert caplog.text.count(f"Turned away a worker at 127.0.0.1: {reason}") == 1
    assert not (stranger.asked or refusal(stranger))
    assert TOKEN not in caplog.text


def test_too_few_workers_is_an_error_that_frees_the_port(address):
    for _ in range(2):
        with pytest.raises(tffrun.Error, match=f"0 of 2 workers dialled {address}"):
            tffrun.listen(address, workers=2, timeout=0)


@pytest.mark.parametrize("token", [None, "another token that is long"])
def test_whoever_answers_without_the_token_gets_no_call(address, dial, token, caplog):
    calls, tls = [], None
    if token:  # It lets any caller in.
        tls = grpc.ssl_server_credentials([making.authority_of(token).pair])

    with mock_driver(address, tls, Join=lambda *_: calls.append(1)):
        site = dial("north", TOKEN)
        wait_until(lambda: "TLS" in caplog.text)

    assert not (calls or site.asked)


def test_second_worker_with_a_name_in_use_is_refused(address, dial):
    dial("north", slots=1)
    with tffrun.listen(address) as cluster:
        second = dial("north", slots=2)

        assert "name north is in use" in wait_until(lambda: refusal(second))
        assert slots(cluster) == {"north": 1}


def test_site_gets_its_name_back_from_a_link_that_died_unnoticed(
    address, dial, monkeypatch
):
    switch = Switch("north")
    switch.put_through(address)
    first = dial("north", to=switch.flags[0].partition("=")[2])
    with contextlib.closing(switch), tffrun.listen(address) as cluster:
        switch.hold("requests", "replies")
        first.stop()
        monkeypatch.setattr(links, "PROBE_SECONDS", 0.2)
        dial("north", slots=2)

        wait_until(lambda: slots(cluster) == {"north": 2})
    switch.shut()


def test_further_worker_waits_for_the_next_driver(address, dial, caplog):
    first = dial("north")
    with tffrun.listen(address) as cluster:
        dial("east")
        wait_until(lambda: "go on trying: The driver has the 1 worker" in caplog.text)
        first.stop()
        wait_until(lambda: "has not dialled again" in str(slots(cluster)["north"]))

    with tffrun.listen(address) as cluster:
        assert cluster.addresses == ["east"]


def test_stalled_strangers_hold_up_nobody(address, dial, monkeypatch):
    monkeypatch.setattr(listener, "HANDSHAKE_SECONDS", 3600)
    first, (host, port) = dial("north"), address.split(":")
    with tffrun.listen(address) as cluster, contextlib.ExitStack() as stack:
        for words in (b"", b"PRI * HTTP/2", b"GET / HTTP/1.1\r\n\r\n"):
            stack.enter_context(socket.create_connection((host, port))).sendall(words)
        for _ in range(40):
            stack.enter_context(calling(address, service.JOIN))
        first.stop()
        dial("north", slots=2)

        wait_until(lambda: slots(cluster) == {"north": 2})


def test_stalled_handshake_and_unknown_ticket_are_ended(address, dial, monkeypatch):
    dial("north")
    with tffrun.listen(address):
        monkeypatch.setattr(listener, "HANDSHAKE_SECONDS", 0.2)
        with calling(address, service.JOIN) as (_, call):
            assert call.details() == "Too slow."
        with calling(address, service.ANSWER) as (send, call):
            send(pb.Ticket(ticket=b"1"))
            assert call.details() == "No call has that ticket."


def test_name_is_the_certificates(certificates, address, dial, caplog):
    ca, key, cert = (
        Path(n).read_bytes() for n in ("ca.pem", "driver.key", "driver.pem")
    )
    tls = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
    wrong = [
        ("ca.pem", None, None),
        ("ca.pem", "stranger.pem", "stranger.key"),
        ("other.pem", "driver.pem", "driver.key"),  # It does not trust the driver.
    ]
    others = [dial("other", tls=files(*each)) for each in wrong]
    others.append(dial("plain"))
    dial("north", tls=files("ca.pem", "worker.pem", "worker.key"))

    with tffrun.listen(address, credentials=tls) as cluster:
        assert slots(cluster) == {"worker": 1}
        wait_until(lambda: "TLS handshake failed" in caplog.text)

    assert "--name is ignored, as the certificate says worker" in caplog.text
    assert not any(site.asked for site in others)


def test_token_names_a_site_where_only_the_driver_has_a_certificate(
    certificates, address, dial
):
    tls = files(None, "driver.pem", "driver.key")
    dial("north", TOKEN, files("ca.pem", None, None))

    with tffrun.listen(address, token=TOKEN, credentials=tls) as cluster:
        assert slots(cluster) == {"north": 1}


@pytest.mark.parametrize(
    "arguments, reason",
    [
        ({"address": "127.0.0.1"}, "has no port"),
        ({"workers": 0}, "must be a positive number"),
        ({"workers": ["north"]}, "must be a positive number"),
        ({"workers": 3, "sites": "a,b"}, "--sites names only 2"),
        ({"workers": 2, "quorum": 3}, "--quorum must be from 1 to"),
        ({"credentials": grpc.ssl_channel_credentials()}, "ssl_server_credentials"),
    ],
)
def test_bad_arguments_are_named(address, arguments, reason):
    with pytest.raises(tffrun.Error, match=reason):
        tffrun.listen(**{"address": address} | arguments)


def test_port_in_use_is_named():
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, pytest.raises(tffrun.Error, match="is in use"):
        tffrun.listen(f"127.0.0.1:{taken.getsockname()[1]}")


@pytest.mark.parametrize("name", ["", " ", "two\nlines", "x" * 300])
def test_unusable_name_is_refused(dial, name):
    with pytest.raises(tffrun.Error, match="printable characters"):
        dial(name)


def test_a_driver_waits_for_its_roster_and_drops_a_site_that_leaves_it(
    roster, address, dial, caplog
):
    roster("at_driver.pem", "driver", "north", "south")
    for name in "north", "south":
        dial(None, tls=member(name))

    with tffrun.listen(
        address, credentials=member("driver", "at_driver.pem")
    ) as cluster:
        assert slots(cluster) == {"north": 1, "south": 1}
        roster("at_driver.pem", "driver", "north")
        assert slots(cluster)["south"] != 1
        wait_until(lambda: "go on trying: the worker south is not in" in caplog.text)
        roster("at_driver.pem", "driver", "north", "south")
        wait_until(lambda: slots(cluster) == {"north": 1, "south": 1})


def test_a_site_leaves_a_driver_that_it_has_taken_out_of_its_roster(
    roster, address, dial, caplog
):
    roster("at_north.pem", "driver", "north")
    dial(None, tls=member("north", "at_north.pem"))

    with tffrun.listen(address, 1, credentials=member("driver")) as cluster:
        roster("at_north.pem", "north")
        assert slots(cluster)["north"] != 1
        wait_until(lambda: "no longer lists the driver" in caplog.text)


@pytest.mark.parametrize(
    "own, listed, reason",
    [
        ("east", "driver", "the worker east is not in the driver's roster"),
        ("new/north", "driver", "the worker north has the wrong key"),
        ("north", "new/driver", "the driver has the wrong key"),
        ("north", "south", "the driver is not in the worker's roster"),
    ],
)
def test_a_wrong_key_or_roster_is_named_on_both_sides(
    roster, address, dial, caplog, own, listed, reason
):
    Path("new").mkdir()
    for name in "north", "driver":
        for end, content in zip(("key", "pem"), making.new_member(name), strict=True):
            Path(f"new/{name}.{end}").write_bytes(content)
    roster("unused.pem", "east")
    wrong = dial(None, tls=member(own, f"{listed}.pem"))
    dial(None, tls=member("south"))

    with tffrun.listen(address, 1, credentials=member("driver")) as cluster:
        wait_until(lambda: f"go on trying: {reason}" in caplog.text)
        assert cluster.addresses == ["south"]

    assert caplog.text.count(f"Turned away a worker at 127.0.0.1: {reason}") == 1
    assert not wrong.asked


def test_no_member_can_pass_for_the_driver(roster, address, dial):
    north = dial(None, tls=member("north"))

    with pytest.raises(
        tffrun.Error, match="south is not in the worker's roster, or is no"
    ):
        tffrun.listen(address, credentials=member("south"), timeout=3)
    assert not north.asked


def test_only_the_named_sites_join(address, dial, caplog):
    dial("east", TOKEN)
    with futures.ThreadPoolExecutor() as threads:
        refused = "go on trying: east is not one of the driver's --sites"
        threads.submit(
            lambda: wait_until(lambda: refused in caplog.text) and dial("north", TOKEN)
        )
        with tffrun.listen(address, sites=["north"], token=TOKEN) as cluster:
            assert cluster.addresses == ["north"]


def test_sites_must_be_in_the_roster(roster, address):
    with pytest.raises(
        tffrun.Error, match="names west, but the roster's sites are north"
    ):
        tffrun.listen(address, sites="north,west", credentials=member("driver"))


def test_with_a_quorum_a_site_can_join_late(address, dial, monkeypatch):
    monkeypatch.setattr(links, "LINGER_SECONDS", 0)
    dial("south")
    with tffrun.listen(address, 2, quorum=1) as cluster:
        assert cluster.addresses == ["south"]
        dial("north", slots=2)
        wait_until(lambda: slots(cluster) == {"south": 1, "north": 2})


@pytest.fixture
def http_proxy(tmp_path):
    """Debian's tinyproxy, which asks for a password. Yields its address and its log."""
    if not shutil.which("tinyproxy"):
        pytest.skip("There is no tinyproxy.")
    port, log = portpicker.pick_unused_port(), tmp_path / "proxy.log"
    lines = (
        f"Port {port}",
        "Listen 127.0.0.1",
        "BasicAuth site s3cret",
        f'LogFile "{log}"',
    )
    (tmp_path / "proxy.conf").write_text("\n".join(lines) + "\n")
    with subprocess.Popen(
        ["tinyproxy", "-d", "-c", tmp_path / "proxy.conf"]
    ) as process:
        try:
            wait_until(lambda: log.exists() and "Accepting" in log.read_text())
            yield f"127.0.0.1:{port}", log
        finally:
            process.kill()


@pytest.mark.parametrize("variable", ["https_proxy", "HTTPS_PROXY", "http_proxy"])
@pytest.mark.parametrize("exempt", ["example.org", "example.org,127.0.0.1"])
def test_a_site_dials_through_the_proxy_in_the_environment(
    address, dial, http_proxy, monkeypatch, variable, exempt
):
    proxy, log = http_proxy
    monkeypatch.setenv(variable, f"http://site:s3cret@{proxy}/")
    monkeypatch.setenv("no_proxy", exempt)
    dial("north", TOKEN)

    with tffrun.listen(address, token=TOKEN) as cluster:
        assert slots(cluster) == {"north": 1}
        is_proxied = 'Established connection to host "127.0.0.1"' in log.read_text()

    assert is_proxied == (exempt == "example.org")


def test_a_proxy_that_refuses_is_named_without_its_password(
    dial, http_proxy, monkeypatch, caplog
):
    monkeypatch.setenv("https_proxy", f"site:wr0ng@{http_proxy[0]}")
    dial("north", TOKEN)

    wait_until(lambda: "the proxy answered with HTTP status 40" in caplog.text)
    assert f"through the proxy {http_proxy[0]}" in caplog.text
    assert "wr0ng" not in caplog.text


def test_a_roster_with_two_certificates_for_one_name_is_refused(roster, address):
    with open("roster.pem", "ab") as file:
        file.write(
            Path("north.pem").read_bytes() + making.new_member("driver").certificate
        )

    with pytest.raises(tffrun.Error, match="two certificates for driver"):
        tffrun.listen(address, credentials=member("driver"))
