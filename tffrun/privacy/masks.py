"""Hides each site's words, so that only their sum over all the sites can be read.

Each site makes a fresh X25519 key, and learns the others'. From the secret of each pair
of sites come two things:

- A *mask*, which one of the two adds and the other subtracts. So the masks cancel in
  the sum, as in Bonawitz et al., "Practical Secure Aggregation" (2017).
- A *part* of both sites' *seals*. A seal is one more mask, which does not cancel. Until
  the parts are told, even the sum is noise, so a share that comes late is worthless.

Both sites of a pair know their part. So any one site may be lost once its share is in.

    keys = [SiteKey() for _ in sites]
    secrets = [key.agree([each.public for each in keys], b"this sum") for key in keys]
    total = sum(each.masked(words) for each, words in zip(secrets, sites))
    unseal(total, {place: each.seal_parts for place, each in enumerate(secrets)})
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import x25519
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_KEY_BYTES = 32
_WORDS_AT_ONCE = 1 << 15  # They stay in the processor's cache for all the masks.


def fingerprint(*parts: bytes) -> bytes:
    """Returns a hash that no other list of parts has."""
    return hashlib.sha256(b"".join(hashlib.sha256(p).digest() for p in parts)).digest()


@dataclasses.dataclass(frozen=True, repr=False)
class Secrets:
    """What one site shares with each site of a sum. Its own entries are empty."""

    place: int
    mask_keys: Sequence[bytes]
    seal_parts: Sequence[bytes]

    def masked(self, words: np.ndarray) -> np.ndarray:
        """Masks and seals `words` in place. Use it for one array of words only."""
        added = [*self.mask_keys[: self.place], fingerprint(*self.seal_parts)]
        return _with_streams(words, added, self.mask_keys[self.place + 1 :])


class SiteKey:
    """One site's key for one sum."""

    def __init__(self) -> None:
        self._private = x25519.X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, keys: Sequence[bytes], context: bytes) -> Secrets:
        """Takes all the sites' public keys, with this one among them.

        Sites that were given other keys or another `context` get other secrets.

        Raises:
            ValueError: If a key is no valid one.
        """
        info, derived = fingerprint(context, *keys), []
        for key in keys:
            if key == self.public:
                derived.append(b"")
                continue
            shared = self._private.exchange(
                x25519.X25519PublicKey.from_public_bytes(key)
            )
            derived.append(
                HKDF(hashes.SHA256(), 2 * _KEY_BYTES, None, info).derive(shared)
            )
        return Secrets(
            keys.index(self.public),
            [each[:_KEY_BYTES] for each in derived],
            [each[_KEY_BYTES:] for each in derived],
        )


def unseal(total: np.ndarray, told: Mapping[int, Sequence[bytes]]) -> np.ndarray:
    """Takes the seals off a sum of shares, in place.

    Args:
        told: By its place, the `seal_parts` of every site, or of all but one.
    """
    places = range(len(next(iter(told.values()))))

    def parts_of(site: int) -> Sequence[bytes]:
        if site in told:
            return told[site]
        return [b"" if other == site else told[other][site] for other in places]

    return _with_streams(total, [], [fingerprint(*parts_of(site)) for site in places])


def _with_streams(
    words: np.ndarray, added: Sequence[bytes], subtracted: Sequence[bytes]
) -> np.ndarray:
    """Adds and subtracts these keys' streams of AES-256-CTR, modulo 2^64."""
    streams = [
        (apply, Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor())
        for apply, keys in [(np.add, added), (np.subtract, subtracted)]
        for key in keys
    ]
    zeros = memoryview(bytes(8 * _WORDS_AT_ONCE))
    mask = np.empty(_WORDS_AT_ONCE + 2, "<i8")  # The cipher wants a block to spare.
    for start in range(0, len(words), _WORDS_AT_ONCE):
        piece = words[start : start + _WORDS_AT_ONCE]
        for apply, stream in streams:
            stream.update_into(zeros[: piece.nbytes], mask.view(np.uint8).data)
            apply(piece, mask[: len(piece)], out=piece)
    return words
