"""The two kinds of link behind one interface, so that a test runs over both."""

import contextlib
import itertools

import portpicker

import tffrun
from tests.cluster.proxy import Proxy, Switch

FLAGS = "--device=cpu", "--max_concurrent_computation_calls=2"


class Ports(contextlib.ExitStack):
    """The driver dials. `addresses` are those of two workers that tests share."""

    gone = "connection refused"

    def __init__(self, addresses, start_worker):
        super().__init__()
        self.addresses, self.start = addresses, start_worker

    def start_again(self, worker):
        return self.start(f"--port={worker.port}")

    def proxy(self, address):
        return self.enter_context(contextlib.closing(Proxy(address)))

    def connect(self, addresses, **options):
        return tffrun.connect(addresses, **options)


class Sites(contextlib.ExitStack):
    """Each worker dials a switch, which puts it through if a test's cluster has it."""

    gone = "its link from 127.0.0.1 dropped"

    def __init__(self, shared, start_worker):
        super().__init__()
        self.addresses, self._switches = list(shared), dict(shared)
        self._start_worker, self._numbers = start_worker, itertools.count()

    def start(self, *flags):
        """Its name comes before those of the shared workers."""
        name = f"east-{next(self._numbers)}"
        self._switches[name] = switch = Switch(name)
        self.callback(switch.shut)
        return self._start_worker(*switch.flags, *flags)

    def start_again(self, worker):
        return self._start_worker(*self._switches[worker.address].flags)

    def proxy(self, address):
        return self._switches[address]

    def connect(self, addresses, **options):
        address = f"127.0.0.1:{portpicker.pick_unused_port()}"
        for name in addresses:
            self._switches[name].put_through(address)
            self.callback(self._switches[name].close)
        cluster = tffrun.listen(address, workers=len(addresses), **options)
        assert cluster.addresses == list(addresses)
        return cluster
