"""A log as a policy is about to learn it."""

from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.logs.periods import Levels
from neuralucb_jax.logs.rounds import Rounds
from neuralucb_jax.policy.snapshot import Snapshot


class Plan(NamedTuple):
    """A log, and a policy that is about to learn it."""

    snapshot: Snapshot
    rounds: Rounds
    by_age: np.ndarray  # all rows from the oldest, or at random if that is not known
    order: np.ndarray  # the rows to learn
    notes: list[str]
    levels: Levels | None = None
    clocks: Any = ()  # the places in a record of the columns that could be credited with a drift

    def contexts(self, rows: np.ndarray) -> tuple[Any, np.ndarray]:
        """Returns the contexts and the actions that the agent is to learn. The `clocks` are shuffled among the rows."""
        records = self.rounds.records[rows]
        if len(self.clocks):
            others = np.random.default_rng(rows[0]).integers(len(self.rounds.records), size=(len(rows), 1))
            records[:, self.clocks] = self.rounds.records[others, self.clocks]
        return self.rounds.feedback(self.snapshot.packings, records, rows)

    def feedback(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rewards and the weights that the agent is to learn."""
        found = self.snapshot.turned(self.rounds.rewards[rows]), self.rounds.counts(rows)
        return self.levels.removed(rows, *found) if self.levels else found


def memory_of(agent: Any) -> float:
    """Returns about how many rows an agent's discount remembers."""
    return 1 / (1 - float(agent.discount)) if agent.discount < 1 else np.inf
