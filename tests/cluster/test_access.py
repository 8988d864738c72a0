"""Who may call a worker with a port."""

import os
import subprocess
import threading
from pathlib import Path

import grpc
import numpy as np
import portpicker
import psutil
import pytest
import tensorflow_federated as tff
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tffrun
from tests.cluster.certificates import issue
from tests.cluster.gated import VALUES
from tests.computations import on_each_client
from tests.workers import TOKEN, health, wait_until
from tffrun.driver import status
from tffrun.launch import discovery
from tffrun.transport import certificates as making
from tffrun.transport import credential_files, ports, service, version
from tffrun.transport.credentials import Credentials

OTHER_TOKEN = "another token that is long"
PROBE = portpicker.pick_unused_port()
STOCK_METHOD = "/tensorflow_federated.v0.ExecutorGroup/CreateValue"


@pytest.fixture(scope="module")
def guarded(start_lasting_worker, tmp_path_factory):
    file = tmp_path_factory.mktemp("token") / "token"
    file.write_text(TOKEN + "\n")
    return start_lasting_worker(f"--token_file={file}", f"--health_port={PROBE}")


def test_the_token_opens_a_worker_and_shows_nowhere(guarded, gated, monkeypatch):
    with tffrun.connect(guarded.address, token=TOKEN) as cluster:
        assert gated.run()[2] == VALUES
        shown = repr(cluster) + repr(vars(cluster._links[0]))
    monkeypatch.setenv("TFFRUN_TOKEN", TOKEN)
    tffrun.connect(guarded.address).close()

    command = psutil.Process(guarded.process.pid).cmdline()
    assert TOKEN not in shown + guarded.ready_line + guarded.log() + " ".join(command)


def test_a_token_alone_hides_the_token_and_all_that_is_sent(guarded, proxy, addresses):
    secret = np.frombuffer(b"a patient's data" * 100, np.int32)
    echo = on_each_client(
        tff.tensorflow.computation(lambda x: x + 0, tff.TensorType(np.int32, [400]))
    )

    def overheard(address, token):
        wire = proxy(address)
        with tffrun.connect(wire.address, token=token):
            np.testing.assert_array_equal(echo([secret]), [secret])
        return bytes(wire.from_driver), bytes(wire.from_worker)

    assert all(b"patient" in each for each in overheard(addresses[0], None))
    for each in overheard(guarded.address, TOKEN):
        assert b"patient" not in each and TOKEN.encode() not in each


@pytest.mark.parametrize(
    "token, reason", [(None, "worker needs a token"), (OTHER_TOKEN, "tokens differ")]
)
def test_both_sides_say_why_a_driver_was_refused(guarded, token, reason):
    with pytest.raises(tffrun.Error, match=f"{guarded.address}: .*{reason}") as error:
        tffrun.connect(guarded.address, token=token, timeout=250)

    assert OTHER_TOKEN not in str(error.value)
    assert guarded.log().count(reason) == 1
    assert "ssl_transport_security" not in guarded.log()


def test_a_driver_with_a_token_does_not_fall_back_to_plain_text(addresses):
    with pytest.raises(
        tffrun.Error, match="driver has a token, and the worker has none"
    ):
        tffrun.connect(addresses[0], token=TOKEN)


def calling_with(address, pair, trusted, host, method=service.DESCRIBE):
    """Returns the status of a call on which nothing is sent."""
    tls, done = grpc.ssl_channel_credentials(trusted, *pair), threading.Event()
    never_sends = (b"" for _ in iter(done.wait, True))
    options = [("grpc.ssl_target_name_override", host)]
    with grpc.secure_channel(address, tls, options) as channel:
        call = channel.stream_stream(method)
        code = call(never_sends, timeout=60, metadata=[version.header()]).code()
    done.set()
    return code


def signed_by(pair, name):
    """Returns a new key, with a certificate that `pair` has issued."""
    issuer = x509.load_pem_x509_certificate(pair.certificate).subject
    issue(Path(), name, (issuer, serialization.load_pem_private_key(pair.key, None)))
    return Path(f"{name}.key").read_bytes(), Path(f"{name}.pem").read_bytes()


