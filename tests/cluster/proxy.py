"""A TCP proxy on loopback that can lose or hold up what passes through it."""

import contextlib
import socket
import threading


class Proxy:
    """Faults apply to the connections that are open. Later ones are sound."""

    def __init__(self, target):
        host, port = target.split(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.from_worker = bytearray()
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
        for each in [self._listener, *self._sockets]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self.release()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                driver, _ = self._listener.accept()
                worker = socket.create_connection(self._target)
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
                    sink.sendall(data)
                gate.wait()
                sink.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=pump, daemon=True).start()
