import contextlib
import gc
import logging.handlers
import os
import tempfile
import uuid
from unittest import mock

import psutil
import pytest

import tffrun
from tests.workers import FALLBACK, Worker, is_running
from tffrun.launch import startup
from tffrun_worker import hardware

for _name in ("TFFRUN_TOKEN", "TFFRUN_WORKERS", "TF_CONFIG"):
    os.environ.pop(_name, None)
_cache_home = tempfile.TemporaryDirectory()  # For what workers compile and keep.
os.environ["XDG_CACHE_HOME"] = os.environ["XDG_STATE_HOME"] = _cache_home.name

startup.collect_seldom()

# This process gets the stand-in device and extra CPUs, for tests of placement.
# Otherwise it has a worker's settings, for the tests that run graphs in it.
with mock.patch.dict(
    os.environ, hardware.kernel_settings(), TF_XLA_FLAGS="--tf_xla_enable_xla_devices"
):
    startup.load_driver()
    import jax
    import tensorflow as tf
    import tensorflow_federated as tff
    from tf_keras.src.engine import base_layer, base_layer_v1, training, training_v1
    from tf_keras.src.utils import version_utils

    from benchmarks.stock import create_context
    from tffrun.execution import eager
    from tffrun.graphs.pipeline import THREADS_PER_GRAPH

    jax.config.update("jax_num_cpu_devices", 2)  # To stand in for two GPUs.
    eager.set_threads(3 * THREADS_PER_GRAPH, 1)  # Those of a worker with two slots.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * 3,
    )
    with startup.without_noise():
        tf.config.list_logical_devices()
gc.freeze()  # So that a test which collects does not wait for all that.


def _with_port(flags, env):
    given = any(flag.startswith(("--port", "--connect")) for flag in flags)
    chosen = given or "TF_CONFIG" in (env or {})
    return flags if chosen else ("--port=0", *flags)


@contextlib.contextmanager
def _starter():
    with contextlib.ExitStack() as started:

        def start(*flags, env=None, **options):
            worker = Worker(*_with_port(flags, env), env=env, **options)
            started.callback(worker.stop)
            return worker

        yield start


@pytest.fixture
def start_worker():
    """Starts workers that end with the test."""
    with _starter() as start:
        yield start


@pytest.fixture(scope="module")
def start_lasting_worker():
    """Starts workers that end with the module. Together, all would fill the memory."""
    with _starter() as start:
        yield start


@pytest.fixture(scope="session")
def start_shared_worker():
    with _starter() as start:
        yield start


@pytest.fixture(scope="session")
def addresses(start_shared_worker):
    """Two CPU workers that tests share, and must leave running."""
    flags = "--device=cpu", "--max_concurrent_computation_calls=2"
    workers = [start_shared_worker(*flags) for _ in range(2)]
    return [worker.address for worker in workers]


@pytest.fixture
def cluster(addresses):
    """The shared workers, as the default context."""
    with tffrun.connect(addresses) as connected:
        yield connected


@pytest.fixture(scope="session")
def stand_in_address(start_shared_worker):
    return start_shared_worker("--device=xla_cpu").address


@pytest.fixture(scope="session")
def gpu_address(start_shared_worker):
    if not tf.config.list_physical_devices("GPU"):
        pytest.skip("There is no GPU.")
    full_precision = {"NVIDIA_TF32_OVERRIDE": "0"}
    return start_shared_worker("--device=gpu", env=full_precision).address


@pytest.fixture(
    params=[
        "one",
        "two",
        "plain",
        "stand_in",
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def any_cluster(request, addresses):
    """Each kind of cluster in turn, as the default context."""
    workers = {"one": addresses[:1], "two": addresses, "plain": addresses}.get(
        request.param
    ) or [request.getfixturevalue(f"{request.param}_address")]
    with tffrun.connect(workers, rewrites=request.param != "plain") as connected:
        yield connected


@pytest.fixture(scope="session")
def stock():
    """Calls a function on TFF's own runtime, the oracle."""
    before = set(psutil.Process().children())
    context = create_context()

    def call(function, *arguments):
        with tff.framework.get_context_stack().install(context):
            return function(*arguments)

    yield call
    for child in set(psutil.Process().children()) - before:
        if is_running(child) and "worker_binary" in " ".join(child.cmdline()):
            child.kill()  # TFF waits for it.


@pytest.fixture(autouse=True)
def no_fallback(request):
    """A fallback hides a broken rewrite behind a right answer, so it fails the test."""
    handler = logging.handlers.BufferingHandler(capacity=10**6)
    logging.getLogger("tffrun").addHandler(handler)
    yield
    logging.getLogger("tffrun").removeHandler(handler)
    warnings = [record.getMessage() for record in handler.buffer]
    if not request.node.get_closest_marker("falls_back"):
        assert not [warning for warning in warnings if FALLBACK in warning]


@pytest.fixture(autouse=True)
def eager_keras_2_classes():
    """Undoes what earlier tests' graphs did to the classes of Keras 2.

    A layer that is made in a graph, as in TFF's, gives its whole class another base.
    Layers of that class which were made at collection would then fail.
    """
    for eager_base, graph_base in [
        (base_layer.Layer, base_layer_v1.Layer),
        (training.Model, training_v1.Model),
    ]:
        for kind in graph_base.__subclasses__():
            version_utils.swap_class(kind, eager_base, graph_base, use_v2=True)


@pytest.fixture(scope="session", autouse=True)
def no_leaked_processes():
    """Marks this run's descendants by their environment, so orphans are found too."""
    os.environ["TFFRUN_TEST_RUN"] = mark = uuid.uuid4().hex
    yield
    marked = [
        process
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get("TFFRUN_TEST_RUN") == mark
        and process.pid != os.getpid()
    ]
    leaked = list(filter(is_running, psutil.wait_procs(marked, timeout=10)[1]))
    for process in leaked:
        process.kill()
    assert not [process.info["cmdline"] for process in leaked]
