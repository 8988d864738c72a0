"""Bytes that travel, and are cached, by their digest."""

import functools
import hashlib


class Blob:
    """Bytes that nobody changes. They are hashed when first needed, and not copied."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()
