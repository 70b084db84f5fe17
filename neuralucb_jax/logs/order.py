"""What the order of a log's rows means."""

import numpy as np

from neuralucb_jax.logs.rounds import Rounds

FEWEST_STEPS = 20  # that a random order would have in each direction. With fewer, no order can be told from chance
SORTED_SHARE = 0.05  # of those steps, below which the rows follow the rewards or the arms
ABSENT_ROWS = 20  # that an arm would have had since its last one, at its former rate, before it is called gone
RUN_ROWS = 20  # for each value of a column that follows the time without only rising
ROWS_COMPARED = 100_000


def chronology(rounds: Rounds, rng: np.random.Generator) -> np.ndarray | None:
    """Returns the rows from the oldest to the newest, or None if the file was sorted by the reward or the arm."""
    in_turn = np.arange(len(rounds.rewards), dtype=np.int32)
    if rounds.has_times:
        shuffled = rng.permutation(in_turn)  # the rows of one day may be sorted by anything
        return shuffled[np.argsort(rounds.times[shuffled], kind="stable")]
    return None if _is_sorted(rounds.rewards) or _is_sorted(rounds.arms) else in_turn


def _is_sorted(column: np.ndarray) -> bool:
    """Says whether the values rise or fall far less often than in a random order."""
    shares = np.unique(column[:: len(column) // ROWS_COMPARED + 1], return_counts=True)[1]
    expected = len(column) * (1 - np.sum((shares / shares.sum()) ** 2)) / 2
    steps = min(np.count_nonzero(column[1:] > column[:-1]), np.count_nonzero(column[1:] < column[:-1]))
    return bool(expected >= FEWEST_STEPS and steps <= SORTED_SHARE * expected)


def clocks(records: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Lists the columns that tell the time of some rows, which are in order: they only rise, or no value comes back."""
    found = []
    for index, column in enumerate(records[rows[:: len(rows) * RUN_ROWS // ROWS_COMPARED + 1]].T):
        steps, count = np.diff(column), len(np.unique(column))
        has_runs = np.count_nonzero(steps) <= count <= len(column) / RUN_ROWS
        found += [index] * bool(count > 1 and (has_runs or steps.min() >= 0 or steps.max() <= 0))
    return np.array(found, int)


def gone(arms: np.ndarray, num_arms: int) -> np.ndarray:
    """Marks the arms that stopped appearing, given the played ones from the oldest row."""
    rows, firsts, lasts = np.arange(len(arms)), np.full(num_arms, len(arms)), np.zeros(num_arms, int)
    np.minimum.at(firsts, arms, rows)
    np.maximum.at(lasts, arms, rows)
    counts = np.bincount(arms, minlength=num_arms)
    return (counts >= ABSENT_ROWS) & (counts * (len(arms) - 1 - lasts) > ABSENT_ROWS * (lasts - firsts + 1))
