"""How a column of numbers is standardised, for an agent with no normaliser of its own."""

import numpy as np


def centre_and_scale(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns what to subtract from a column, [rows] or [rows, width], and what to divide it by. NaN is a gap.

    A 0/1 column stays as it is, since its z-score would blow up a rare 1. A column of vectors gets a single scale, so
    that it keeps its geometry.
    """
    if np.isin(np.nan_to_num(values), (0, 1)).all():
        return np.zeros(values.shape[1:]), 1.0
    centre = np.nanmean(values, axis=0, dtype=float)
    return centre, float(np.sqrt(np.nanmean((values - centre) ** 2))) or 1.0
