"""Real worker processes for tests."""

import os
import re
import subprocess
import sys
import tempfile
import time

import grpc
import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

TOKEN = "correct-horse-battery-staple"
FALLBACK = "A computation runs without"


class Worker:
    """A `tffrun-worker`. It starts at once, and `address` waits until it serves."""

    def __init__(self, *flags, env=None, prefix=()):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._ready = None
        self._names = [f.partition("=")[2] for f in flags if f.startswith("--name=")]
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "tffrun_worker", *flags],
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **(env or {})},
            text=True,
        )

    @property
    def ready_line(self):
        self._ready = self._ready or self.process.stdout.readline()
        assert self._ready, f"The worker did not start:\n{self.log()}"
        return self._ready

    @property
    def port(self):
        return int(re.search(r":(\d+) \(", self.ready_line)[1])

    @property
    def address(self):
        """For a worker that dials out, its name."""
        port = self.port
        return self._names[-1] if self._names else f"127.0.0.1:{port}"

    def health(self):
        return health(self.address)

    def log(self):
        return os.pread(self._log.fileno(), 2**20, 0).decode()

    def stop(self):
        self.process.kill()
        self.process.communicate()
        self._log.close()


def health(address):
    """Returns what gRPC's standard health service says, or None if nothing."""
    with grpc.insecure_channel(address) as channel:
        try:
            reply = HealthStub(channel).Check(HealthCheckRequest(), timeout=30)
        except grpc.RpcError:
            return None
    return reply.ServingStatus.Name(reply.status)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)
    return value


def is_running(process: psutil.Process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
