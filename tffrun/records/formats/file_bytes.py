"""Opens a file, which may be gzipped, as text, and takes the checksum of files."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from bs4 import UnicodeDammit
from zlib_ng import zlib_ng

from tffrun import errors
from tffrun.records import limits
from tffrun.records.options import WAY_IN, ReadOptions

_WINDOWS = "cp1252"


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def unpacked(path: Path) -> Path:
    """Returns the path without any .gz."""
    return path.with_suffix("") if _is_packed(path) else path


def suffix(path: Path) -> str:
    return unpacked(path).suffix.lower()


def decode(path: Path, options: ReadOptions) -> tuple[str, str]:
    """Returns all of a file's text, and its encoding."""
    found = UnicodeDammit(_content(path), user_encodings=["utf-8", _WINDOWS])
    text, encoding = found.unicode_markup or "", found.original_encoding or "utf-8"
    if "\0" in text[:4096] or not encoding.startswith(("utf", _WINDOWS)):
        raise errors.Error(f"{path} is not text. Save it as that, in UTF-8. {WAY_IN}")
    if encoding == _WINDOWS:
        said = f"{path} is not UTF-8, so it is read as Windows-1252."
        options.notes.say("encoding", path, said)
    return text, encoding


def lines(path: Path, encoding: str, longest: int) -> Iterator[str]:
    """Yields the lines with their ends as they are. A longer line comes in parts."""
    with (gzip.open if _is_packed(path) else open)(path, "rb") as file:
        text = io.TextIOWrapper(file, encoding, newline="")
        if text.read(1) != "\N{BYTE ORDER MARK}":
            text.seek(0)
        while line := text.readline(longest):
            yield line


def checksum(paths: Iterable[Path | str]) -> int:
    total = 0
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while block := file.read(1 << 20):
                total = zlib_ng.crc32(block, total)
    return total


def _content(path: Path) -> bytes:
    limits.check_memory(2 * path.stat().st_size, path, "Split it into several files.")
    if not _is_packed(path):
        return path.read_bytes()
    content = io.BytesIO()
    try:
        with gzip.open(path) as file:
            while content.write(file.read(1 << 20)):
                limits.check_unpacked(content.tell(), path, limits.UNPACKED_TEXT)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise errors.Error(f"{path} is damaged or not gzipped: {error}") from None
    return content.getvalue()
