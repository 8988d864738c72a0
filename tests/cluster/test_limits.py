"""A worker answers a bad or oversized request with a status, and keeps serving."""

import contextlib
import gc
import random
import threading
from concurrent import futures

import grpc
import hypothesis
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from hypothesis import strategies as st
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.eager import context

import tffrun
from tests.computations import INTEGERS, integers, on_each_client, total
from tests.in_process import first_assignment, work
from tffrun.errors import Malformed
from tffrun.execution.cache import Cache
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Options, Pass, Routine
from tffrun.transport import framing, passes, service, values, version
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs
from tffrun_worker import calls as worker_calls

Code = grpc.StatusCode
METADATA = [version.header()]
add_up = on_each_client(tff.tensorflow.computation(total, INTEGERS))
quick = hypothesis.settings(
    max_examples=300, derandomize=True, deadline=None, database=None
)


@pytest.fixture(scope="module")
def limited(start_lasting_worker):
    # With no cache, it asks for every blob, in the order that they are named.
    return start_lasting_worker("--max_held_megabytes=8", "--cache_megabytes=0")


@pytest.fixture
def run(limited):
    """Sends chunks as one call, and returns its status and the last reply."""
    with grpc.insecure_channel(limited.address) as channel:

        def send(chunks):
            call = channel.stream_stream(service.RUN)(iter(chunks), 60, METADATA)
            reader, reply = framing.Reader(call), None
            with contextlib.suppress(grpc.RpcError, Malformed):
                while True:
                    reply = reader.message(pb.Reply)
            return call.code(), call.details(), reply

        yield send
    with tffrun.connect(limited.address):
        assert add_up([integers(1, 2)]) == [3]


def request(graph=None):
    """Returns a sound shard and its blobs, but for any other `graph`."""
    assignment, blobs = first_assignment(add_up, [integers(1, 2)]), Blobs()
    routine = Routine(
        graph or assignment.pass_.work.graph, assignment.pass_.work.inputs
    )
    shard = passes.encode(Pass(routine, 1), Options(), blobs)
    shard.clients.add(values=[values.encode(assignment.clients[0].values[0], blobs)])
    return shard, list(blobs.values())


def test_sound_request_succeeds(run):
    code, _, reply = run(framing.chunks(*request()))

    assert (code, reply.WhichOneof("kind")) == (Code.OK, "done")


def test_blob_that_does_not_match_its_digest_is_refused(run):
    shard, (graph, *rest) = request()

    code, details, _ = run(framing.chunks(shard, [Blob(bytes(len(graph))), *rest]))

    assert (code, details) == (
        Code.INVALID_ARGUMENT,
        "A blob does not match its digest.",
    )


def test_worker_refuses_a_python_callback_itself(run):
    graph = GraphDef()
    graph.library.function.add().node_def.add(name="hidden", op="EagerPyFunc")

    *_, reply = run(framing.chunks(*request(Blob(graph.SerializeToString()))))

    assert "calls Python through the op EagerPyFunc" in reply.failure.message


def test_oversized_message_is_refused_from_its_length(run):
    code, details, _ = run([(2**31).to_bytes(4, "big")])

    assert code is Code.INVALID_ARGUMENT
    assert f"over the limit of {framing.MAX_MESSAGE_BYTES}" in details


def test_deeply_nested_graph_is_refused(run):
    def field(number, payload):
        size, header = len(payload), bytes([number << 3 | 2])
        while size > 127:
            header, size = header + bytes([size & 127 | 128]), size >> 7
        return header + bytes([size]) + payload

    nested = b""
    for _ in range(500):  # An attribute that is a function with such an attribute.
        nested = field(10, field(2, field(2, nested)))

    *_, reply = run(
        framing.chunks(*request(Blob(field(1, field(5, field(2, nested))))))
    )

    assert reply.failure.message == "A graph cannot be read."


