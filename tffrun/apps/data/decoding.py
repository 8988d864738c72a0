"""Opens a file, which may be gzipped, as text."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from tffrun import errors
from tffrun.apps.data import limits
from tffrun.apps.data.records import WAY_IN

WINDOWS = "cp1252"

_UNMARKED = ["utf-8", WINDOWS]
_MARKED = ["utf-16le", "utf-16be", "utf-32le", "utf-32be"]
_BLOCK_BYTES = 1 << 14
_SAMPLE_BLOCKS = 2048


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextlib.contextmanager
def opened(
    path: Path, kind: str, newline: str | None = None
) -> Iterator[io.TextIOWrapper]:
    """The text after any byte-order mark. `kind` says what the file should be."""
    advice = "Save it as text in UTF-8."
    try:
        with (gzip.open if is_packed(path) else open)(path, "rb") as file:
            sample = _sample(file, path)
            guess = UnicodeDammit(sample, user_encodings=_UNMARKED)
            encoding = guess.original_encoding if sample else "utf-8"
            if b"\0" in sample[:4096] and encoding not in _MARKED:
                raise errors.Error(f"{path} is not {kind}. {advice} {WAY_IN}")
            if encoding not in _UNMARKED + _MARKED:
                raise UnicodeError
            del guess, sample
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, newline=newline)
            if text.read(1) != "\N{BYTE ORDER MARK}":
                text.seek(0)
            yield text
    except UnicodeError:
        raise errors.Error(f"{path} has an unknown encoding. {advice}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise errors.Error(f"{path} is damaged or not gzipped: {error}") from None


def _sample(file: Any, path: Path) -> bytes:
    """Up to about 32 MB of the file, without the blocks that are plain ASCII."""
    packed = path.stat().st_size
    blocks = [file.read(_BLOCK_BYTES)]
    is_full = False
    while block := file.read(_BLOCK_BYTES):
        if is_packed(path):
            limits.check_unpacked(file.tell(), packed, limits.UNPACKED_TEXT, path)
        elif is_full:
            break
        if not is_full and not block.isascii():
            blocks.append(block)
            # It must not end inside a character.
            is_full = len(blocks) > _SAMPLE_BLOCKS and block[-2:].isascii()
    return b"".join(blocks)
