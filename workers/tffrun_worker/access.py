"""Decides who may call a worker. A graph can read and write this host's files."""

import dataclasses
import hmac

import grpc

from tffrun.launch import tf_config
from tffrun.transport import credentials, ports

HOW_TO_OPEN = (
    "To serve other hosts, set TFFRUN_TOKEN to the same secret on each worker and on "
    "the driver."
)

Refusal = tuple[grpc.StatusCode, str]


@dataclasses.dataclass(frozen=True)
class Access:
    """With a `token`, all must present it. Without, `any_host` admits strangers."""

    token: str | None = dataclasses.field(default=None, repr=False)
    any_host: bool = False

    @property
    def is_loopback_only(self) -> bool:
        return self.token is None and not self.any_host

    def objection(self, context: grpc.ServicerContext) -> Refusal | None:
        """Returns how to end the call, unless its caller is welcome."""
        if self.token is not None:
            key, expected = credentials.authorization(self.token)
            presented = dict(context.invocation_metadata()).get(key, "")
            if not presented:
                return (
                    grpc.StatusCode.UNAUTHENTICATED,
                    "this worker needs a token. Set TFFRUN_TOKEN on the driver.",
                )
            if not hmac.compare_digest(presented.encode(), expected.encode()):
                return (
                    grpc.StatusCode.UNAUTHENTICATED,
                    "the token is wrong. Give the driver the worker's TFFRUN_TOKEN.",
                )
        elif self.is_loopback_only and not ports.is_loopback(context.peer()):
            return (
                grpc.StatusCode.PERMISSION_DENIED,
                f"this worker has no token, so serves only its own host. {HOW_TO_OPEN}",
            )
        return None


def caller(context: grpc.ServicerContext) -> str:
    """Names the driver of a call on either kind of link, for a log."""
    host, port = ports.split_peer(context.peer())
    address = tf_config.join_address(host, int(port))
    name = ports.certified_name(context.auth_context())
    return address if name is None else f"{address} (certified as {name!r})"