@pytest.mark.parametrize("method", [*service.METHODS, STOCK_METHOD])
def test_the_stranger_is_refused_before_any_message_is_read(guarded, method):
    pair = making.stranger()
    code = calling_with(
        guarded.address, pair, pair.certificate, making.STRANGER_HOST, method
    )

    assert code is grpc.StatusCode.UNAUTHENTICATED


def test_a_health_check_needs_the_token_or_its_own_port(guarded):
    with tffrun.channel(guarded.address, token=TOKEN) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest()
        )

    assert reply.status == reply.SERVING
    assert (guarded.health(), health(f"127.0.0.1:{PROBE}")) == (None, "SERVING")


def test_a_short_token_is_refused_with_a_command_that_makes_a_good_one():
    with pytest.raises(tffrun.Error, match="fewer than 16 characters") as error:
        tffrun.connect("127.0.0.1:1", token="x" * 15)

    made = subprocess.check_output(str(error.value).rpartition("with: ")[2], shell=True)
    assert credential_files.find_token(made.decode()) == made.decode().strip()


def test_worker_without_a_token_says_so_at_start_up(start_worker):
    worker = start_worker()

    assert (
        worker.ready_line == f"tffrun-worker ready on 0.0.0.0:{worker.port} (CPU:0)\n"
    )
    (line,) = worker.log().splitlines()
    assert "only this host" in line
    assert "TFFRUN_TOKEN" in line


@pytest.mark.parametrize(
    "peer, expected",
    [
        ("ipv4:127.0.0.1:5", True),
        ("ipv6:%5B::1%5D:5", True),
        ("ipv6:[::ffff:127.0.0.1]:5", True),
        ("ipv4:192.0.2.127:5", False),
        ("ipv6:%5B2001:db8::1%5D:5", False),
        ("ipv6:%5B::ffff:192.0.2.1%5D:5", False),
        ("unknown", False),
    ],
)
def test_only_loopback_peers_count_as_local(peer, expected):
    assert ports.is_loopback(peer) is expected


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_token_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "token").write_bytes(f" {TOKEN}\r\n\r\n".encode(encoding))

    assert credential_files.find_token(file=str(tmp_path / "token")) == TOKEN


@pytest.mark.parametrize("text", ["", "\n", "s3cret\nother", "s3crét"])
def test_unusable_token_is_an_error_that_does_not_repeat_it(tmp_path, text):
    (tmp_path / "token").write_text(text)

    with pytest.raises(tffrun.Error, match="one line of printable ASCII") as error:
        credential_files.find_token(file=str(tmp_path / "token"))
    assert "s3cr" not in str(error.value)


def why_not(worker, ca, cert, key, token=None):
    own = Credentials.of(token, tffrun.Certificates(cert, key, ca))
    return status.ask(discovery.find(worker.address, own), 20)[0].error


def test_tls_worker_serves_those_who_trust_it(certificates, start_worker, gated):
    probe = portpicker.pick_unused_port()
    worker = start_worker(
        "--tls_cert=worker.pem", "--tls_key=worker.key", f"--health_port={probe}"
    )

    with tffrun.connect(
        worker.address,
        credentials=grpc.ssl_channel_credentials(Path("ca.pem").read_bytes()),
    ):
        assert gated.run()[2] == VALUES
    assert "TLS" in why_not(worker, None, None, None)
    assert "from no authority" in why_not(worker, "other.pem", None, None)
    assert health(f"127.0.0.1:{probe}") == "SERVING"


def test_mutual_tls_needs_a_certificate_from_the_authority(certificates, start_worker):
    worker = start_worker(
        "--tls_cert=worker.pem", "--tls_key=worker.key", "--tls_ca=ca.pem"
    )

    assert why_not(worker, "ca.pem", "driver.pem", "driver.key") is None
    assert "TLS" in why_not(worker, "ca.pem", None, None)
    assert "TLS" in why_not(worker, "ca.pem", "stranger.pem", "stranger.key")


def test_tls_driver_is_told_that_a_worker_has_no_certificate(certificates, guarded):
    assert "worker, which has none" in why_not(guarded, "ca.pem", None, None)


