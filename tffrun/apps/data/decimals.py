"""Decides whether 1,234 and 1.234 have a decimal mark or a thousands separator."""

from collections.abc import Callable, Sequence

import numpy as np

from tffrun import errors
from tffrun.apps.data.cells import Cells


def proofs(cells: Cells, files: np.ndarray) -> np.ndarray:
    """For each file, whether a cell proves a decimal point, and a comma."""
    point, comma = ~np.isnan(cells.with_point), ~np.isnan(cells.with_comma)
    marks = point & ~comma, comma & ~point
    return np.array([np.bincount(files[m], None, files[-1] + 1) > 0 for m in marks])


def numbers(
    cells: Cells,
    files: np.ndarray,
    separators: Sequence[str | None],
    proven: np.ndarray,
    decimal: str | None,
    place: Callable[[np.ndarray], str],
) -> np.ndarray:
    """Reads the cells as the user says, or else the proofs or the files' formats.

    Args:
        files: The number of each row's file.
        separators: Each file's, with None for Parquet.
        proven: As `proofs` gives it.
        place: Says where the first of some marked rows is.
    """
    point, comma = proven
    if decimal:
        comma = np.full_like(comma, decimal == ",")
        point = ~comma
    with_point, with_comma = cells.with_point, cells.with_comma
    parquet = np.array([separator is None for separator in separators])
    values = np.where((comma & ~point & ~parquet)[files], with_comma, with_point)

    if (odd := np.isnan(values) & ~cells.missing).any():
        raise errors.Error(
            f"{place(odd)}: {cells[odd.argmax()]!r} does not have the decimal mark of "
            f"{'--decimal' if decimal else 'the cells around it'}."
        )
    # Without proof, 1.234 has a point unless semicolons hint at a comma.
    semicolons = np.array([separator == ";" for separator in separators])
    gap = np.abs(with_point) - np.abs(with_comma)
    doubt = (gap > 0) | ((gap < 0) & semicolons[files])
    if (doubt := doubt & (point == comma)[files]).any():
        row = doubt.argmax()
        raise errors.Error(
            f"{place(doubt)}: {cells[row]!r} can be {with_point[row]:g} or "
            f"{with_comma[row]:g}. Say which mark starts the decimals, with "
            "--decimal=. or --decimal=,"
        )
    return values
