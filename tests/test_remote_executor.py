"""TFF's own `RemoteExecutor` against tffrun-worker, with TFF's own worker as oracle."""

import collections
import contextlib
import subprocess

import grpc
import numpy as np
import portpicker
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from benchmarks import stock
from tests.workers import TOKEN, wait_until
from tffrun.compiler.tff_private import executor_pb2 as pb
from tffrun.compiler.tff_private import tensorflow_computation, value_serialization
from tffrun.execution.devices import Device
from tffrun_worker import access, executor_service, server
from tffrun_worker.worker import Worker

INTS = tff.FederatedType(np.int32, tff.CLIENTS)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    binary = stock.package() / "data" / "worker_binary"
    port = portpicker.pick_unused_port()
    with (tmp_path_factory.mktemp("stock") / "log").open("w") as log:
        process = subprocess.Popen([binary, f"--port={port}"], stdout=log, stderr=log)
    try:
        options = [("grpc.max_reconnect_backoff_ms", 100)]
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", options)
        grpc.channel_ready_future(channel).result(timeout=60)
        yield channel
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def ours(addresses):
    return grpc.insecure_channel(addresses[0])


@contextlib.contextmanager
def serving(**options):
    """The service in this process, where a test can see what the worker holds."""
    worker = Worker([Device("CPU", 0, 1)], 0, 2**30)
    listener = server.Server("127.0.0.1", 0, access.Access(), 2**30)
    listener.serve(executor_service.methods(worker, **options))
    try:
        yield worker, grpc.insecure_channel(f"127.0.0.1:{listener.port}")
    finally:
        listener.stop()


def remote_context(channel, stream_structs=False):
    """Installs the context that TFF's users build for a worker of their own."""

    def create_executor(cardinalities):
        stub = tff.framework.RemoteExecutorGrpcStub(channel)
        # It would send its disposals when the test has ended the worker.
        executor = tff.framework.RemoteExecutor(stub, 10**6, stream_structs)
        executor.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
        return executor

    context = tff.framework.SyncExecutionContext(
        tff.framework.ResourceManagingExecutorFactory(create_executor),
        tff.backends.native.desugar_and_transform_to_native,
        transform_args=tensorflow_computation.transform_args,
        transform_result=tensorflow_computation.transform_result,
    )
    return tff.framework.get_context_stack().install(context)


class Client:
    """Makes single calls, including those that `RemoteExecutor` never would."""

    def __init__(self, channel, num_clients=2):
        self._channel = channel
        counts = value_serialization.serialize_cardinalities({tff.CLIENTS: num_clients})
        self.executor = self.send("GetExecutor", cardinalities=counts).executor

    def send(self, method, **fields):
        if method != "GetExecutor":
            fields = {"executor": self.executor, **fields}
        call = self._channel.unary_unary(
            f"/tensorflow_federated.v0.ExecutorGroup/{method}",
            response_deserializer=getattr(pb, f"{method}Response").FromString,
        )
        return call(getattr(pb, f"{method}Request")(**fields).SerializeToString())

    def put(self, value, type_spec=None):
        if not isinstance(value, pb.Value):
            type_spec = tff.to_type(type_spec or value.type_signature)
            value, _ = tff.framework.serialize_value(value, type_spec)
        return self.send("CreateValue", value=value).value_ref

    def call(self, function, argument=None):
        reply = self.send("CreateCall", function_ref=function, argument_ref=argument)
        return reply.value_ref

    def select(self, source, index):
        return self.send("CreateSelection", source_ref=source, index=index).value_ref

    def get(self, reference):
        value = self.send("Compute", value_ref=reference).value
        return tff.framework.deserialize_value(value)[0]


@tff.tensorflow.computation(np.int32)
def checked_double(number):
    with tf.control_dependencies([tf.debugging.assert_positive(number)]):
        return 2 * number


@tff.federated_computation(INTS)
def double_each(numbers):
    return tff.federated_map(checked_double, numbers)


@pytest.fixture(scope="module")
def fed_avg():
    return tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            tf.keras.Sequential(
                [tf.keras.layers.Dense(1, kernel_initializer="ones", input_shape=[3])]
            ),
            tf.keras.losses.MeanSquaredError(),
            (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])),
        ),
        client_optimizer_fn=tff.learning.optimizers.build_sgdm(0.1),
    )


@pytest.mark.parametrize("stream_structs", [False, True])
def test_fed_avg_gives_what_stock_gives(ours, theirs, fed_avg, stream_structs):
    tables = [np.random.default_rng(n).random([n, 4], np.float32) for n in (3, 5, 8)]
    clients = [
        tf.data.Dataset.from_tensor_slices((table[:, :3], table[:, 3:])).batch(2)
        for table in tables
    ]

    def train(channel):
        with remote_context(channel, stream_structs):
            state = fed_avg.next(fed_avg.initialize(), clients).state
            output = fed_avg.next(state, clients)
        return output.state.global_model_weights.trainable, output.metrics

    found, expected = train(ours), train(theirs)
    tf.nest.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected
    )


