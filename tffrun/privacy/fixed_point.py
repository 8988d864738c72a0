"""Turns a site's totals into 64-bit words that add up, and their sum back into totals.

    layout = Layout.of(totals)
    words = sum(layout.encode(each) for each in totals_of_sites)
    sums, are_finite = layout.decode(words)

Integers and small arrays of floats are exact: each number takes as many words as the
range of its dtype needs. That would be too much to send for a model. So a large array
of floats is *scaled*: it is counted in steps of a power of two. Its *peak*, a bound on
its largest magnitude, is summed beside it and tells whether that step was right.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from tffrun import errors

_MOST_EXACT = 1024  # Floats in an array.
# The bits of a number that one word holds. Over 8,192 sites, a float64 holds their sum.
_DIGIT = 40
_FIRST_STEP = -40
# The logarithms of how many steps the sum of the peaks may be, and should be.
_FEWEST_STEPS, _BEST_STEPS, _MOST_STEPS = 32, 50, 62


class Overflow(errors.Error):
    """A sum does not fit its dtype."""


@dataclasses.dataclass(frozen=True)
class Form:
    """Of one total. If that is scaled, it is counted in steps of 2 ** `step`."""

    dtype: np.dtype
    shape: tuple[int, ...]
    step: int = _FIRST_STEP

    @property
    def is_whole(self) -> bool:
        return self.dtype.kind in "iu"

    @property
    def is_scaled(self) -> bool:
        return not self.is_whole and self._count > _MOST_EXACT

    @property
    def words(self) -> int:
        if self.is_whole:
            return self._count * (2 if self.dtype.itemsize == 8 else 1)
        return self._count * len(self._units)

    def floats(self, total: np.ndarray) -> np.ndarray:
        """Returns a flat array, with two numbers for a complex one."""
        flat = np.ascontiguousarray(total).reshape(-1)
        if self.dtype.kind == "c":
            return flat.view(self._float)
        return flat.astype(self._float, copy=False)

    def write(self, total: np.ndarray, words: np.ndarray) -> None:
        if self.is_whole:
            flat, is_wide = total.reshape(-1), self.dtype.itemsize == 8
            words[:] = np.concatenate([flat >> 32, flat % 2**32]) if is_wide else flat
            return
        rest, exponents = self.floats(total), self._units
        rows = words.reshape(len(exponents), -1)
        for row, exponent in zip(rows, exponents[:-1], strict=False):
            row[:] = digits = np.trunc(np.ldexp(rest, -exponent))
            rest = rest - np.ldexp(digits, exponent)
        np.rint(np.ldexp(rest, -exponents[-1]), out=rows[-1], casting="unsafe")

    def read(self, words: np.ndarray) -> np.ndarray:
        if self.is_whole:
            return self._read_whole(words).reshape(self.shape)
        rows = words.reshape(len(self._units), -1)
        with np.errstate(over="ignore", invalid="ignore"):
            flat, *others = map(np.ldexp, rows, self._units)
            for each in others:  # From the highest down, so that cancelling is exact.
                flat += each
            if self.dtype.kind == "c":
                flat = flat.view(np.complex128)
            total = flat.astype(self.dtype)
        if not np.isfinite(total).all():
            raise self._overflow()
        return total.reshape(self.shape)

    def _read_whole(self, words: np.ndarray) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        if self.dtype.itemsize < 8:
            if np.any((words < limits.min) | (words > limits.max)):
                raise self._overflow()
            return words.astype(self.dtype)
        high, low = words.reshape(2, -1)
        high = high + (low >> 32)
        if np.any((high < limits.min >> 32) | (high > limits.max >> 32)):
            raise self._overflow()
        return ((high << 32) | (low % 2**32)).astype(self.dtype)

    def _overflow(self) -> Overflow:
        return Overflow(
            f"A sum over the sites, of shape {self.shape}, does not fit in "
            f"{self.dtype.name}. Add it up in a wider dtype."
        )

    @property
    def _count(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype.kind == "c" else 1)

    @property
    def _float(self) -> type:
        return np.float64 if ml_dtypes.finfo(self.dtype).bits == 64 else np.float32

    @functools.cached_property
    def _units(self) -> Sequence[int]:
        """What a unit in each of a float's words is worth, from the highest down."""
        if self.is_scaled:
            is_double = self._float is np.float64
            return [self.step, self.step - _DIGIT] if is_double else [self.step]
        limits = np.finfo(self._float)
        return range(limits.minexp - limits.nmant, limits.maxexp, _DIGIT)[::-1]


