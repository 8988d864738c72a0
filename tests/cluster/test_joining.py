"""Who gets in when workers dial out. These workers only describe themselves."""

import contextlib
import queue
import socket
from concurrent import futures

import grpc
import portpicker
import pytest

import tffrun
from tests.cluster.proxy import Switch
from tests.workers import wait_until
from tffrun.transport import (
    credentials,
    framing,
    links,
    listener,
    proofs,
    service,
    version,
)
from tffrun.transport import protocol_pb2 as pb
from tffrun_worker import dialler

TOKEN = "a-long-secret"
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

        site = dialler.Dialler(to, name, token, tls, any_host=False)
        site.asked = 0
        site.serve({service.DESCRIBE: describe})
        started.callback(site.stop)
        return site

    with contextlib.ExitStack() as started:
        yield dial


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
def mock_driver(address, **methods):
    routes = {k: grpc.stream_stream_rpc_method_handler(v) for k, v in methods.items()}
    handler = grpc.method_handlers_generic_handler(service.DRIVER, routes)
    server = grpc.server(futures.ThreadPoolExecutor(), [handler])
    server.add_insecure_port(address)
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
    "ours, theirs", [(TOKEN, "other"), (TOKEN, None), (None, TOKEN)]
)
def test_tokens_that_differ_are_reported_on_both_sides(
    address, dial, ours, theirs, caplog
):
    dial("north", ours)
    stranger = dial("south", theirs)

    with tffrun.listen(address, token=ours) as cluster:
        wait_until(lambda: "go on trying: The tokens differ" in caplog.text)
        assert slots(cluster) == {"north": 1}

    assert caplog.text.count("Turned away a worker at 127.0.0.1: The tokens") == 1
    assert not (stranger.asked or refusal(stranger))
    assert TOKEN not in caplog.text


def test_too_few_workers_is_an_error_that_frees_the_port(address):
    for _ in range(2):
        with pytest.raises(tffrun.Error, match=f"0 of 2 workers dialled {address}"):
            tffrun.listen(address, workers=2, timeout=0)


def test_token_is_not_sent_and_a_recorded_claim_does_not_get_in(address, dial):
    claims = queue.SimpleQueue()

    def join(requests, context):
        yield pb.Challenge(nonce=proofs.nonce()).SerializeToString()
        claims.put((next(requests), str(context.invocation_metadata())))

    with mock_driver(address, Join=join):
        site = dial("north", TOKEN)
        claim, headers = claims.get(timeout=60)
        site.stop()
    assert TOKEN not in str(claim) + headers

    dial("south", TOKEN)
    with (
        tffrun.listen(address, token=TOKEN),
        calling(address, service.JOIN) as (send, call),
    ):
        next(call)
        send(pb.Claim.FromString(claim))
        with pytest.raises(grpc.RpcError, match="The tokens differ"):
            next(call)


def test_driver_that_sends_back_the_workers_proof_gets_no_work(address, dial, caplog):
    def join(requests, _):
        yield pb.Challenge().SerializeToString()
        proof = pb.Claim.FromString(next(requests)).proof
        yield pb.Welcome(proof=proof, patience=60).SerializeToString()
        yield pb.Ring(method=service.DESCRIBE).SerializeToString()

    with mock_driver(address, Join=join):
        site = dial("north", TOKEN)
        wait_until(lambda: "does not have the token" in caplog.text)

    assert not site.asked


def test_call_on_which_the_driver_does_not_prove_itself_is_not_run(address, dial):
    replies = queue.SimpleQueue()

    def join(requests, _):
        yield b""
        claim = pb.Claim.FromString(next(requests))
        proof = proofs.Proofs(proofs.key_from(TOKEN), pb.Challenge(), claim).of(
            "driver"
        )
        yield pb.Welcome(proof=proof, patience=60).SerializeToString()
        yield pb.Ring(method=service.DESCRIBE, ticket=b"1").SerializeToString()
        next(requests, None)

    def answer(requests, _):
        try:
            yield next(requests)
            replies.put(next(requests))
        finally:
            replies.put(None)

    with mock_driver(address, Join=join, Answer=answer):
        site = dial("north", TOKEN)
        assert replies.get(timeout=60) is None

    assert not site.asked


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
    first, (host, port) = dial("north", TOKEN), address.split(":")
    with (
        tffrun.listen(address, token=TOKEN) as cluster,
        contextlib.ExitStack() as stack,
    ):
        for words in (b"", b"PRI * HTTP/2", b"GET / HTTP/1.1\r\n\r\n"):
            stack.enter_context(socket.create_connection((host, port))).sendall(words)
        for _ in range(40):
            next(stack.enter_context(calling(address, service.JOIN))[1])
        first.stop()
        dial("north", TOKEN, slots=2)

        wait_until(lambda: slots(cluster) == {"north": 2})


def test_stalled_handshake_and_unknown_ticket_are_ended(address, dial, monkeypatch):
    dial("north")
    with tffrun.listen(address):
        monkeypatch.setattr(listener, "HANDSHAKE_SECONDS", 0.2)
        with calling(address, service.JOIN) as (_, call):
            next(call)
            assert call.details() == "Too slow."
        with calling(address, service.ANSWER) as (send, call):
            send(pb.Ticket(ticket=b"1"))
            assert call.details() == "No call has that ticket."


def test_name_is_the_certificates(certificates, address, dial, caplog):
    tls = credentials.for_listening("ca.pem", "driver.pem", "driver.key")
    files = [
        ("ca.pem", None, None),
        ("ca.pem", "stranger.pem", "stranger.key"),
        ("other.pem", "driver.pem", "driver.key"),  # It does not trust the driver.
    ]
    others = [dial("other", tls=credentials.for_dialling(*each)) for each in files]
    others.append(dial("plain"))
    dial("north", tls=credentials.for_dialling("ca.pem", "worker.pem", "worker.key"))

    with tffrun.listen(address, credentials=tls) as cluster:
        assert slots(cluster) == {"worker": 1}
        wait_until(lambda: "TLS handshake failed" in caplog.text)

    assert "--name is ignored, as the certificate says worker" in caplog.text
    assert not any(site.asked for site in others)


def test_token_names_a_site_where_only_the_driver_has_a_certificate(
    certificates, address, dial
):
    tls = credentials.for_listening(None, "driver.pem", "driver.key")
    dial("north", TOKEN, credentials.for_dialling("ca.pem", None, None))

    with tffrun.listen(address, token=TOKEN, credentials=tls) as cluster:
        assert slots(cluster) == {"north": 1}


@pytest.mark.parametrize(
    "arguments, reason",
    [
        ({"address": "127.0.0.1"}, "has no port"),
        ({"workers": 0}, "must be a positive number"),
        ({"workers": ["north"]}, "must be a positive number"),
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
