"""How large an input may be. docs/data.md states the same figures."""

import math
from collections.abc import Sequence
from pathlib import Path

from tffrun import errors
from tffrun.engines import host

ROW_CHARACTERS = 10_000_000
COLUMNS = 65_536
RECORD_VALUES = 1 << 26
TEXT_FILE_BYTES = 1 << 30
IMAGE_FILE_PIXELS = 120_000_000
IMAGE_SIDE = 4096

# A compressed file may unpack to so many bytes, or else to so many times its size.
UNPACKED_TEXT = 64 << 20, 200
UNPACKED_ARRAYS = 1 << 30, 200
UNPACKED_COLUMNS = 1 << 30, 5000  # Parquet and HDF5 store a run of zeros in no room.

_NEVER_TOO_MUCH = 16 << 20  # Asking the system takes longer than reading a client.


def check_columns(count: int, where: object) -> None:
    if count > COLUMNS:
        raise errors.Error(
            f"{where} has {count:,} columns, and the limit is {COLUMNS:,}. Save that "
            "many numbers as one array in an .npz file."
        )


def check_record(shape: Sequence[int], what: str) -> None:
    """Takes the shape of an array whose first axis runs over the records."""
    if math.prod(shape[1:]) > RECORD_VALUES:
        raise errors.Error(
            f"{what} has records of shape {tuple(shape[1:])}, and the limit is "
            f"{RECORD_VALUES:,} values a record."
        )


def check_memory(size: int, what: object, advice: str) -> None:
    """Raises if `size` bytes are more than this host or its container has free."""
    if size > _NEVER_TOO_MUCH and size > (memory := host.available_memory()):
        raise errors.Error(
            f"{what} would take {_amount(size)}, and {_amount(memory)} of memory are "
            f"free. {advice}"
        )


def check_unpacked(size: int, path: Path, limit: tuple[int, int]) -> None:
    least, ratio = limit
    if size > least and size > ratio * path.stat().st_size:
        raise errors.Error(
            f"{path} unpacks to over {_amount(least)}, and to over {ratio:,} times "
            "its size, which is the limit. If that is right, save it without "
            "compression."
        )


def _amount(size: int) -> str:
    return f"{size >> 20:,} MB" if size < 10 << 30 else f"{size >> 30:,} GB"
