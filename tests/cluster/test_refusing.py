"""A worker holds a refusal back until its driver has written, within limits."""

import grpc
import pytest

from tests.workers import health, wait_until
from tffrun.transport import channels, network, service
from tffrun.transport.credentials import Credentials
from tffrun_worker import access, calls, server


@pytest.fixture
def serve():
    """Serves a function as `Run` in this process, and returns the address."""
    port = server.Server("127.0.0.1", 0, access.Access(), 2**24)

    def start(method):
        port.serve({service.RUN: method})
        return f"127.0.0.1:{port.port}"

    yield start
    port.stop()


def test_an_unexpected_error_reaches_a_driver_that_is_still_writing(serve):
    def broken(requests, context):
        raise RuntimeError("a bug in the worker")

    async def details(address):
        channel = channels.PortChannel(address, Credentials())
        stream = await channel.open(service.RUN)
        for _ in range(5):
            await stream.write(bytes(1000_000))
        with pytest.raises(grpc.RpcError) as error:
            await stream.read()
        await channel.close()
        return error.value.details()

    address = serve(broken)

    found = {network.start(details(address)).result() for _ in range(20)}

    assert found == {"RuntimeError: a bug in the worker"}


def test_refused_callers_that_stall_leave_threads_for_health_checks(serve):
    stalled, refused = 2 * calls.MAX_CALLS, []

    def full(requests, context):
        refused.append(context)
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")

    async def open_channel():
        return channels.PortChannel(address, Credentials())

    address = serve(full)
    channel = network.start(open_channel()).result()
    streams = [
        network.start(channel.open(service.RUN)).result() for _ in range(stalled)
    ]
    try:
        wait_until(lambda: len(refused) == len(streams))
        assert health(address) == "SERVING"
    finally:
        network.start(channel.close()).result()
