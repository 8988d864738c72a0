"""Makes the certificates by which drivers and workers prove themselves.

A *member's* is self-signed, and counts where a roster lists it. A *token's* is issued
by an authority whose key follows from the token, so whoever has the token can make one.
The *stranger's* has a key that anyone can work out. It opens nothing, and only lets a
caller that was turned away ask why.
"""

import contextlib
import datetime
import functools
import hashlib
import ipaddress
import re
import secrets
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

# TLS checks a host's name. These certificates are for no host, so each kind has one.
MEMBER_HOST = "member.tffrun.invalid"
TOKEN_HOST = "token.tffrun.invalid"
STRANGER_HOST = "stranger.tffrun.invalid"

# They do not expire, so a wrong clock locks nobody out. A roster revokes them.
_VALID = datetime.datetime(2020, 1, 1), datetime.datetime(9999, 1, 1)
# Without this, gRPC lets any trusted certificate issue others, even with CA:false.
_SIGNS_NO_CERTIFICATES = x509.KeyUsage(
    digital_signature=True,
    key_cert_sign=False,
    crl_sign=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


class KeyPair(NamedTuple):
    """Both are PEM, in the order that gRPC takes them."""

    key: bytes
    certificate: bytes


class Authority:
    """That of a token. Deriving it is slow on purpose, as guesses can be tested."""

    def __init__(self, token: str) -> None:
        secret = hashlib.scrypt(
            token.encode(), salt=b"tffrun", n=2**15, r=8, p=1, maxmem=2**26, dklen=31
        )
        self._key, name = _key_from(secret), _name("tffrun token authority")
        self.certificate = (
            _builder(name, name, self._key.public_key(), x509.random_serial_number())
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .sign(self._key, hashes.SHA256())
        )
        own = ec.generate_private_key(ec.SECP256R1())
        self.pair = _pair(own, self.certify(own.public_key()))
        # Enough to tell that two tokens differ, and too little to confirm a guess.
        self.hint = hashlib.sha256(secret).digest()[:2]
        self.has_issued = functools.lru_cache(1024)(self._has_issued)  # For each call.

    def certify(self, public_key: Any) -> x509.Certificate:
        """Says that whoever holds this key has the token."""
        subject, issuer = _name(TOKEN_HOST), self.certificate.subject
        builder = _builder(subject, issuer, public_key, x509.random_serial_number())
        return _for_hosts(builder, TOKEN_HOST).sign(self._key, hashes.SHA256())

    def _has_issued(self, certificate: x509.Certificate) -> bool:
        try:
            certificate.verify_directly_issued_by(self.certificate)
        except (ValueError, TypeError, InvalidSignature):
            return False
        return True


authority_of = functools.lru_cache(8)(Authority)


def new_member(name: str) -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    # TLS finds a certificate by its subject, so no two may share one.
    unit = x509.NameAttribute(x509.NameOID.SERIAL_NUMBER, secrets.token_hex(8))
    subject = x509.Name([unit, *_name(name)])
    builder = _builder(subject, subject, key.public_key(), x509.random_serial_number())
    return _pair(key, _for_hosts(builder, MEMBER_HOST, name).sign(key, hashes.SHA256()))


@functools.cache
def stranger() -> KeyPair:
    """Every process makes the same bytes."""
    key, name = _key_from(b"stranger"), _name(STRANGER_HOST)
    builder = _for_hosts(_builder(name, name, key.public_key(), 1), STRANGER_HOST)
    return _pair(key, builder.sign(key, hashes.SHA256(), ecdsa_deterministic=True))


@functools.lru_cache(1024)
def is_member(certificate: x509.Certificate) -> bool:
    return MEMBER_HOST in _hosts(certificate)


@functools.lru_cache(1024)
def name_in(certificate: x509.Certificate) -> str:
    """Returns its common name, or else its first alternative name."""
    common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return next(iter([*(str(each.value) for each in common), *_hosts(certificate)]), "")


def fingerprint(certificate: x509.Certificate) -> str:
    """Short enough to compare over the telephone."""
    return certificate.fingerprint(hashes.SHA256())[:16].hex(" ", 2)


def sign(pair: KeyPair, message: bytes) -> bytes:
    """Takes a member's pair."""
    return bytes(_private_key(pair.key).sign(message, ec.ECDSA(hashes.SHA256())))


def has_signed(member: x509.Certificate, message: bytes, signature: bytes) -> bool:
    key: Any = member.public_key()
    try:
        key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True


@functools.lru_cache(8)
def _private_key(pem: bytes) -> Any:
    return serialization.load_pem_private_key(pem, None)


def as_pem(*certificates: x509.Certificate) -> bytes:
    return b"".join(c.public_bytes(serialization.Encoding.PEM) for c in certificates)


def _hosts(certificate: x509.Certificate) -> list[str]:
    kind = x509.SubjectAlternativeName
    try:
        names = certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return []
    return [str(each.value) for each in names]


def _key_from(secret: bytes) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(secret) + 1, ec.SECP256R1())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name, issuer: x509.Name, public_key: Any, serial: int
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(issuer, subject, public_key, serial, *_VALID)


def _for_hosts(
    builder: x509.CertificateBuilder, *hosts: str
) -> x509.CertificateBuilder:
    """Leaves out what is no host's name or address."""
    names: list[x509.GeneralName] = []
    for host in hosts:
        with contextlib.suppress(ValueError):
            names.append(x509.IPAddress(ipaddress.ip_address(host)))
        if re.fullmatch(r"[A-Za-z][A-Za-z0-9.-]*", host):
            names.append(x509.DNSName(host))
    return (
        builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_SIGNS_NO_CERTIFICATES, critical=True)
    )


def _pair(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> KeyPair:
    private = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.NoEncryption(),
    )
    return KeyPair(private, as_pem(certificate))
