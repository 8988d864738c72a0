"""Bytes that travel, and are cached, by their digest."""

import hashlib


class Blob:
    """Bytes that nobody changes. They are hashed when first needed, and not copied."""

    def __init__(self, data: bytes | memoryview, digest: bytes = b"") -> None:
        self.data, self._digest = data, digest

    def __len__(self) -> int:
        return len(self.data)

    @property
    def digest(self) -> bytes:
        # Not a `cached_property`, which on Python 3.11 has one lock for all blobs.
        if not self._digest:
            self._digest = hashlib.sha256(self.data).digest()
        return self._digest
