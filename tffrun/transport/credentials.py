"""What one side of a channel shows, and whom it trusts.

There is one mechanism, TLS. A side shows its own certificate, or else one that it makes
from the token. It trusts --tls_ca, or else the token's authority. A caller that has
both a certificate and a token also sends the authority's certificate for the same key.
"""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import grpc
from cryptography import x509

from tffrun import errors
from tffrun.transport import certificates, credential_files
from tffrun.transport.certificates import KeyPair
from tffrun.transport.credential_files import Certificates, Location, parsed

_VOUCHER = "tffrun-certificate-bin"

_log = logging.getLogger(__name__)

Options = list[tuple[str, Any]]


@dataclasses.dataclass(frozen=True)
class Credentials:
    """With none of its fields, the channel is plain text.

    Attributes:
        pair: This side's own certificate and key.
        ca: The file of --tls_ca, or else its content. If the content is empty, the
            system's authorities are meant.
        members: Those of the roster that are trusted, if not all are.
        custom: gRPC's own credentials, which are used as they are.
    """

    token: str | None = dataclasses.field(default=None, repr=False)
    pair: KeyPair | None = dataclasses.field(default=None, repr=False)
    ca: Location | bytes | None = None
    members: Collection[str] | None = None
    custom: grpc.ChannelCredentials | grpc.ServerCredentials | None = None

    @classmethod
    def of(cls, token: str | None, given: Any = None) -> "Credentials":
        """Takes what `connect` and `listen` do, and checks any files at once."""
        if isinstance(given, grpc.ChannelCredentials) and token:
            return cls(token, *_contents(given))
        if not isinstance(given, Certificates):
            return cls(token, custom=given)
        pair = None
        if given.cert or given.key:
            pair = credential_files.key_pair(given.cert, given.key)
        made = cls(token, pair, given.ca)
        made.trusted()
        return made

    def __bool__(self) -> bool:
        return any([self.token, self.pair, self.ca is not None, self.custom])

    @property
    def authority(self) -> certificates.Authority | None:
        return certificates.authority_of(self.token) if self.token else None

    @property
    def own(self) -> x509.Certificate | None:
        return parsed(self.pair.certificate)[0] if self.pair else None

    def trusted(self) -> list[x509.Certificate]:
        """Returns the certificates that --tls_ca has now."""
        if not self.ca:
            return []
        if isinstance(self.ca, bytes):
            return parsed(self.ca)
        listed = credential_files.certificates_in(self.ca)
        members = set(filter(certificates.is_member, listed))
        names = collections.Counter(map(certificates.name_in, members))
        if twice := [name for name, count in names.items() if count > 1]:
            raise errors.Error(
                f"{self.ca} has two certificates for {twice[0]}, so one could pass for "
                "the other. Keep only the right one."
            )
        return [
            each
            for each in listed
            if self.members is None
            or not certificates.is_member(each)
            or certificates.name_in(each) in self.members
        ]

    def roster(self) -> list[str]:
        """Returns the names of the trusted members, but for this side itself."""
        members = filter(certificates.is_member, self.trusted())
        own = self.own and certificates.name_in(self.own)
        return sorted(set(map(certificates.name_in, members)) - {own})

    def sites(self) -> dict[str, x509.Certificate]:
        """Returns, for a worker, the members of its roster that are no drivers."""
        listed = dataclasses.replace(self, members=None).trusted()
        named = {
            certificates.name_in(c): c for c in listed if certificates.is_member(c)
        }
        return {n: c for n, c in named.items() if n not in (self.members or ())}

    def say_roster(self) -> None:
        """Logs what people can compare by telephone."""
        for each in self.trusted() if self.roster() else ():
            if not certificates.is_member(each):
                name = each.subject.rfc4514_string()
                _log.warning("%s in the roster can issue any member's name.", name)
            elif each != self.own:
                name, short = certificates.name_in(each), certificates.fingerprint(each)
                _log.info("Trusting %s, whose fingerprint is %s.", name, short)

    def for_dialling(self) -> tuple[grpc.ChannelCredentials | None, Options]:
        """Returns gRPC's credentials, and the options that go with them."""
        if isinstance(self.custom, grpc.ChannelCredentials) or not self:
            return self.custom, []
        authority, trusted, host = self.authority, self.trusted(), None
        if any(map(certificates.is_member, trusted)):
            trusted = list(filter(certificates.is_member, trusted))
            host = certificates.MEMBER_HOST
        elif self.ca and not trusted:  # gRPC would trust the system's authorities.
            raise errors.Error(f"{self.ca!s} no longer lists the driver")
        elif authority and self.ca is None and not self.pair:
            trusted, host = [authority.certificate], certificates.TOKEN_HOST
        pair = self.pair or (authority.pair if authority else (None, None))
        tls = grpc.ssl_channel_credentials(certificates.as_pem(*trusted) or None, *pair)
        return tls, [("grpc.ssl_target_name_override", host)] if host else []

    def metadata(self) -> list[tuple[str, bytes]]:
        """Returns what each call carries. It is of no use without this side's key."""
        if not (self.authority and self.own):
            return []
        voucher = self.authority.certify(self.own.public_key())
        return [(_VOUCHER, certificates.as_pem(voucher))]

    def for_listening(self) -> grpc.ServerCredentials | None:
        if isinstance(self.custom, grpc.ServerCredentials) or not self:
            return self.custom
        authority, stranger = self.authority, certificates.stranger()
        if self.ca and not self.pair:
            raise errors.Error("TLS needs both --tls_cert and --tls_key.")
        pairs = [self.pair] if self.pair else []  # A caller picks one by its host.
        anchors = stranger.certificate
        if authority and not self.ca:
            pairs.append(authority.pair)
            anchors += certificates.as_pem(authority.certificate)

        def configuration() -> grpc.ServerCertificateConfiguration:
            listed = b""  # With a damaged roster, nobody gets in.
            with contextlib.suppress(errors.Error):
                listed = certificates.as_pem(*self.trusted())
            return grpc.ssl_server_certificate_configuration(
                [*pairs, stranger], listed + anchors
            )

        return grpc.dynamic_ssl_server_credentials(
            configuration(), configuration, bool(self.ca or authority)
        )

    def check(self, context: Any) -> str | None:
        """Returns a caller's certified name, if it has one. Call it for every call.

        TLS has checked the caller's certificate once, and it lets the stranger in.

        Raises:
            Unproven: With what the caller lacks.
        """
        shown = next(iter(context.auth_context().get("x509_pem_cert", ())), None)
        peer = parsed(shown)[0] if shown else None
        authority = self.authority
        if authority and not (self.ca or self.custom):
            if not (peer and authority.has_issued(peer)):
                raise Unproven("the caller has not shown that it has the token")
            return None
        if self.ca and not (peer and self._lists(peer)):
            name = certificates.name_in(peer) if peer else "the caller"
            raise Unproven(f"the certificate of {name} is not in --tls_ca")
        if authority:
            _check_voucher(authority, peer, dict(context.invocation_metadata() or ()))
        return certificates.name_in(peer) if peer else None

    def _lists(self, peer: x509.Certificate) -> bool:
        try:
            trusted = self.trusted()
        except errors.Error:
            return False
        if peer.issuer == peer.subject:
            return peer in trusted
        return not all(map(certificates.is_member, trusted))  # An authority's.


