"""Decides who may call a worker. A graph can read and write this host's files."""

import dataclasses
from collections.abc import Sequence

import grpc

from tffrun import errors
from tffrun.launch import tf_config
from tffrun.transport import ports
from tffrun.transport.credentials import Credentials, Unproven

HOW_TO_OPEN = (
    "To serve other hosts, set TFFRUN_TOKEN to the same secret on each worker and on "
    "the driver."
)

_DRIVER = "driver"


@dataclasses.dataclass(frozen=True)
class Caller:
    """The driver of a call on either kind of link.

    Attributes:
        name: The one that its certificate proves, if it has one.
    """

    address: str
    name: str | None = None

    @classmethod
    def at(cls, context: grpc.ServicerContext, name: str | None = None) -> "Caller":
        host, port = ports.split_peer(context.peer())
        return cls(tf_config.join_address(host, int(port)) if port else host, name)

    def __str__(self) -> str:
        proof = "" if self.name is None else f" (certified as {self.name!r})"
        return self.address + proof


@dataclasses.dataclass(frozen=True)
class Access:
    """Without a token or --tls_ca, `any_host` admits strangers."""

    credentials: Credentials = dataclasses.field(default_factory=Credentials)
    any_host: bool = False

    def admit(self, context: grpc.ServicerContext) -> Caller:
        """Raises `Unproven` unless the caller is welcome."""
        own = self.credentials
        name = own.check(context)
        if not (
            own.token or own.ca or self.any_host or ports.is_loopback(context.peer())
        ):
            raise Unproven(
                f"this worker has no token, so serves only its own host. {HOW_TO_OPEN}"
            )
        return Caller.at(context, name)


def trusting_drivers(own: Credentials, named: Sequence[str], host: str) -> Credentials:
    """Narrows a roster to the drivers in it, so that no site can pass for one.

    Args:
        named: Those of --drivers.
        host: The one that the worker dials, if any.
    """
    if not (roster := own.roster()) and not named:
        return own
    if unknown := [name for name in named if name not in roster]:
        raise errors.Error(
            f"--drivers names {', '.join(unknown)}, but --tls_ca has the members "
            f"{', '.join(roster) or 'none'}."
        )
    usual = [name for name in (_DRIVER, host) if name in roster][:1]
    if len(roster) == 1:
        usual = roster
    if not (named or usual):
        raise errors.Error(
            f"No certificate in the roster is named {_DRIVER}. Say with --drivers=NAME "
            f"which of {', '.join(roster)} may send work, so that no other can."
        )
    return dataclasses.replace(own, members=frozenset(named or usual))
