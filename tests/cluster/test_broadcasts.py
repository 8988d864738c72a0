"""A model from round to round: what is sent, what is kept, and what is noticed."""

import asyncio
import types
import zlib

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.computations import at_clients
from tffrun.errors import Malformed
from tffrun.plan.blob import Blob
from tffrun.transport import framing, values
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import ChecksummedBlobs

SIZE = 100_000
LAYER, NBYTES = tff.TensorType(np.float32, [SIZE]), 4 * SIZE
step = tff.tensorflow.computation(
    lambda layers, rate: layers[0] + rate * tf.reduce_max(layers[1]),
    [LAYER, LAYER],
    np.float32,
)


@tff.federated_computation(
    tff.FederatedType([LAYER, LAYER], tff.SERVER), at_clients(np.float32)
)
def train(layers, rates):
    given = tff.federated_broadcast(layers), rates
    return tff.federated_sum(tff.federated_map(step, given))


def test_two_drivers_send_what_changed_and_the_worker_does_not_grow(addresses):
    frozen, cached = np.ones(SIZE, np.float32), []
    models = [np.full(SIZE, start, np.float32) for start in (10, 20)]

    with tffrun.connect(addresses[0]) as first, tffrun.connect(addresses[0]) as second:
        for _ in range(4):
            for at, cluster in enumerate((first, second)):
                with tff.framework.get_context_stack().install(cluster.context):
                    models[at] = train([models[at], frozen], [1.0])
            cached.append(first.status()[0].cache_bytes)

    assert [set(model) for model in models] == [{14}, {24}]
    assert len(set(cached)) == 1
    for timing in first.timings()[1:] + second.timings()[1:]:
        assert NBYTES < timing.bytes_sent < NBYTES + 2000


def returned(data, reference):
    async def read():
        return data

    return asyncio.run(framing.AsyncReader(read).returned(reference, None))


def test_damaged_tensor_of_a_reply_is_noticed():
    blobs, array = ChecksummedBlobs(), np.arange(100.0)
    values.encode(array, blobs)
    (reference,), data = blobs.references(), bytearray(array.tobytes())

    assert returned(data, reference).data == array.tobytes()
    data[77] ^= 1
    with pytest.raises(Malformed, match="does not match its checksum"):
        returned(data, reference)


def test_shard_whose_reply_is_damaged_runs_again(addresses, monkeypatch, caplog):
    crc32, faults = zlib.crc32, [1]
    monkeypatch.setattr(
        framing,
        "zlib_ng",
        types.SimpleNamespace(
            crc32=lambda *a: crc32(*a) ^ (faults.pop() if faults else 0)
        ),
    )

    with tffrun.connect(addresses[0]):
        assert set(train([np.ones(SIZE, np.float32)] * 2, [1.0, 2.0])) == {5}

    assert "its reply was damaged" in caplog.text


def test_checksum_does_not_stand_in_for_the_digest_of_what_is_cached():
    digest = Blob(b"ours").digest
    reference = pb.BlobRef(digest=digest, size=4, crc32=zlib.crc32(b"else"))

    with pytest.raises(Malformed, match="does not match its digest"):
        framing.Reader(iter([b"else"])).blob(reference)