@pytest.mark.parametrize(
    "cert, key, reason",
    [
        ("worker.pem", None, "both --tls_cert and --tls_key"),
        ("worker.pem", "driver.key", "driver.key is not an unencrypted key for"),
        ("absent.pem", "worker.key", "Cannot read absent.pem"),
    ],
)
def test_bad_certificate_files_are_named(certificates, cert, key, reason):
    with pytest.raises(tffrun.Error, match=reason):
        Credentials.of(None, tffrun.Certificates(cert, key))


@pytest.mark.parametrize("is_mutual", [False, True])
def test_a_token_beside_certificates_is_checked_too(
    certificates, start_worker, is_mutual
):
    flags = ["--tls_cert=worker.pem", "--tls_key=worker.key", "--tls_ca=ca.pem"]
    worker = start_worker(*flags[: 2 + is_mutual], env={"TFFRUN_TOKEN": TOKEN})
    files = ["ca.pem", *(["driver.pem", "driver.key"] if is_mutual else [None, None])]
    contents = [name and Path(name).read_bytes() for name in files]
    as_grpc = grpc.ssl_channel_credentials(contents[0], contents[2], contents[1])

    assert why_not(worker, *files, TOKEN) is None
    tffrun.connect(worker.address, token=TOKEN, credentials=as_grpc).close()
    with tffrun.channel(worker.address, token=TOKEN, credentials=as_grpc) as channel:
        assert next(
            channel.stream_stream(service.DESCRIBE)(
                iter([]), metadata=[version.header()]
            )
        )
    for token in None, OTHER_TOKEN:
        assert "token" in why_not(worker, *files, token)
    assert (why_not(worker, None, None, None, TOKEN) is None) != is_mutual


def test_of_a_roster_only_the_driver_is_served_and_only_while_it_is_listed(
    roster, start_worker
):
    flags = "--tls_cert=north.pem", "--tls_key=north.key", "--tls_ca=at_north.pem"
    roster("at_north.pem", "driver", "north", "south")
    worker = start_worker(*flags)
    own = tffrun.Certificates("driver.pem", "driver.key", "roster.pem")

    assert "is no driver there" in why_not(
        worker, "roster.pem", "south.pem", "south.key"
    )
    driver = making.KeyPair(
        *(Path(f"driver.{end}").read_bytes() for end in ("key", "pem"))
    )
    for issuer in driver, making.stranger():
        forged, trusted = signed_by(issuer, "forged"), Path("north.pem").read_bytes()
        code = calling_with(worker.address, forged, trusted, making.MEMBER_HOST)
        assert code is grpc.StatusCode.UNAVAILABLE
    with tffrun.connect(worker.address, credentials=own, timeout=1):
        double = on_each_client(tff.tensorflow.computation(lambda x: 2 * x, np.int32))
        assert double([2]) == [4]
        roster("at_north.pem", "north", "south")
        with pytest.raises(tffrun.Error, match="not in"):
            double([2])
    wait_until(lambda: "certificate of driver is not in --tls_ca" in worker.log())


def test_a_roster_without_a_driver_must_be_told_which_it_is(roster, start_worker):
    roster("roster.pem", "north", "south", "east")
    flags = "--tls_cert=north.pem", "--tls_key=north.key", "--tls_ca=roster.pem"
    unsure, told = start_worker(*flags), start_worker(*flags, "--drivers=east")

    assert unsure.process.wait() == 1
    assert "--drivers=NAME which of east, south" in unsure.log()
    assert why_not(told, "roster.pem", "east.pem", "east.key") is None
    assert why_not(told, "roster.pem", "south.pem", "south.key")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "between", ["", "\r\n", "\r\n# From south, by e-mail\r\n\ufeff"]
)
def test_keys_and_rosters_read_the_same_however_they_were_saved(
    roster, encoding, between
):
    files = tffrun.Certificates("driver.pem", "driver.key", "roster.pem")
    expected = Credentials.of(None, files).trusted()
    texts = {n: Path(n).read_text().strip().replace("\n", "\r\n") for n in os.listdir()}
    texts["roster.pem"] = between.join(
        texts[f"{n}.pem"] for n in ("driver", "north", "south")
    )
    for name, text in texts.items():
        Path(name).write_bytes(text.encode(encoding))

    own = Credentials.of(None, files)

    assert own.trusted() == expected and own.own == expected[0]
    assert own.pair.key.startswith(b"-----BEGIN")
