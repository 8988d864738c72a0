"""Reads tokens and certificates, for drivers and workers alike."""

import codecs
import os
import ssl
from pathlib import Path

import grpc

from tffrun import errors

TOKEN_VARIABLE = "TFFRUN_TOKEN"


def find_token(token: str | None = None, file: str | None = None) -> str | None:
    """Returns `token`, or that in `file`, or that in the environment, if any."""
    source = "The token"
    if token is None and file is not None:
        data = _read(file)
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        token = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        source = f"The token in {file}"
    if token is None:
        token, source = os.environ.get(TOKEN_VARIABLE) or None, TOKEN_VARIABLE
    if token is None:
        return None
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise errors.Error(f"{source} must be one line of printable ASCII characters.")
    return token


def authorization(token: str) -> tuple[str, str]:
    """Returns the gRPC metadata entry that presents `token`."""
    return "authorization", f"Bearer {token}"


def for_dialling(
    ca: str | None, cert: str | None, key: str | None
) -> grpc.ChannelCredentials | None:
    """Returns TLS credentials from PEM files, or None if none is named."""
    if not (ca or cert or key):
        return None
    pair = _key_pair(cert, key) if cert or key else (None, None)
    return grpc.ssl_channel_credentials(_pem(ca) if ca else None, *pair)


def for_listening(
    ca: str | None, cert: str | None, key: str | None
) -> grpc.ServerCredentials | None:
    """Like `for_dialling`. With `ca`, callers need a certificate that it signed."""
    if not (ca or cert or key):
        return None
    return grpc.ssl_server_credentials(
        [_key_pair(cert, key)], _pem(ca) if ca else None, require_client_auth=bool(ca)
    )


def _key_pair(cert: str | None, key: str | None) -> tuple[bytes, bytes]:
    if not (cert and key):
        raise errors.Error("TLS needs both --tls_cert and --tls_key.")
    pair = _pem(key), _pem(cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, lambda: "")
    except ssl.SSLError as error:
        raise errors.Error(
            f"{key} is not an unencrypted key for the certificate {cert}: {error}"
        ) from None
    return pair


def _pem(file: str) -> bytes:
    data = _read(file).removeprefix(codecs.BOM_UTF8)
    if b"-----BEGIN" not in data:
        raise errors.Error(f"{file} is not a PEM file.")
    return data


def _read(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise errors.Error(f"Cannot read {file}: {error.strerror}.") from None
