"""Finds what names a request, and what the arm was drawn once for, such as a user in an A/B test."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neuralucb_jax.logs.values import as_scalar, digest_of
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.words import fold, is_named_like_an_id

FEWEST_SWITCHES, KEPT_SWITCHES = 20, 0.02  # of arms that chance would give, and the share of them that a unit may have
UNITS_FOR_ARM = 3  # with fewer values for each arm, an id is the arm's own


def digests_of(columns: Columns, name: str) -> np.ndarray:
    """Hashes each row's id. A row without one has an id of its own."""
    cells, codes = columns.distinct(name)
    # Ids such as YouTube's differ by case alone. A whole number may have been written as 17.0.
    digests = np.array([digest_of(str(as_scalar(cell)).strip().removesuffix(".0")) for cell in cells], np.uint64)
    return np.where(columns.gaps(name), columns.table.rows.astype(np.uint64), digests[codes])


def find_ids(sample: Columns, names: Sequence[str], actions: np.ndarray, propensities: Any) -> tuple[Any, Any]:
    """Returns the id that differs in every row, and the widest one whose values each kept their arm, or else None."""
    unique, units = [], dict[str, Any]()
    for name in (name for name in names if is_named_like_an_id(name) and sample.kind(name) in ("number", "category")):
        rows = np.flatnonzero(~sample.gaps(name))
        codes = sample.categories(name)[0][rows]
        count = np.count_nonzero(np.bincount(codes))
        if count == len(sample):
            unique += [name] * fold(name).endswith("id")  # and not a row's number
        elif count >= UNITS_FOR_ARM * (actions.max() + 1):
            chances = (np.bincount(actions) / len(actions))[actions] if propensities is None else propensities
            units |= {name: count} if _keep_their_arms(codes, actions[rows], chances[rows]) else {}
    return next(iter(unique), None), min(units, key=units.__getitem__, default=None)


def _keep_their_arms(codes: np.ndarray, actions: np.ndarray, chances: np.ndarray) -> bool:
    order = np.argsort(codes, kind="stable")
    is_repeat = np.diff(codes[order]) == 0
    expected = np.sum(1 - chances[order][:-1][is_repeat])
    return (
        expected >= FEWEST_SWITCHES and np.count_nonzero(np.diff(actions[order])[is_repeat]) <= KEPT_SWITCHES * expected
    )
