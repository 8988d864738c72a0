"""Asks NVIDIA's driver about a card, by its number among those that CUDA shows."""

import ctypes
import dataclasses
import functools

# CUDA's numbers for a device's attributes. Its clocks are in kilohertz.
_CLOCK, _MULTIPROCESSORS, _MEMORY_CLOCK, _BUS_BITS = 13, 16, 36, 37
_MAJOR, _MINOR = 75, 76


@dataclasses.dataclass(frozen=True)
class Speed:
    """A card's peak rates, for each second.

    Attributes:
        operations: On float32, without tensor cores.
        bytes: To and from its own memory.
    """

    operations: float
    bytes: float


H100 = Speed(operations=132 * 128 * 2 * 1.98e9, bytes=3.35e12)
"""The SXM model, from NVIDIA's data sheet. It stands for a card that does not say."""


@functools.cache
def speed(card: int) -> Speed:
    lanes = 128 if capability(card) > (8, 0) else 64
    cores = lanes * _attribute(card, _MULTIPROCESSORS)
    # A core multiplies and adds in each cycle, and memory is read twice in each.
    operations = 2 * cores * 1e3 * _attribute(card, _CLOCK)
    nbytes = 2 * _attribute(card, _BUS_BITS) / 8 * 1e3 * _attribute(card, _MEMORY_CLOCK)
    return Speed(operations or H100.operations, nbytes or H100.bytes)


def capability(card: int) -> tuple[int, int]:
    """Returns its compute capability, such as (9, 0) for an H100."""
    return _attribute(card, _MAJOR), _attribute(card, _MINOR)


def synchronize(card: int) -> None:
    """Waits for all that this process has enqueued on it, through any library."""
    before = ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(before))
    _call("cuCtxSetCurrent", _primary_context(card))
    try:
        _call("cuCtxSynchronize")
    finally:
        _call("cuCtxSetCurrent", before)


@functools.cache
def _primary_context(card: int) -> ctypes.c_void_p:
    """Returns the context that TensorFlow and JAX share."""
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), card)
    return context


def _attribute(card: int, number: int) -> int:
    value = ctypes.c_int()
    _call("cuDeviceGetAttribute", ctypes.byref(value), number, card)
    return value.value


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"NVIDIA's driver gives the error {code} for {name}.")


@functools.cache
def _driver() -> ctypes.CDLL:
    """TensorFlow or JAX must have started it."""
    return ctypes.CDLL("libcuda.so.1")
