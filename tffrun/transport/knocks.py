"""Finds out why a TLS handshake failed, so that both sides can say so.

gRPC tells a caller little, and the side that listens nothing. So the caller *knocks*:
it connects again as the stranger, and sends a `Card` that describes its credentials.
The other side compares that with its own, logs the reason and returns it. None of this
is proved, and none of it lets anybody in.
"""

import logging
import threading

import cachetools
import grpc

from tffrun import errors
from tffrun.transport import certificates, channels, service
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.credential_files import parsed
from tffrun.transport.credentials import Credentials
from tffrun.transport.version import Role

REASON = grpc.StatusCode.ABORTED  # The status whose details are the answer.

_ANY = "*"  # Stands for the system's authorities.
_SECONDS = 3.0
_REFUSALS_KEPT = 32
_SAME_TOKEN = "Set TFFRUN_TOKEN to the same secret on the driver and on each worker"

_log = logging.getLogger(__name__)


async def knock(address: str, own: Credentials, proxy: str = "") -> str | None:
    """Returns the reason that whoever answers gives, if it gives one."""
    try:
        pair, card = certificates.stranger(), card_of(own).SerializeToString()
    except errors.Error:  # Its roster is being rewritten.
        return None
    tls = grpc.ssl_channel_credentials(pair.certificate, *pair)
    options = [("grpc.ssl_target_name_override", certificates.STRANGER_HOST)]
    for way in tls, None:  # The other side may speak no TLS at all.
        async with channels.opened(address, way, options, proxy) as channel:
            try:
                await channel.unary_unary(service.KNOCK)(card, timeout=_SECONDS)
            except grpc.RpcError as error:
                if error.code() is REASON:
                    return errors.printable(error.details() or "") or None
    return None


def card_of(own: Credentials) -> pb.Card:
    card = pb.Card(is_custom=bool(own.custom), has_ca=own.ca is not None)
    if own.authority:
        card.token_hint = own.authority.hint
    if own.pair:
        chain = parsed(own.pair.certificate)
        card.name = certificates.name_in(chain[0])
        card.fingerprint = certificates.fingerprint(chain[0])
        card.issuer = chain[-1].issuer.rfc4514_string()
    if own.ca == b"":
        card.authorities.append(_ANY)
    for each in own.trusted():
        if certificates.is_member(each):
            card.roster[certificates.fingerprint(each)] = certificates.name_in(each)
        else:
            card.authorities.append(each.subject.rfc4514_string())
    return card


def reason(caller: pb.Card, listener: pb.Card, role: Role) -> str | None:
    """Says why these two cannot connect, if their cards show it. `role` listens."""
    other = "driver" if role == "worker" else "worker"
    if caller.is_custom:
        return f"the {other}'s TLS credentials do not fit the {role}'s"
    for side, peer, card, theirs in [
        (role, other, listener, caller),
        (other, role, caller, listener),
    ]:
        if card.has_ca and (fault := _unlisted(theirs, peer, card, side)):
            return fault
    if listener.token_hint and caller.token_hint not in (b"", listener.token_hint):
        return f"the tokens differ, so one of them is wrong. {_SAME_TOKEN}"
    if listener.token_hint and not caller.token_hint:
        return f"the {role} needs a token, and the {other} has none. {_SAME_TOKEN}"
    if caller.has_ca:
        return None
    if caller.token_hint and not listener.token_hint and not listener.name:
        return f"the {other} has a token, and the {role} has none. {_SAME_TOKEN}"
    if caller.name or (listener.name and (listener.has_ca or not listener.token_hint)):
        return f"TLS needs the {role}'s certificate, and the {other} has no --tls_ca"
    return None


def _unlisted(shown: pb.Card, who: str, card: pb.Card, whose: str) -> str | None:
    """Says why the --tls_ca on `card` does not admit the certificate `shown`."""
    if not shown.name:
        return (
            f"the {whose} has --tls_ca, so TLS needs a certificate of the {who}, which "
            "has none. Give it --tls_cert and --tls_key"
        )
    if shown.fingerprint in card.roster or {shown.issuer, _ANY} & {*card.authorities}:
        return None
    named = f"the {who}" if shown.name == who else f"the {who} {shown.name}"
    if shown.name in card.roster.values():
        return (
            f"{named} has the wrong key, or the {whose}'s roster is out of date. "
            f"That has another certificate for {shown.name} than the one with the "
            f"fingerprint {shown.fingerprint}"
        )
    if not card.authorities:
        return (
            f"{named} is not in the {whose}'s roster"
            f"{', or is no driver there' if who == 'driver' else ''}. Add its "
            "certificate to the file of --tls_ca"
        )
    return (
        f"the TLS certificate of {named} is from no authority in the {whose}'s --tls_ca"
    )


class Refusals:
    """Logs who was turned away, once, though it tries again and again.

    Any thread may use it.
    """

    def __init__(self, own: Credentials, role: Role) -> None:
        self._own, self._role = own, role
        self._told: cachetools.LRUCache[str, bool] = cachetools.LRUCache(_REFUSALS_KEPT)
        self._lock = threading.Lock()

    @property
    def lately(self) -> list[str]:
        with self._lock:
            return list(self._told)

    def answer(self, card: pb.Card, host: str) -> str:
        """Returns the answer to a knock, which is empty if nothing seems wrong."""
        try:
            found = reason(card, card_of(self._own), self._role)
        except errors.Error as error:
            self.note(host, str(error).rstrip("."))
            return f"the {self._role} cannot read its --tls_ca"
        if found:
            self.note(host, found)
        return errors.printable(found or "")

    def note(self, host: str, why: str) -> None:
        refusal = f"{host}: {errors.printable(why)}."
        with self._lock:
            is_new, self._told[refusal] = refusal not in self._told, True
        if is_new:
            caller = "driver" if self._role == "worker" else "worker"
            _log.warning("Turned away a %s at %s", caller, refusal)
