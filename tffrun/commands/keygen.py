"""Makes a key and a certificate, by which a site or a driver proves who it is.

Usage: tffrun-keygen NAME

It writes NAME.key, which never leaves this host, and NAME.pem, which is no secret. A
file of several .pem files is a roster, and goes to --tls_ca. On the driver's host,
give the name `driver`.
"""

import os
import re
from pathlib import Path

from absl import flags

from tffrun import errors
from tffrun.commands import entry
from tffrun.transport import certificates, credential_files

_LONGEST_NAME = 64  # That of a certificate's common name, in bytes.


def main() -> None:
    entry.run(_run, flags.FlagValues(), __doc__, takes_paths=True)


def _run(arguments: list[str]) -> None:
    if len(arguments) != 1:
        raise errors.Error("Give one name, as in: tffrun-keygen north")
    name = Path(arguments[0]).name
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > _LONGEST_NAME:
        raise errors.Error(
            f"A name has up to {_LONGEST_NAME} letters, digits, dots, hyphens and "
            f"underscores, and {name!r} does not."
        )
    key, cert = (Path(arguments[0]).with_name(name + end) for end in (".key", ".pem"))
    if taken := next(filter(os.path.lexists, (key, cert)), None):
        raise errors.Error(
            f"{taken} exists already. For a new key, move it away first."
        )
    pair = certificates.new_member(name)
    try:
        _create(key, pair.key, 0o600)
        _create(cert, pair.certificate, 0o644)
    except OSError as error:
        raise errors.Error(
            f"Cannot write {error.filename}: {error.strerror}."
        ) from None
    fingerprint = certificates.fingerprint(credential_files.parsed(pair.certificate)[0])
    print(f"Wrote {key}. It stays on this host.")
    print(f"Wrote {cert}, for the roster. Its fingerprint is {fingerprint}.")


def _create(path: Path, content: bytes, mode: int) -> None:
    with open(path, "xb", opener=lambda at, how: os.open(at, how, mode)) as file:
        file.write(content)
