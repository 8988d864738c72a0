"""Who may call a worker."""

import threading

import grpc
import portpicker
import psutil
import pytest

import tffrun
from tests.cluster.gated import VALUES
from tests.workers import health
from tffrun.driver import status
from tffrun.launch import discovery
from tffrun.transport import credentials, ports, service

TOKEN = "correct-horse"
STOCK_METHOD = "/tensorflow_federated.v0.ExecutorGroup/CreateValue"


@pytest.fixture(scope="module")
def guarded(start_lasting_worker, tmp_path_factory):
    file = tmp_path_factory.mktemp("token") / "token"
    file.write_text(TOKEN + "\n")
    return start_lasting_worker(f"--token_file={file}")


def test_the_token_opens_a_worker_and_shows_nowhere(guarded, gated, monkeypatch):
    with tffrun.connect(guarded.address, token=TOKEN) as cluster:
        assert gated.run()[2] == VALUES
        shown = repr(cluster) + repr(vars(cluster._links[0]))
    monkeypatch.setenv("TFFRUN_TOKEN", TOKEN)
    tffrun.connect(guarded.address).close()

    command = psutil.Process(guarded.process.pid).cmdline()
    assert TOKEN not in shown + guarded.ready_line + guarded.log() + " ".join(command)


@pytest.mark.parametrize(
    "token, reason", [(None, "needs a token"), ("oops", "is wrong")]
)
def test_connect_says_why_it_was_refused(guarded, token, reason):
    with pytest.raises(tffrun.Error, match=f"{guarded.address}: .*{reason}") as error:
        tffrun.connect(guarded.address, token=token, timeout=250)

    assert "oops" not in str(error.value)


@pytest.mark.parametrize("method", [service.RUN, service.DESCRIBE, STOCK_METHOD])
def test_token_is_checked_before_any_message_is_read(guarded, method):
    done = threading.Event()
    never_sends = (b"" for _ in iter(done.wait, True))

    with grpc.insecure_channel(guarded.address) as channel:
        code = channel.stream_stream(method)(never_sends, timeout=60).code()
    done.set()

    assert code is grpc.StatusCode.UNAUTHENTICATED


def test_health_check_needs_no_token(guarded):
    assert guarded.health() == "SERVING"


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
    (tmp_path / "token").write_bytes(" s3cret\r\n\r\n".encode(encoding))

    assert credentials.find_token(file=str(tmp_path / "token")) == "s3cret"


@pytest.mark.parametrize("text", ["", "\n", "s3cret\nother", "s3crét"])
def test_unusable_token_is_an_error_that_does_not_repeat_it(tmp_path, text):
    (tmp_path / "token").write_text(text)

    with pytest.raises(tffrun.Error, match="one line of printable ASCII") as error:
        credentials.find_token(file=str(tmp_path / "token"))
    assert "s3cr" not in str(error.value)


def why_not(worker, *files):
    tls = credentials.for_dialling(*files)
    return status.ask(discovery.find(worker.address, tls=tls), 20)[0].error


def test_tls_worker_serves_those_who_trust_it(certificates, start_worker, gated):
    probe = portpicker.pick_unused_port()
    worker = start_worker(
        "--tls_cert=worker.pem", "--tls_key=worker.key", f"--health_port={probe}"
    )

    with tffrun.connect(
        worker.address, credentials=credentials.for_dialling("ca.pem", None, None)
    ):
        assert gated.run()[2] == VALUES
    assert "TLS" in why_not(worker, None, None, None)
    assert "TLS handshake failed" in why_not(worker, "other.pem", None, None)
    assert health(f"127.0.0.1:{probe}") == "SERVING"


def test_mutual_tls_needs_a_certificate_from_the_authority(certificates, start_worker):
    worker = start_worker(
        "--tls_cert=worker.pem", "--tls_key=worker.key", "--tls_ca=ca.pem"
    )

    assert why_not(worker, "ca.pem", "driver.pem", "driver.key") is None
    assert "TLS" in why_not(worker, "ca.pem", None, None)
    assert "TLS" in why_not(worker, "ca.pem", "stranger.pem", "stranger.key")


def test_tls_driver_is_told_that_a_worker_is_plain(certificates, guarded):
    assert "TLS" in why_not(guarded, "ca.pem", None, None)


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
        credentials.for_listening(None, cert, key)