_FAULTS, _PEAK = Form(np.dtype(np.int32), ()), Form(np.dtype(np.float64), ())
_PEAK_UNIT = 2.0**-16  # So that the sum of the largest peaks is still a float.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each total's words are.

    A total has three parts: how many sites had NaN or an infinity in it, its peak if it
    is scaled, and its numbers.
    """

    forms: Sequence[Form]

    @classmethod
    def of(cls, totals: Sequence[np.ndarray], steps: Sequence[int] = ()) -> "Layout":
        steps = steps or [_FIRST_STEP] * len(totals)
        pairs = zip(totals, steps, strict=True)
        return cls([Form(total.dtype, total.shape, step) for total, step in pairs])

    @property
    def steps(self) -> list[int]:
        return [form.step for form in self.forms]

    @property
    def words(self) -> int:
        return sum(self._sizes)

    def encode(self, totals: Sequence[np.ndarray]) -> np.ndarray:
        """Nothing is clipped. A total that does not fit becomes random words.

        Zeros in its place would show the sum of the other sites alone.
        """
        words = np.zeros(self.words, np.int64)
        for total, (form, faults, peak, numbers) in zip(
            totals, self._parts(words), strict=True
        ):
            largest = 0.0
            if not form.is_whole:
                floats = form.floats(total)
                largest = float(
                    np.maximum(floats.max(initial=0), -floats.min(initial=0))
                )
            faults[0] = not math.isfinite(largest)
            fits = not faults[0]
            if fits and form.is_scaled and largest:
                exponent = math.frexp(largest)[1]
                _PEAK.write(
                    np.array(max(math.ldexp(_PEAK_UNIT, exponent), 5e-324)), peak
                )
                fits = exponent <= form.step + _MOST_STEPS
            if fits:
                form.write(total, numbers)
            else:
                numbers[:] = np.frombuffer(os.urandom(numbers.nbytes), np.int64)
        return words

    def suited(self, words: np.ndarray) -> "Layout":
        """Takes a sum. If the result is not this layout, sum again with the result."""
        forms = []
        for form, faults, peak, _ in self._parts(words):
            if form.is_scaled and not faults[0] and (bound := float(_PEAK.read(peak))):
                exponent = math.frexp(bound)[1] - round(math.log2(_PEAK_UNIT))
                if not _FEWEST_STEPS <= exponent - form.step <= _MOST_STEPS:
                    form = dataclasses.replace(form, step=exponent - _BEST_STEPS)
            forms.append(form)
        return Layout(forms)

    def decode(self, words: np.ndarray) -> tuple[list[np.ndarray], bool]:
        """Returns the sums, and whether all were finite. One that was not is all NaN.

        Raises:
            Overflow: If the sites' totals were finite, and their sum does not fit.
        """
        parts = self._parts(words)
        sums = [
            np.full(form.shape, np.nan, form.dtype) if faults[0] else form.read(numbers)
            for form, faults, _, numbers in parts
        ]
        return sums, not any(faults[0] for _, faults, _, _ in parts)

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [
            size
            for form in self.forms
            for size in (
                _FAULTS.words,
                _PEAK.words if form.is_scaled else 0,
                form.words,
            )
        ]

    def _parts(
        self, words: np.ndarray
    ) -> list[tuple[Form, np.ndarray, np.ndarray, np.ndarray]]:
        views = np.split(words, np.cumsum(self._sizes)[:-1])
        return list(zip(self.forms, views[::3], views[1::3], views[2::3], strict=True))
