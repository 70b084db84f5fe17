"""How a column of numbers, [rows] or [rows, width], is filled and standardised. NaN is a gap.

A saved policy shows these figures. So each rests on at least the `fewest` rows, or says no more than a power of ten.
"""

import numpy as np

from neuralucb_jax.tables import limits


def fill_of(values: np.ndarray, fewest: int) -> np.ndarray:
    """Returns what stands in for a gap: the median, rounded to about a hundredth of the spread, or else 0."""
    some = values[:: len(values) // limits.JUDGED_ROWS + 1]
    some = _without_few(values if (np.sum(~np.isnan(some), axis=0) < fewest).any() else some, fewest)
    spread, median = np.nanstd(some, axis=0), np.nanmedian(some, axis=0)
    step = 10 ** np.floor(np.log10(np.where(spread > 0, spread, 1) / 100))
    return np.where(spread > 0, np.round(median / step) * step, median)


def centre_and_scale(values: np.ndarray, fewest: int = 1) -> tuple[np.ndarray, float]:
    """Returns what to subtract from a column, and what to divide it by, for an agent with no normaliser of its own.

    A 0/1 column stays as it is, since its z-score would blow up a rare 1. A column of vectors gets a single scale, so
    that it keeps its geometry.
    """
    if np.isin(np.nan_to_num(values), (0, 1)).all():
        return np.zeros(values.shape[1:]), 1.0
    usual = _without_few(values, fewest)
    if fewest > 1:  # a few outliers would set both
        count = min(fewest, len(usual) // 4 + 1)
        low, high = (sign * np.sort(sign * usual, axis=0)[count - 1] for sign in (1, -1))
        usual = np.clip(usual, np.fmin(2 * low - high, high), np.fmax(2 * high - low, low))
    centre = np.nanmean(usual, axis=0, dtype=float)
    if np.nanmax(np.nanmax(usual, axis=0) - np.nanmin(usual, axis=0)) > 0:
        return centre, float(np.sqrt(np.nanmean((usual - centre) ** 2)))
    furthest = np.nanmax(np.abs(values - np.nanmin(usual, axis=0)))
    return centre, float(10 ** np.floor(np.log10(furthest))) if furthest else 1.0


def rounded(values: np.ndarray) -> np.ndarray:
    """Keeps one digit of each number."""
    step = 10 ** np.floor(np.log10(np.where(values != 0, np.abs(values), 1)))
    return np.round(values / step) * step


def _without_few(values: np.ndarray, fewest: int) -> np.ndarray:
    return np.where(np.sum(~np.isnan(values), axis=0) < fewest, 0.0, values)