@pytest.mark.parametrize(
    "value, type_spec",
    [
        ([b"a", b""], tff.TensorType(np.str_, [2])),
        (
            ([1, 2], 7),
            tff.to_type((INTS, tff.FederatedType(np.int32, tff.CLIENTS, True))),
        ),
        ([(1, 2.5), (3, 4.5)], tff.FederatedType((np.int32, np.float32), tff.CLIENTS)),
        ((), tff.FederatedType((), tff.SERVER)),
        ([(), ()], tff.FederatedType((), tff.CLIENTS)),
        (
            tf.data.Dataset.from_tensor_slices(
                collections.OrderedDict(b=[1, 2], a=[b"x", b"y"])
            ),
            tff.SequenceType(collections.OrderedDict(b=np.int32, a=np.str_)),
        ),
    ],
    ids=lambda part: str(part) if isinstance(part, tff.Type) else "",
)
def test_a_value_comes_back_as_it_does_from_stock(ours, theirs, value, type_spec):
    def round_trip(channel):
        with remote_context(channel):
            result = tff.federated_computation(lambda x: x, type_spec)(value)
        if isinstance(result, tf.data.Dataset):
            result = list(result.as_numpy_iterator())
        return repr(result)

    assert round_trip(ours) == round_trip(theirs)


def unknown_executor(client):
    client.executor = pb.ExecutorId(id="unknown")
    client.put(1, np.int32)


def disposed_executor(client):
    client.send("DisposeExecutor")
    client.put(1, np.int32)


def disposed_value(client):
    value = client.put(1, np.int32)
    client.send("Dispose", value_ref=[value])
    return value


def disposal_in_an_unknown_executor(client):
    client.send("Dispose", executor={"id": "unknown"}, value_ref=[{"id": "0"}])


def client_values_of_another_type(client):
    value, _ = tff.framework.serialize_value([1, 2], INTS)
    value.federated.value[1].CopyFrom(
        tff.framework.serialize_value(2.0, tff.TensorType(np.float32))[0]
    )
    return client.call(client.put(double_each), client.put(value))


MISTAKES = {
    "unknown_executor": unknown_executor,
    "disposed_executor": disposed_executor,
    "disposal_in_an_unknown_executor": disposal_in_an_unknown_executor,
    "disposal_of_an_unknown_value": lambda c: (
        c.send("Dispose", value_ref=[{"id": "99999"}]) and None
    ),
    "disposed_value": disposed_value,
    "unknown_value": lambda c: pb.ValueRef(id="99999"),
    "malformed_id": lambda c: pb.ValueRef(id="one"),
    "empty_value": lambda c: c.put(pb.Value()),
    "too_many_clients": lambda c: c.put([1, 2, 3], INTS),
    "client_values_of_another_type": client_values_of_another_type,
    "computing_a_function": lambda c: c.put(checked_double),
    "calling_a_tensor": lambda c: c.call(c.put(1, np.int32)),
    "missing_argument": lambda c: c.call(c.put(checked_double)),
    "wrong_dtype": lambda c: c.call(c.put(checked_double), c.put(1.0, np.float32)),
    "selecting_from_a_tensor": lambda c: c.select(c.put(1, np.int32), 0),
    "selecting_past_the_end": lambda c: c.select(c.put([1], [np.int32]), 1),
    "failure_at_the_server": lambda c: c.call(
        c.put(checked_double), c.put(-1, np.int32)
    ),
    "failure_at_a_client": lambda c: c.call(c.put(double_each), c.put([1, -1], INTS)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_the_status_that_stock_gives(ours, theirs, mistake):
    def status(channel):
        # Stock shares an executor among clients of one size, and counts its users.
        client = Client(channel, 77 if mistake == "disposed_executor" else 2)
        try:
            # Stock is lazy, and reports most mistakes only when a value is computed.
            if reference := MISTAKES[mistake](client):
                client.get(reference)
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.OK

    assert status(ours) == status(theirs)


def test_what_a_vanished_client_left_is_freed():
    with serving(idle_seconds=1) as (worker, channel):
        Client(channel).put(np.zeros(10**6), tff.TensorType(np.float64, [10**6]))
        assert worker.held_bytes > 8 * 10**6
        wait_until(lambda: worker.held_bytes == 0)


def test_a_client_that_was_only_idle_carries_on():
    with serving(idle_seconds=1) as (worker, channel), remote_context(channel):
        assert double_each([1, 2]) == [2, 4]
        wait_until(lambda: worker.held_bytes == 0)
        assert double_each([3, 4]) == [6, 8]


def test_a_worker_with_a_token_serves_only_a_channel_that_has_it(start_worker):
    address = start_worker(env={"TFFRUN_TOKEN": TOKEN}).address
    for token in None, "another token that is long":
        call = tffrun.channel(address, token=token).unary_unary("/any/Method")
        with pytest.raises(grpc.RpcError) as refusal:
            call(b"")
        assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE

    with remote_context(tffrun.channel(address, token=TOKEN)):
        assert double_each([1, 2]) == [2, 4]


def call_python(number):
    return tf.ensure_shape(tf.numpy_function(abs, [number], tf.int64, False), [])


def test_a_computation_with_a_python_callback_is_refused(ours):
    with remote_context(ours), pytest.raises(grpc.RpcError, match="PyFunc"):
        tff.tensorflow.computation(call_python, np.int64)(1)


def test_a_dataset_with_a_python_callback_is_refused(ours):
    dataset = tf.data.Dataset.range(3).map(call_python)
    with pytest.raises(grpc.RpcError, match="PyFunc"):
        Client(ours).put(dataset, tff.SequenceType(np.int64))
