"""A round whose clients can be held, so that a fault comes at a chosen moment."""

import concurrent.futures

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tests.computations import at_clients
from tests.gates import count_files, wait_while
from tests.workers import wait_until

# Their float sum depends on the order, so it shows a changed split or merge.
VALUES = list(np.random.default_rng(0).lognormal(0, 6, 16).astype(np.float32))


@tff.tensorflow.computation(np.str_, np.int32, np.float32)
def _client(folder, number, value):
    """Signs in with its process id, and spins while a `hold` file names either."""
    pid = tf.strings.split(tf.io.read_file("/proc/self/stat"))[0]
    name = tf.strings.as_string(number)
    attempt = tf.strings.as_string(tf.timestamp(), precision=6)
    arrival = tf.strings.join([folder + "/ran", name, pid, attempt], "-")
    holds = [folder + "/hold-client-" + name, folder + "/hold-pid-" + pid]
    passed = wait_while(arrival, lambda: count_files(holds) > 0)
    return tf.where(passed, value, np.nan)


@tff.federated_computation(np.str_, at_clients(np.int32), at_clients(np.float32))
def _round(folder, numbers, values):
    everywhere = tff.federated_value(folder, tff.CLIENTS)
    outputs = tff.federated_map(_client, (everywhere, numbers, values))
    return tff.federated_sum(outputs), tff.federated_sum(numbers), outputs


class GatedRound:
    def __init__(self, folder):
        self._folder = folder
        self._threads = concurrent.futures.ThreadPoolExecutor()

    def run(self):
        return _round(str(self._folder), list(range(len(VALUES))), VALUES)

    def start(self, cluster):
        def in_context():
            with tff.framework.get_context_stack().install(cluster.context):
                return self.run()

        return self._threads.submit(in_context)

    def hold(self, *, client=None, pid=None):
        name = f"client-{client}" if pid is None else f"pid-{pid}"
        (self._folder / f"hold-{name}").touch()

    def release(self):
        for file in self._folder.glob("hold-*"):
            file.unlink()

    def attempts(self, client):
        """Returns the process id of each attempt at a client."""
        files = self._folder.glob(f"ran-{client}-*")
        return [int(file.name.split("-")[2]) for file in files]

    def wait_for(self, client, attempts=1):
        wait_until(lambda: len(self.attempts(client)) >= attempts)
        return self.attempts(client)
