"""A ridge regression for each arm, which stands in for the agent where a log is audited, since it is solved at once."""

from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax._core import sizes
from neuralucb_jax.logs.encoder import Packing

MOST_SAMPLED = 200_000  # about how many rows of a log are read
MOST_ARMS, WIDTH, RIDGE = 32, 16, 3.0  # the regression sees the commonest arms, and three groups of so many inputs


class Sample(NamedTuple):
    """Some rounds. Each field has a row for each."""

    records: np.ndarray
    arms: np.ndarray
    rewards: np.ndarray
    weights: np.ndarray  # how many rounds each stands for
    units: Any = None


def most_rows(records: np.ndarray) -> int:
    """Returns how many records like these a sample may have."""
    return min(MOST_SAMPLED, sizes.VALUES_IN_PART // records.shape[1])


def commonest(arms: np.ndarray, most: int = MOST_ARMS) -> np.ndarray:
    """Lists the arms that have the most rows."""
    counts = np.bincount(arms)
    return np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts))]


def without_outliers(rewards: np.ndarray) -> np.ndarray:
    """Clips the most extreme thousandth at each end, unless those are all the rewards that differ."""
    low, high = np.quantile(rewards, [0.001, 0.999])
    return rewards.clip(low, high) if low < high else rewards


def inputs_of(records: np.ndarray, packing: Packing) -> np.ndarray:
    """Returns a 1, the numbers, the categories and random functions of both, each in a few columns."""
    rng, numbers = np.random.default_rng(0), records[:, : packing.width]
    mixing = np.eye(packing.width) if packing.width <= WIDTH else rng.normal(size=(packing.width, WIDTH)) / WIDTH**0.5
    centre, spread = numbers.mean(axis=0, dtype=float), numbers.std(axis=0, dtype=float)
    numbers = ((numbers - centre) / np.where(spread > 0, spread, 1)).clip(-3, 3) @ mixing
    categories = np.zeros((len(records), WIDTH))
    for index, rows in enumerate(records[:, packing.width :].T):
        categories[np.arange(len(rows)), (rows.astype(int) + 5 * index) % WIDTH] += 1
    plain = np.c_[numbers, categories] / (packing.width + len(packing.categories)) ** 0.5
    bends = plain @ rng.normal(size=(plain.shape[1], WIDTH)) + np.arange(WIDTH)
    return np.c_[np.ones(len(records)), plain, np.cos(bends.astype(np.float32)) / WIDTH**0.5]


def slopes_of(inputs: np.ndarray, rewards: np.ndarray, weights: np.ndarray, ridge: float = RIDGE) -> np.ndarray:
    """Solves one regression."""
    weighted = inputs.T * weights
    return np.linalg.solve(weighted @ inputs + ridge * np.eye(inputs.shape[1]), weighted @ rewards)


def explained(sample: Sample, packing: Packing) -> np.ndarray:
    """Returns what each row's record adds to the mean reward of its arm."""
    inputs, found = inputs_of(sample.records, packing), np.zeros(len(sample.arms))
    for rows in (np.flatnonzero(sample.arms == arm) for arm in commonest(sample.arms)):
        if (weights := sample.weights[rows]).any() and len(rows) > 2 * WIDTH:
            gaps = sample.rewards[rows] - np.average(sample.rewards[rows], weights=weights)
            found[rows] = inputs[rows] @ slopes_of(inputs[rows], gaps, weights / weights.mean())
    return found
