"""The version of the protocol, which a driver and a worker must share.

Every call names its caller's version, and the other side refuses any but its own before
it reads a message. So a site never runs for a driver that does not know its rules.
"""

import re
from typing import Literal

import grpc

CURRENT = 6
HEADER = "tffrun-protocol"

# Version 1 ends its refusals with this. They do not say which side to upgrade.
_REFUSAL_OF_VERSION_1 = "Install the same release of tffrun on both"

Role = Literal["driver", "worker"]


def header() -> tuple[str, str]:
    """Returns the gRPC metadata entry that names this side's version."""
    return HEADER, str(CURRENT)


def objection(
    context: grpc.ServicerContext | grpc.aio.ServicerContext, caller: Role
) -> str | None:
    """Returns why a call cannot be taken, or None if its caller has this version."""
    named = dict(context.invocation_metadata() or ()).get(HEADER, "")
    if not re.fullmatch("[0-9]{1,9}", named):
        return f"the caller names no version of the protocol, so is no tffrun {caller}"
    return None if int(named) == CURRENT else _mismatch(caller, int(named))


def explain(refusal: str, peer: Role) -> str:
    """Returns a peer's refusal, with the side to upgrade if the peer left that out."""
    return _mismatch(peer, 1) if _REFUSAL_OF_VERSION_1 in refusal else refusal


def _mismatch(peer: Role, theirs: int) -> str:
    driver, worker = (theirs, CURRENT) if peer == "driver" else (CURRENT, theirs)
    older, newer = ("driver", "worker") if driver < worker else ("worker", "driver")
    return (
        f"the driver speaks protocol version {driver}, and the worker version "
        f"{worker}. Upgrade tffrun on the {older} to the {newer}'s release"
    )
