"""Finds how much of a log to remember, by what predicts its newest rows best.

A ridge regression for each arm stands in for the agent, since it can be solved for any memory from sums over blocks of
rows. Each block is predicted from the older ones. The predictions may then be shifted and scaled to fit that block, so
a change that moves all arms alike, such as an outage or a quiet weekend, is no reason to forget.
"""

from typing import NamedTuple

import numpy as np

from neuralucb_jax._core import sizes
from neuralucb_jax.logs.encoder import Packing

SHORTEST_MEMORY, MEMORY_STEP = 300, 2**0.5  # in rows, and from one candidate to the next
JUDGED = 1.5  # times a memory, the newest rows on which it is judged
STDERRS = 3.0  # by which it must beat the present memory
LEAST_BLOCK, BLOCK_GROWTH = 50, 1.1  # a block's size grows with its age
# Long blocks are all thinned alike, or a short memory would win only because its rows have more even weights.
FEWEST_SAMPLED, MOST_SAMPLED = 2_000, 200_000  # the rows that are read of a block, and about how many of a whole log
MOST_ARMS, WIDTH, RIDGE = 32, 16, 3.0  # the regression sees the commonest arms, and three groups of so many inputs


class Block(NamedTuple):
    """Some rows that stand for all those of the ages from `young` to `old`."""

    young: float
    old: float
    records: np.ndarray
    arms: np.ndarray
    rewards: np.ndarray
    weights: np.ndarray  # how many rows each stands for


def blocks_of(records: np.ndarray, arms: np.ndarray, rewards: np.ndarray, order: np.ndarray) -> list[Block]:
    """Splits the rows, which are in `order` from the oldest, into blocks from the newest."""
    blocks, young, most = [], 0, sizes.VALUES_IN_PART // records.shape[1]
    while young < len(order):
        old = min(max(young + LEAST_BLOCK, int(young * BLOCK_GROWTH)), len(order))
        size = max(FEWEST_SAMPLED, min(MOST_SAMPLED, most) * (old - young) // len(order))
        rows = order[::-1][np.unique(np.linspace(young, old - 1, size).astype(int))]
        weights = np.full(len(rows), (old - young) / len(rows))
        blocks.append(Block(young, young := old, records[rows], arms[rows], rewards[rows], weights))
    return blocks


def shorter_memory(blocks: list[Block], packing: Packing, present: float, num_new: int) -> float | None:
    """Returns a memory that surely predicts better than the `present` one. Only the `num_new` newest rows judge."""
    counts = np.bincount(np.concatenate([block.arms for block in blocks]))
    common = np.argsort(-counts)[: min(MOST_ARMS, np.count_nonzero(counts))]
    low, high = np.quantile(np.concatenate([block.rewards for block in blocks]), [0.001, 0.999])
    blocks = [block._replace(rewards=block.rewards.clip(low, high)) for block in blocks]
    inputs, owners = _inputs(blocks, packing), [block.arms == common[:, None] for block in blocks]
    rows = [np.c_[x, block.rewards - blocks[-1].rewards.mean()] for x, block in zip(inputs, blocks, strict=True)]
    sums = np.array([
        [(x[own].T * block.weights[own]) @ x[own] for own in owner]
        for x, block, owner in zip(rows, blocks, owners, strict=True)
    ])  # fmt: skip
    young, old = np.array([block[:2] for block in blocks], float).T

    def squared_errors(index: int, memory: float) -> np.ndarray:
        ages = [(edge[index + 1 :] - old[index]) / min(memory, 1e15) for edge in (young, old)]
        total = np.tensordot(np.exp(-ages[0]) * np.expm1(ages[0] - ages[1]) / (ages[0] - ages[1]), sums[index + 1 :], 1)
        weights = np.linalg.solve(total[:, :-1, :-1] + RIDGE * np.eye(total.shape[1] - 1), total[:, :-1, -1:])[..., 0]
        predicted = np.sum(weights @ inputs[index].T, axis=0, where=owners[index])
        guess, truth = (x[owners[index].any(axis=0)] for x in (predicted, blocks[index].rewards))
        guess, truth = (x - x.sum() / max(len(x), 1) for x in (guess, truth))
        return (truth - max(guess @ truth, 0) / (guess @ guess + 1e-30) * guess) ** 2

    longest = min(present / MEMORY_STEP, sum(block.weights.sum() for block in blocks) / (2 * JUDGED), 2 * num_new)
    bounds = {0.0: 0.0}
    kept: dict[int, np.ndarray] = {}
    for step in range(int(np.floor(np.log(longest / SHORTEST_MEMORY) / np.log(MEMORY_STEP))) + 1):
        memory = SHORTEST_MEMORY * MEMORY_STEP**step
        judges = np.flatnonzero(young[:-1] < min(JUDGED * memory, num_new)).tolist()
        kept |= {index: squared_errors(index, present) for index in judges if index not in kept}
        gains = np.concatenate([kept[index] - squared_errors(index, memory) for index in judges])
        bounds[memory] = gains.mean() - STDERRS * gains.std() / len(gains) ** 0.5 if len(gains) > LEAST_BLOCK else 0
    return max(bounds, key=bounds.__getitem__) or None


def _inputs(blocks: list[Block], packing: Packing) -> list[np.ndarray]:
    """Returns for each block a 1, the numbers, the categories and random functions of both, each in a few columns."""
    rng, seen = np.random.default_rng(0), np.concatenate([block.records[::10, : packing.width] for block in blocks])
    centre, spread = seen.mean(axis=0), np.where(seen.std(axis=0) > 0, seen.std(axis=0), 1)
    mixing = np.eye(packing.width) if packing.width <= WIDTH else rng.normal(size=(packing.width, WIDTH)) / WIDTH**0.5
    bends = rng.normal(size=(mixing.shape[1] + WIDTH, WIDTH))
    num_fields = packing.width + len(packing.categories)

    def of(records: np.ndarray) -> np.ndarray:
        numbers = ((records[:, : packing.width] - centre) / spread).clip(-3, 3) @ mixing
        places = (records[:, packing.width :].astype(int) + 5 * np.arange(len(packing.categories))) % WIDTH
        plain = np.c_[numbers, np.eye(WIDTH)[places].sum(axis=1)] / num_fields**0.5
        return np.c_[np.ones(len(records)), plain, np.cos(plain @ bends + np.arange(WIDTH)) / WIDTH**0.5]

    return [of(block.records) for block in blocks]
