"""Finds how much of a log to remember, by what predicts its newest rows best.

The surrogate's regressions can be solved for any memory from sums over blocks of rows. Each block is predicted from the
older ones. The predictions may then be shifted and stretched to fit that block, so that a sale which triples all arms'
revenue is no reason to forget. They may not be turned around, so a reversed ranking of the arms is one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuralucb_jax.logs import surrogate
from neuralucb_jax.logs.encoder import Packing
from neuralucb_jax.logs.surrogate import Sample

SHORTEST_MEMORY, MEMORY_STEP = 300, 2**0.5  # in rounds, and from one candidate to the next
JUDGED = 1.5, 6.0  # times a memory, the newest rows on which it is judged
STDERRS = 3.0  # by which it must beat the present memory
MOST_GAIN = 0.9  # the change is where so much of what that memory gains has been gained
STRETCH_NOISE = 8  # times the noise's squared variance, what fitting the stretches adds to that of a block's gain
LEAST_BLOCK, BLOCK_GROWTH = 50, 1.1  # in rounds. A block's size grows with its age
FEWEST_ROWS = 6  # in a block or a memory, however many rounds they stand for
# Long blocks are all thinned alike, or a short memory would win only because its rows have more even weights.
FEWEST_SAMPLED = 2_000  # the rows that are read of a block


class Block(NamedTuple):
    """Some rows that stand for all those of the ages from `young` to `old`."""

    young: float
    old: float
    sample: Sample


class Drift(NamedTuple):
    """Both are in rows."""

    memory: float
    age: float  # of the change, beyond which forgetting no longer pays


def blocks_of(read: Callable[[np.ndarray], Sample], order: np.ndarray, rounds_in_row: float) -> list[Block]:
    """Splits the rows, which are in `order` from the oldest, into blocks from the newest."""
    blocks, young, most = [], 0, surrogate.most_rows(read(order[:1]).records)
    while young < len(order):
        old = min(max(young + _in_rows(LEAST_BLOCK, rounds_in_row), int(young * BLOCK_GROWTH)), len(order))
        size = max(FEWEST_SAMPLED, most * (old - young) // len(order))
        sample = read(order[::-1][np.unique(np.linspace(young, old - 1, size).astype(int))])
        weights = sample.weights * (old - young) / len(sample.arms)
        blocks.append(Block(young, young := old, sample._replace(weights=weights)))
    return blocks


def drift_in(blocks: list[Block], packing: Packing, present: float, num_new: int, rounds_in_row: float) -> Drift | None:
    """Returns a memory that surely predicts better than the `present` one. Only the `num_new` newest rows judge."""
    if len(blocks) < 2:
        return None
    samples = [block.sample for block in blocks]
    records, arms, rewards = (np.concatenate([sample[index] for sample in samples]) for index in range(3))
    ends, common = np.cumsum([len(sample.arms) for sample in samples])[:-1], surrogate.commonest(arms)
    rewards = surrogate.without_outliers(rewards)
    rows = np.split(np.c_[surrogate.inputs_of(records, packing), rewards - rewards.mean()], ends)
    owners = np.split(arms == common[:, None], ends, axis=1)
    sums = np.array([
        [(x[own].T * sample.weights[own]) @ x[own] for own in owner]
        for x, sample, owner in zip(rows, samples, owners, strict=True)
    ])  # fmt: skip
    young, old = np.array([block[:2] for block in blocks], float).T
    weights = [sample.weights * owner.any(axis=0) for sample, owner in zip(samples, owners, strict=True)]

    @functools.cache
    def errors(index: int, memory: float) -> np.ndarray:
        ages = [(edge[index + 1 :] - old[index]) / min(memory, 1e15) for edge in (young, old)]
        total = np.tensordot(np.exp(-ages[0]) * np.expm1(ages[0] - ages[1]) / (ages[0] - ages[1]), sums[index + 1 :], 1)
        gram = total[:, :-1, :-1] + surrogate.RIDGE * np.eye(total.shape[1] - 1)
        slopes, w = np.linalg.solve(gram, total[:, :-1, -1:])[..., 0], weights[index]
        predicted = np.sum(slopes @ rows[index][:, :-1].T, axis=0, where=owners[index])
        guess, truth = (x - w @ x / (w.sum() + 1e-30) for x in (predicted, rows[index][:, -1]))
        return truth - abs(w @ (guess * truth)) / (w @ guess**2 + 1e-30) * guess

    new = np.flatnonzero(young[:-1] < num_new).tolist()

    @functools.cache
    def scatter(index: int, memory: float) -> tuple[np.ndarray, float]:
        """Sums the squares of the weighted errors for each arm, and for the block with a unit's errors added first."""
        terms, units = weights[index] * errors(index, memory), samples[index].units
        return owners[index] @ terms**2, float(np.sum((terms if units is None else np.bincount(units, terms)) ** 2))

    shortest = _in_rows(SHORTEST_MEMORY, rounds_in_row)
    span = sum(sample.weights.sum() for sample in samples) / rounds_in_row
    longest = max(min(present / MEMORY_STEP, span / (2 * JUDGED[0]), 2 * num_new), 1)
    memories = shortest * MEMORY_STEP ** np.arange(np.floor(np.log(longest / shortest) / np.log(MEMORY_STEP)) + 1)

    def least_gain(memory: float, rows: float) -> float:
        judges = [index for index in new if young[index] < rows]
        if sum(len(weights[index]) for index in judges) <= _in_rows(LEAST_BLOCK, rounds_in_row):
            return 0
        # A row's noise is the variance of its error for each unit of weight: its arm's, or its block's if that is more.
        least = [
            min((scatter(i, each) for each in (present, memory)[: 1 + (i in judges)]), key=lambda x: x[1]) for i in new
        ]
        by_arm = sum(squares for squares, _ in least) / (sum(owners[i] @ weights[i] for i in new) + 1e-30)
        noises = (np.maximum(by_arm @ owners[i], least[i][1] / (weights[i].sum() + LEAST_BLOCK)) for i in judges)
        each = [
            (weights[i], errors(i, present), errors(i, memory), noise) for i, noise in zip(judges, noises, strict=True)
        ]
        total, gain = sum(w.sum() for w, *_ in each), sum(w @ (a**2 - b**2) for w, a, b, _ in each)
        variance = sum(
            4 * w @ (v * (a - b) ** 2) + STRETCH_NOISE * (w @ v / (w.sum() + LEAST_BLOCK / 5)) ** 2
            for w, a, b, v in each
        )
        return (gain - STDERRS * variance**0.5) / (total + 1e-30)

    for times in JUDGED:  # rare rewards may need more rows than the memory holds
        bounds = [0.0, *(least_gain(memory, times * memory) for memory in memories)]
        if best := np.argmax(bounds):
            break
    else:
        return None
    memory = float(memories[best - 1])
    gains = [weights[index] @ (errors(index, present) ** 2 - errors(index, memory) ** 2) for index in new]
    gained = np.cumsum(gains)
    return Drift(memory, max(float(young[np.argmax(gained >= MOST_GAIN * gained.max())]), memory))


def _in_rows(rounds: int, rounds_in_row: float) -> int:
    return max(round(rounds / rounds_in_row), FEWEST_ROWS)