class Unproven(errors.Error):
    """A caller has not shown what this side asks for."""


def _check_voucher(
    authority: certificates.Authority,
    peer: x509.Certificate | None,
    metadata: dict[str, Any],
) -> None:
    if peer is None:
        raise Unproven(
            "the driver cannot check its token, as its credentials ask for no "
            "certificate. Give tffrun.listen a tffrun.Certificates in their place"
        )
    with contextlib.suppress(KeyError, ValueError):
        voucher = parsed(metadata[_VOUCHER])[0]
        if voucher.public_key() == peer.public_key() and authority.has_issued(voucher):
            return
    raise Unproven(
        "the certificate is right, but the caller's token is wrong or missing. Set "
        "TFFRUN_TOKEN to the same secret on both sides"
    )


def _contents(given: grpc.ChannelCredentials) -> tuple[KeyPair | None, bytes]:
    """The token's certificate must go beside these, and gRPC has no way to add it."""
    inner = given._credentials
    if not hasattr(inner, "_pem_root_certificates"):
        raise errors.Error(
            "Beside a token, credentials must be a tffrun.Certificates, or come from "
            "grpc.ssl_channel_credentials."
        )
    pair = KeyPair(inner._private_key, inner._certificate_chain)
    return pair if pair.key else None, inner._pem_root_certificates or b""
