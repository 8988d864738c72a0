"""Notices categories, labels and numbers unlike those that the model was trained on."""

import collections
import logging

import numpy as np
import pandas as pd

from tffrun.modeling.encoding import Encoding
from tffrun.records import agreement
from tffrun.records.records import Columns, listing, plain
from tffrun.records.statistics import Moments

_log = logging.getLogger(__name__)

_EXAMPLES = 3
# By Chebyshev's inequality, under 3% of any training column were that far out.
_DEVIATIONS, _SHARE = 6, 0.05


class Unfamiliar:
    """Collects such values a piece at a time, to warn of them at the end.

    Attributes:
        unseen: For each column, how many of its values training did not have.
    """

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self.unseen: collections.Counter[str] = collections.Counter()
        self._examples: dict[str, list] = collections.defaultdict(list)
        arrays = {n: a.scale for n, a in encoding.arrays.items() if a.dtype != "uint8"}
        self._scales = {
            name: scale
            for name, scale in (encoding.numbers | arrays).items()
            if name in encoding.columns
        }
        self._moments: dict[str, Moments] = {}
        self._far: collections.Counter[str] = collections.Counter()

    def add_features(self, columns: Columns) -> None:
        """Counts the categories that are new, and measures the numbers."""
        categories = self._encoding.categories
        for each in self._encoding.inputs.values():
            for name in each.columns:
                if name in categories and each.form != "text":
                    values, known = columns[name], map(str.encode, categories[name])
                    is_known = pd.Index(values, object).isin([b"", *known])
                    self.add_unseen(name, values[~is_known])
        for name, scale in self._scales.items():
            values = columns[name]
            is_vector = values.ndim == 2 and np.ndim(scale.mean) == 1
            moments = Moments.of(values, 1 if is_vector else None)
            if name in self._moments:
                moments += self._moments[name]
            self._moments[name] = moments
            reach = _DEVIATIONS * np.asarray(scale.deviation)
            is_far = np.abs(values - np.asarray(scale.mean)) > reach
            self._far[name] += int(is_far.sum())

    def add_unseen(self, name: str, values: np.ndarray) -> None:
        if len(values):
            self.unseen[name] += len(values)
            self._examples[name] += pd.unique(values)[:_EXAMPLES].tolist()

    def warn(self) -> None:
        for name, count in self.unseen.items():
            message = (
                "Column %r has %d labels that the model does not know, such as %s. "
                "They count in no metric."
                if name == self._encoding.target.label
                else "Column %r has an unseen category in %d records, such as %s. It "
                "counts as an empty cell."
            )
            examples = list(dict.fromkeys(self._examples[name]))[:_EXAMPLES]
            _log.warning(message, name, count, listing(list(map(plain, examples))))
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
            _log.warning(
                "Column %r is far outside what the model was trained on, so the "
                "predictions may be wrong. %s.",
                name,
                detail,
            )
