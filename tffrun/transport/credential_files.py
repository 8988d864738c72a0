"""Reads tokens, keys and certificates, and says what is wrong with them."""

import dataclasses
import functools
import os
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from tffrun import errors
from tffrun.transport.certificates import KeyPair, as_pem

TOKEN_VARIABLE = "TFFRUN_TOKEN"
MAKE_TOKEN = "python3 -c 'import secrets; print(secrets.token_hex(16))'"

_SHORTEST_TOKEN = 16

Location = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Certificates:
    """The PEM files of --tls_cert, --tls_key and --tls_ca, as `credentials`.

        own = tffrun.Certificates("driver.pem", "driver.key", ca="roster.pem")
        cluster = tffrun.listen("0.0.0.0:9000", credentials=own)

    Attributes:
        ca: A roster, or the certificates of authorities. It is read again for each
            call, so a change takes effect at once.
    """

    cert: Location | None = None
    key: Location | None = None
    ca: Location | None = None


def find_token(token: str | None = None, file: str | None = None) -> str | None:
    """Returns `token`, or that in `file`, or that in the environment, if any."""
    source = "The token"
    if token is None and file is not None:
        token, source = _text(_read(file)), f"The token in {file}"
    if token is None:
        token, source = os.environ.get(TOKEN_VARIABLE) or None, TOKEN_VARIABLE
    if token is None:
        return None
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise errors.Error(f"{source} must be one line of printable ASCII characters.")
    if len(token) < _SHORTEST_TOKEN:
        raise errors.Error(
            f"{source} has fewer than {_SHORTEST_TOKEN} characters, so whoever reaches "
            f"the port could guess it. Make a good one with: {MAKE_TOKEN}"
        )
    return token


def key_pair(cert: Location | None, key: Location | None) -> KeyPair:
    if not (cert and key):
        raise errors.Error("TLS needs both --tls_cert and --tls_key.")
    chain, private = certificates_in(cert), _text(_read(key)).encode()
    try:
        public = serialization.load_pem_private_key(private, None).public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        public = None
    if public != chain[0].public_key():
        raise errors.Error(
            f"{key} is not an unencrypted key for the certificate {cert}."
        )
    return KeyPair(private, as_pem(*chain))


def certificates_in(file: Location) -> list[x509.Certificate]:
    try:
        return _saved(_read(file))
    except ValueError:
        raise errors.Error(
            f"{file} is not a PEM file of certificates, or one of them is damaged."
        ) from None


@functools.lru_cache(256)
def parsed(pem: bytes) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates(pem)


@functools.lru_cache(8)
def _saved(content: bytes) -> list[x509.Certificate]:
    return parsed(_text(content).encode())


def _text(data: bytes) -> str:
    from bs4 import UnicodeDammit  # It is slow to import, and few programs need it.

    return UnicodeDammit(data, user_encodings=["utf-8"]).unicode_markup or ""


def _read(file: Location) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise errors.Error(f"Cannot read {file}: {error.strerror}.") from None
