"""Notices a column whose values are far from those that the model was trained on."""

import collections
from collections.abc import Iterator

import numpy as np

from tffrun.modeling.encoding import Encoding
from tffrun.records import agreement
from tffrun.records.records import Columns
from tffrun.records.statistics import Moments

# By Chebyshev's inequality, under 3% of any training column were that far out.
_DEVIATIONS, _SHARE = 6, 0.05


class Shifts:
    """Takes the records a piece at a time."""

    def __init__(self, encoding: Encoding) -> None:
        arrays = {n: a.scale for n, a in encoding.arrays.items() if a.dtype != "uint8"}
        self._scales = {
            name: scale
            for name, scale in (encoding.numbers | arrays).items()
            if name in encoding.columns
        }
        self._moments: dict[str, Moments] = {}
        self._far: collections.Counter[str] = collections.Counter()

    def add(self, columns: Columns) -> None:
        for name, scale in self._scales.items():
            values = columns[name]
            is_vector = values.ndim == 2 and np.ndim(scale.mean) == 1
            moments = Moments.of(values, 1 if is_vector else None)
            if name in self._moments:
                moments += self._moments[name]
            self._moments[name] = moments
            reach = _DEVIATIONS * np.asarray(scale.deviation)
            self._far[name] += int(
                np.sum(np.abs(values - np.asarray(scale.mean)) > reach)
            )

    def warnings(self) -> Iterator[str]:
        for name, moments in self._moments.items():
            own, trained = agreement.spreads_of((moments,)), self._scales[name].spreads
            count, far = int(moments.count.sum()), self._far[name]
            finding = agreement.of_numbers(name, own, trained)
            has_outliers = 0 < far <= _SHARE * count  # They alone may move the mean.
            if finding and not has_outliers:
                detail = f"It {finding.text}"
            elif finding or far > _SHARE * count:
                detail = (
                    f"{far} of {count} values are over {_DEVIATIONS} deviations out"
                )
            else:
                continue
            yield (
                f"Column {name!r} is far outside what the model was trained on, so the "
                f"predictions may be wrong. {detail}."
            )
