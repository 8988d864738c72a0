"""Keys, from which a client's unseeded draws follow."""

import hashlib
import os

KEY_BYTES = 16


def random() -> bytes:
    return os.urandom(KEY_BYTES)


def derive(key: bytes, *labels: object) -> bytes:
    """Returns a key that tells nothing of `key`. Labels count by their `repr`."""
    return hashlib.blake2b(
        repr((key, *labels)).encode(), digest_size=KEY_BYTES
    ).digest()