def test_more_bytes_than_a_worker_may_hold_are_refused_with_the_flag(limited):
    dataset = tf.data.Dataset.from_tensor_slices(np.ones(2_000_000, np.int64))

    with tffrun.connect(limited.address):
        with pytest.raises(tffrun.Error, match=r"15 MB at once.*max_held_megabytes=8"):
            add_up([dataset])
        assert add_up([integers(4)]) == [4]


def test_calls_past_the_limit_are_refused_and_health_still_answers(limited, run):
    closings = [threading.Event() for _ in range(worker_calls.MAX_CALLS + 1)]
    with (
        futures.ThreadPoolExecutor(len(closings)) as readers,
        grpc.insecure_channel(limited.address) as channel,
    ):
        start, first_replies = channel.stream_stream(service.RUN), {}
        for closing in closings:
            call = start((b"" for _ in iter(closing.wait, True)), metadata=METADATA)
            first_replies[readers.submit(next, call)] = call, closing
        try:
            first = next(futures.as_completed(first_replies, timeout=60))
            refused, closing = first_replies[first]

            assert first.result() == service.REFUSING
            assert limited.health() == "SERVING"
            closing.set()
            assert refused.code() is Code.RESOURCE_EXHAUSTED
        finally:
            for closing in closings:
                closing.set()


def test_damaged_requests_all_get_an_answer(run):
    rng, (shard, blobs) = random.Random(0), request()
    sound, codes = b"".join(framing.chunks(shard, blobs)), set()

    for _ in range(300):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(4 + shard.ByteSize())] = rng.randrange(256)
        codes.add(run([bytes(data[: rng.choice([None, rng.randrange(len(data))])])])[0])

    assert Code.INVALID_ARGUMENT in codes
    assert codes <= {Code.OK, Code.INVALID_ARGUMENT, Code.OUT_OF_RANGE}


@quick
@hypothesis.given(
    st.integers(-1, 130),
    st.lists(st.integers(-2, 4) | st.integers(0, 2**63 - 1), max_size=40),
    st.binary(max_size=32) | st.integers(0, 8).map(lambda n: bytes(4 * n)),
)
def test_any_tensor_message_decodes_to_its_shape_or_is_malformed(dtype, shape, data):
    try:
        array = values.decode_tensor(
            pb.Tensor(dtype=dtype, shape=shape, inline=data), Blobs()
        )
    except Malformed:
        return
    assert list(array.shape) == shape


@quick
@hypothesis.given(st.lists(st.binary(max_size=40), max_size=6), st.integers(1, 50))
def test_blobs_survive_any_chunk_size(contents, chunk_bytes):
    blobs = [Blob(content) for content in contents]
    message = pb.Reply.Values(blobs=map(Blobs().refer, blobs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framing, "CHUNK_BYTES", chunk_bytes)
        chunks = list(framing.chunks(message, blobs))

    reader = framing.Reader(iter(chunks))
    read = [reader.blob(blob) for blob in reader.message(pb.Reply.Values).blobs]
    assert [bytes(blob.data) for blob in read] == contents
    assert max(map(len, chunks)) <= chunk_bytes


def test_loaded_graphs_count_against_the_budget_and_free_their_functions():
    shared, counts = Cache(2**21), []

    for n in range(24):
        shifted = tff.tensorflow.computation(lambda d: total(d) + n, INTEGERS)  # noqa: B023
        assert work(
            first_assignment(on_each_client(shifted), [integers(1)]), shared
        ) == [1 + n]
        counts.append(
            sum(
                f.startswith(("f_", "main_"))
                for f in context.context().list_function_names()
            )
        )

    assert counts[-1] <= counts[15]
    assert counts[0] < counts[2]
    assert shared.budget / 2 < shared.nbytes <= shared.budget


def test_client_leaves_no_tensor_behind():
    uncached, counts = Cache(0), []

    for n in range(3):
        assert work(first_assignment(add_up, [integers(n, 1)]), uncached) == [n + 1]
        gc.collect()
        counts.append(sum(issubclass(type(o), tf.Tensor) for o in gc.get_objects()))

    assert counts[2] == counts[1]
