"""Keeps a link to a driver that listens, and takes calls over it: `tffrun.Driver`."""

import asyncio
import concurrent.futures
import logging
import random
import socket
import threading
from collections.abc import Mapping

import grpc

from tffrun import errors
from tffrun.launch import tf_config
from tffrun.transport import connection, network, ports, proofs, roster
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.channels import PortChannel
from tffrun_worker.calls import Calls, Method
from tffrun_worker.driver_link import DriverLink, Unproven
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
        token: str | None,
        tls: grpc.ChannelCredentials | None,
        any_host: bool,
        audit: AuditLog | None = None,
    ) -> None:
        super().__init__(audit)
        host, port = tf_config.split_address(address)
        is_here = host == "localhost" or ports.is_loopback_address(host)
        if not (is_here or token or tls or any_host):
            raise errors.Error(
                f"Whoever answers at {host} could run code here. Without credentials "
                "a worker dials only its own host, as localhost. Set TFFRUN_TOKEN to "
                "the driver's secret, or give --tls_ca."
            )
        self.address, self._tls = tf_config.join_address(host, port), tls
        self._name, self._key = name, proofs.key_from(token)
        self._claim = pb.Claim(
            name=socket.gethostname() if name is None else name, process=proofs.nonce()
        )
        roster.check_name(self._claim.name)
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
            channel = PortChannel(self.address, None, self._tls)
            self._link = link = DriverLink(self.address, channel, self)
            try:
                problem = await self._visit(link)
            finally:
                await channel.close()
            if problem is None:
                pause = _FIRST_PAUSE_SECONDS
            elif problem != last_problem:
                _log.warning(
                    "Cannot join %s, and will go on trying: %s.", self.address, problem
                )
            last_problem = problem or ""
            # The pause varies, so that a driver's sites do not all come at once.
            await asyncio.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _visit(self, link: DriverLink) -> str | None:
        """Returns why the worker was not let in, or None once its link has dropped."""
        try:
            welcome = await link.join(self._key, self._claim)
        except (grpc.RpcError, TimeoutError, errors.Malformed, Unproven) as error:
            return _explain(error)
        if welcome.refusal:
            # Only a driver that has proved itself can end a worker, and only a new one.
            if welcome.is_final and not self._has_joined:
                raise errors.Error(
                    f"The driver at {self.address} refused this worker. "
                    f"{_printable(welcome.refusal)}."
                )
            return _printable(welcome.refusal)
        self._has_joined, name = True, _printable(welcome.name)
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


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer: the host is down, frozen or behind a firewall"
    if not isinstance(error, grpc.RpcError):
        return str(error).rstrip(".")
    return _printable(str(connection.diagnose(error, "driver")))


def _printable(text: str) -> str:
    """What a stranger says must not pass for further lines of the log."""
    return "".join(each if each.isprintable() else "?" for each in text[:500])
