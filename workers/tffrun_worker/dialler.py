"""Keeps a link to a driver that listens, and takes calls over it: `tffrun.Driver`."""

import asyncio
import concurrent.futures
import logging
import random
import secrets
import socket
import threading
from collections.abc import Mapping

import grpc

from tffrun import errors
from tffrun.launch import tf_config
from tffrun.transport import connection, members, network, ports, proxies
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.channels import PortChannel
from tffrun.transport.credentials import Credentials
from tffrun_worker.access import Caller
from tffrun_worker.calls import Calls, Method
from tffrun_worker.driver_link import DriverLink
from tffrun_worker.guard.audit import AuditLog

_FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 3.0

_log = logging.getLogger(__name__)


class Dialler(Calls):
    """Dials on the network's thread, from `serve` until `drain`.

    Args:
        name: By default this host's. A certificate's name overrides it.
        any_host: Whether to dial another host that cannot prove itself.
    """

    def __init__(
        self,
        address: str,
        name: str | None,
        own: Credentials,
        any_host: bool,
        audit: AuditLog | None = None,
    ) -> None:
        super().__init__(audit)
        host, port = tf_config.split_address(address)
        if not (ports.is_this_host(host) or own or any_host):
            raise errors.Error(
                f"Whoever answers at {host} could run code here. Without credentials "
                "a worker dials only its own host, as localhost. Set TFFRUN_TOKEN to "
                "the driver's secret, or give --tls_ca."
            )
        self.address, self._own = tf_config.join_address(host, port), own
        # Behind a proxy, localhost could be anybody.
        self._proxy = proxies.for_host(host, port) if own or any_host else ""
        self._driver = Caller(self.address, _proven_name(own, host))
        self._name = name
        self._hello = pb.Hello(
            name=socket.gethostname() if name is None else name,
            process=secrets.token_bytes(),
        )
        members.check_name(self._hello.name)
        self._has_joined = False
        self._dialling: concurrent.futures.Future[None] | None = None
        self._link: DriverLink | None = None
        self._draining = threading.Event()

    def serve(self, methods: Mapping[str, Method]) -> None:
        super().serve(methods)
        self._dialling = network.start(self._keep_dialling())

    def check(self) -> None:
        if self._dialling and self._dialling.done():
            self._dialling.result()

    def drain(self) -> None:
        super().drain()
        self._draining.set()

    def stop(self) -> None:
        if self._dialling:
            self._dialling.cancel()
        super().stop()

    @property
    def is_idle(self) -> bool:
        return self._link is None or self._link.is_idle

    async def _keep_dialling(self) -> None:
        pause, last_problem = _FIRST_PAUSE_SECONDS, ""
        while not self._draining.is_set():
            problem = await self._dial()
            if problem is None:
                pause = _FIRST_PAUSE_SECONDS
            elif problem != last_problem:
                way = f" through the proxy {proxies.shown(self._proxy)}"
                _log.warning(
                    "Cannot join %s%s, and will go on trying: %s.",
                    *(self.address, way if self._proxy else "", problem),
                )
            last_problem = problem or ""
            # The pause varies, so that a driver's sites do not all come at once.
            await asyncio.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _dial(self) -> str | None:
        """Returns why the worker was not let in, or None once its link has dropped."""
        try:
            channel = PortChannel(self.address, self._own, self._proxy)
        except errors.Error as error:
            return str(error).rstrip(".")
        self._link = link = DriverLink(self._driver, channel, self)
        try:
            return await self._visit(link)
        finally:
            await channel.close()

    async def _visit(self, link: DriverLink) -> str | None:
        try:
            welcome = await link.join(self._hello)
        except (grpc.RpcError, TimeoutError, errors.Malformed) as error:
            return await self._explain(error)
        if welcome.refusal:
            # Only a driver that has proved itself can end a worker, and only a new one.
            if welcome.is_final and not self._has_joined:
                raise errors.Error(
                    f"The driver at {self.address} refused this worker. "
                    f"{errors.printable(welcome.refusal)}."
                )
            return errors.printable(welcome.refusal)
        self._has_joined, name = True, errors.printable(welcome.name)
        if self._name not in (None, name):
            _log.warning("--name is ignored, as the certificate says %s.", name)
        _log.info(
            "The driver at %s came, and calls this worker %s.", self.address, name
        )
        try:
            await link.take_calls(welcome.patience)
        except TimeoutError:
            _log.info("The driver at %s went silent.", self.address)
        else:
            _log.info("The driver at %s went.", self.address)
        return None

    async def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return "no answer: the host is down, frozen or behind a firewall"
        if not isinstance(error, grpc.RpcError):
            return str(error).rstrip(".")
        if self._proxy and "Connection refused" in str(error):
            return "connection refused: the proxy does not listen there"
        problem = connection.diagnose(error, "driver")
        if isinstance(problem, connection.NoHandshake):
            problem = await connection.explained(
                problem, self.address, self._own, self._proxy
            )
        return errors.printable(str(problem))


def _proven_name(own: Credentials, host: str) -> str | None:
    """gRPC does not show a driver's certificate, but only these can have passed."""
    if own.members:
        return " or ".join(sorted(own.members))
    return host if own.ca or own.pair else None
