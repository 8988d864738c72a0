"""A TCP proxy on loopback that can lose or hold up what passes through it."""

import contextlib
import socket
import threading
import time


class Proxy:
    """Faults apply to the connections that are open. Later ones are sound."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.from_worker = bytearray()
        self.from_driver = bytearray()
        self._sockets = []
        self._gates = {"requests": [], "replies": []}
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, *directions):
        for direction in directions:
            for gate in self._gates[direction]:
                gate.clear()

    def release(self):
        for gate in self._gates["requests"] + self._gates["replies"]:
            gate.set()

    def close(self):
        _shut([self._listener, *self._sockets])
        self.release()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._take(self._listener.accept()[0])

    def _take(self, driver):
        self._join(driver, _dial(self._target))

    def _join(self, driver, worker):
        self._sockets += [driver, worker]
        self._start("requests", driver, worker)
        self._start("replies", worker, driver)

    def _start(self, direction, source, sink):
        gate = threading.Event()
        gate.set()
        self._gates[direction].append(gate)

        def pump():
            with contextlib.suppress(OSError):
                while (data := source.recv(65536)) and gate.wait():
                    if direction == "replies":
                        self.from_worker += data
                    else:
                        self.from_driver += data
                    sink.sendall(data)
                gate.wait()
                sink.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=pump, daemon=True).start()


class Switch(Proxy):
    """The same for a worker that dials. It waits here until a driver listens.

    Attributes:
        flags: For that worker.
        address: The worker's, which is its name.
    """

    def __init__(self, name):
        self._is_shut = False
        super().__init__(None)
        self.flags = f"--connect={self.address}", f"--name={name}"
        self.address = name

    def put_through(self, target):
        self._target = target

    def close(self):
        """Drops the worker's links, until it is put through again."""
        self._target, sockets, self._sockets = None, self._sockets, []
        _shut(sockets)
        self.release()

    def shut(self):
        self._is_shut = True
        super().close()

    def _take(self, worker):
        while not self._is_shut:
            with contextlib.suppress(OSError):
                if target := self._target:
                    return self._join(_dial(target), worker)
            time.sleep(0.02)
        worker.close()


def _dial(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)))


def _shut(sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
