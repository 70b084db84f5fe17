"""What the order of a log's rows means."""

import numpy as np

from neuralucb_jax.logs.rounds import Rounds

FEWEST_STEPS = 20  # that a random order would have in each direction. With fewer, no order can be told from chance
SORTED_SHARE = 0.05  # of those steps, below which the rows follow the rewards or the arms
OUTAGE_REWARDS = 12  # that an outage must have cost each of two arms, which chance does once in 160,000 tries
ABSENT_ROWS = 20  # that an arm would have had since its last one, at its former rate, before it is called gone
ROWS_COMPARED, COLUMNS_COMPARED = 100_000, 64


def chronology(rounds: Rounds, rng: np.random.Generator) -> np.ndarray | None:
    """Returns the rows from the oldest to the newest, or None if the log was sorted by something other than time."""
    in_turn = np.arange(count := len(rounds.rewards), dtype=np.int32)
    if rounds.times is not None and rounds.times.min() < rounds.times.max():
        shuffled = rng.permutation(in_turn)  # the rows of one day may be sorted by anything
        return shuffled[np.argsort(rounds.times[shuffled], kind="stable")]
    rows = slice(None, None, count // ROWS_COMPARED + 1)
    feedback = (_is_sorted(column, SORTED_SHARE) for column in (rounds.rewards, rounds.arms))
    # A feature such as the hour comes in runs in any log, so only a whole sort by it counts.
    features = (_is_sorted(column, 0) for column in rounds.records[rows].T[:COLUMNS_COMPARED])
    return None if any(feedback) or any(features) else in_turn


def _is_sorted(column: np.ndarray, share: float) -> bool:
    """Says whether the values rise or fall at most once, or `share` times as often as in a random order."""
    shares = np.unique(column[:: len(column) // ROWS_COMPARED + 1], return_counts=True)[1]
    expected = len(column) * (1 - np.sum((shares / shares.sum()) ** 2)) / 2
    steps = min(np.count_nonzero(column[1:] > column[:-1]), np.count_nonzero(column[1:] < column[:-1]))
    return bool(expected >= FEWEST_STEPS and steps <= max(share * expected, 1))


def without_outages(rounds: Rounds, order: np.ndarray, mean: float, variance: float) -> np.ndarray:
    """Leaves out each run of zero rewards that is far too long for chance in several arms at once."""
    rows_needed = OUTAGE_REWARDS * variance / mean**2 if mean else np.inf  # for rare clicks, over their rate
    edges = np.flatnonzero(np.diff(rounds.rewards[order] == 0, prepend=False, append=False)).reshape(-1, 2)
    is_kept = np.ones(len(order), bool)
    for start, end in edges[edges[:, 1] - edges[:, 0] > max(2 * rows_needed, 100)]:
        arms = rounds.arms[order[start:end]]
        is_kept[start:end] = len(arms) - np.bincount(arms).max() <= rows_needed
    return order[is_kept]


def gone(arms: np.ndarray, num_arms: int) -> np.ndarray:
    """Marks the arms that stopped appearing, given the played ones from the oldest row."""
    rows, firsts, lasts = np.arange(len(arms)), np.full(num_arms, len(arms)), np.zeros(num_arms, int)
    np.minimum.at(firsts, arms, rows)
    np.maximum.at(lasts, arms, rows)
    counts = np.bincount(arms, minlength=num_arms)
    return (counts >= ABSENT_ROWS) & (counts * (len(arms) - 1 - lasts) > ABSENT_ROWS * (lasts - firsts + 1))
