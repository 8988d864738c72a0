"""A driver and a worker of different protocols refuse each other, and say why."""

import contextlib
import hashlib
from concurrent import futures

import grpc
import portpicker
import pytest

import tffrun
from tests.workers import wait_until
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport import service, version
from tffrun.transport.credentials import Credentials
from tffrun_worker import dialler

OURS = version.CURRENT


def advice(driver, worker, upgrade):
    return (
        f"the driver speaks protocol version {driver}, and the worker version "
        f"{worker}. Upgrade tffrun on the {upgrade} "
    )


@contextlib.contextmanager
def refusing_as_version_1(code, text):
    """A port that answers each call as version 1 does, in its words."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, _):
            return grpc.stream_stream_rpc_method_handler(
                lambda _, context: context.abort(code, text)
            )

    server = grpc.server(futures.ThreadPoolExecutor(), [Handler()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None)


def test_version_is_raised_when_the_messages_change():
    """If this fails, raise `version.CURRENT`, and then put both new values here."""
    digest = hashlib.sha256(pb.DESCRIPTOR.serialized_pb).hexdigest()

    assert (version.CURRENT, digest[:16]) == (6, "a0149d4ed601e3f8")


@pytest.mark.parametrize("driver, upgrade", [(1, "driver"), (OURS + 10, "worker")])
def test_worker_refuses_a_driver(addresses, monkeypatch, driver, upgrade):
    monkeypatch.setattr(version, "CURRENT", driver)

    with pytest.raises(tffrun.Error, match=advice(driver, OURS, upgrade)):
        tffrun.connect(addresses[0])


@pytest.mark.parametrize("method", service.METHODS)
@pytest.mark.parametrize("named", ["1", "two", None])
def test_every_call_is_checked_and_not_only_the_first(addresses, method, named):
    metadata = [] if named is None else [(version.HEADER, named)]

    with grpc.insecure_channel(addresses[0]) as channel:
        call = channel.stream_stream(method)(iter([]), metadata=metadata)
        with pytest.raises(grpc.RpcError, match="version") as refusal:
            next(call)

    assert refusal.value.code() is grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize("driver, upgrade", [(1, "driver"), (OURS + 10, "worker")])
def test_driver_turns_a_site_away_and_both_say_why(
    start_worker, monkeypatch, driver, upgrade
):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    site = start_worker(f"--connect={address}", "--name=north", "--device=cpu")
    assert site.ready_line
    monkeypatch.setattr(version, "CURRENT", driver)

    with pytest.raises(
        tffrun.Error, match=f"(?s)0 of 1.*{advice(driver, OURS, upgrade)}"
    ):
        tffrun.listen(address, timeout=6)

    assert advice(driver, OURS, upgrade) in site.log()


def test_driver_says_to_upgrade_a_worker_of_version_1():
    text = (
        f"the driver speaks protocol version {OURS}, and this worker version 1. "
        "Install the same release of tffrun on both."
    )

    with (
        refusing_as_version_1(grpc.StatusCode.FAILED_PRECONDITION, text) as address,
        pytest.raises(tffrun.Error, match=advice(OURS, 1, "worker")),
    ):
        tffrun.connect(address)


def test_site_says_to_upgrade_a_driver_of_version_1(caplog):
    text = (
        "The worker speaks another version of the protocol. Install the same release "
        "of tffrun on both"
    )

    with refusing_as_version_1(grpc.StatusCode.UNAUTHENTICATED, text) as address:
        site = dialler.Dialler(address, "north", Credentials(), any_host=False)
        site.serve({})
        try:
            wait_until(lambda: "Cannot join" in caplog.text)
        finally:
            site.stop()

    assert advice(1, OURS, "driver") in caplog.text
