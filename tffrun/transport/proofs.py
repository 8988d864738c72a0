"""How a driver and a worker that dials it show that they have the same token."""

import dataclasses
import hashlib
import hmac
import json
import secrets
from typing import Literal

from tffrun.transport import protocol_pb2 as pb

Role = Literal["driver", "worker"]


def key_from(token: str | None) -> bytes:
    """It is slow on purpose, since whoever sees a proof can test guesses against it."""
    if token is None:
        return b""
    return hashlib.pbkdf2_hmac("sha256", token.encode(), b"tffrun.Driver", 200_000)


def nonce() -> bytes:
    return secrets.token_bytes(32)


@dataclasses.dataclass(frozen=True, repr=False)
class Proofs:
    """Those of one link.

    Each covers a random number from either side, so none is of use on another link. It
    covers the role too, so none can be sent back as the other side's.
    """

    key: bytes
    challenge: pb.Challenge
    claim: pb.Claim

    def of(self, role: Role, ticket: bytes = b"") -> bytes:
        """Returns the proof for the link, or with `ticket` for one call on it."""
        claim = self.claim
        numbers = self.challenge.nonce, claim.nonce, claim.process, ticket
        text = json.dumps([role, claim.name, *(each.hex() for each in numbers)])
        return hmac.digest(self.key, text.encode(), "sha256")

    def holds(self, proof: bytes, role: Role, ticket: bytes = b"") -> bool:
        return hmac.compare_digest(proof, self.of(role, ticket))
