"""Tells an outcome from a feature: nothing that is known before the choice can say whether the draw was lucky.

Each arm's reward is predicted from the other columns, by regressions that have not seen the row. A row's luck is what
the played arm's prediction has over the mean of all arms', divided by its propensity. Whatever the context, that is 0
on average. So a feature is uncorrelated with the luck, while a column that follows the reward is correlated with it as
far as its share of the reward is. Where the arms are nearly alike, the two cannot be told apart.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.logs import surrogate

FOLDS, RIDGE = 5, 20.0
MOST_PREDICTORS, USEFUL_STDERRS = 12, 3.0  # the columns on which the arms' ranking depends most, if it does by so much
OUTCOME_STDERRS, CLEARING_STDERRS = 4.0, 1.8  # from what a feature would show, and from what an outcome would
LEAST_POWER = 2.5  # in standard errors, that an outcome would show, for the test to clear a column
LEAST_COVERED = 0.9  # of the arms, for the share that had a chance in a round


class Evidence(NamedTuple):
    """A column's covariance with the luck, in standard errors."""

    found: float
    expected: float  # were the column a noisy copy of the reward

    @property
    def is_outcome(self) -> bool:
        """Whether it is surely no feature. Far more than expected means rather that some rows lacked an arm."""
        return OUTCOME_STDERRS < self.found < 2 * self.expected

    @property
    def is_feature(self) -> bool:
        """Whether it is surely no outcome."""
        return self.expected > LEAST_POWER and self.found < min(self.expected - CLEARING_STDERRS, 3)


class Draws(NamedTuple):
    """Some logged rounds. Each field is [rows], except for `offered`."""

    actions: np.ndarray
    rewards: np.ndarray
    propensities: Any  # or None
    weights: Any = None
    units: Any = None  # numbered from 0
    offered: Any = None  # [rows, arms], if not all were


def evidence_on(
    columns: Mapping[str, list[np.ndarray]], draws: Draws, suspects: Collection[str]
) -> dict[str, Evidence]:
    """Tests each field, given the bins of its entries. No outcome, and none of the `suspects`, predicts the luck."""
    rows, common = len(draws.actions), surrogate.commonest(draws.actions)
    offered = np.ones((rows, draws.actions.max() + 1), bool) if draws.offered is None else draws.offered
    weights = np.ones(rows) if draws.weights is None else draws.weights / draws.weights.mean()
    if draws.propensities is None or not np.ptp(draws.rewards):
        return {}
    covered = weights / draws.propensities / offered.sum(axis=1)
    if covered.mean() < LEAST_COVERED - 2 * covered.std() / rows**0.5:
        return {}
    rewards = surrogate.without_outliers(draws.rewards)
    rewards = rewards - np.average(rewards, weights=weights)
    units = np.arange(rows) if draws.units is None else draws.units
    folds = np.random.default_rng(0).integers(FOLDS, size=units.max() + 1)[units]
    owners = draws.actions[:, None] == common
    entries = [(_interaction(bins, draws.actions, rewards), name, bins) for name in columns for bins in columns[name]]
    entries = sorted((entry for entry in entries if entry[0] > USEFUL_STDERRS), key=lambda entry: -entry[0])

    def luck_without(names: Collection[str]) -> np.ndarray:
        kept = [bins for _, name, bins in entries if name not in names][:MOST_PREDICTORS]
        inputs = np.column_stack([np.full(rows, 10.0), *(np.eye(bins.max() + 1)[bins] for bins in kept)])
        means = np.zeros(owners.shape)
        for fold in range(FOLDS):
            taught = (np.flatnonzero(own & (folds != fold)) for own in owners.T)
            slopes = [surrogate.slopes_of(inputs[own], rewards[own], weights[own], RIDGE) for own in taught]
            means[folds == fold] = inputs[folds == fold] @ np.transpose(slopes)
        usual = np.sum(means * offered[:, common], axis=1) / np.maximum(offered[:, common].sum(axis=1), 1)
        return covered * np.sum((means - usual[:, None]) * owners, axis=1)

    outcomes: dict[str, Evidence] = {}
    while True:  # an outcome among the predictors may make a feature look lucky, so only the worst is believed
        left_out = {*suspects, *outcomes}
        predictors = {name for _, name, _ in [e for e in entries if e[1] not in left_out][:MOST_PREDICTORS]}
        luck, found = luck_without(left_out), {}
        for name in (name for name in columns if name not in outcomes):
            own = luck_without({*left_out, name}) if name in predictors else luck
            found[name] = max(_evidence(bins, rewards, weights, own, units, folds) for bins in columns[name])
        if not (guilty := {name: evidence for name, evidence in found.items() if evidence.is_outcome}):
            return found | outcomes
        worst = max(guilty, key=guilty.__getitem__)
        outcomes[worst] = guilty[worst]


def _interaction(bins: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> float:
    """Returns by how many standard errors the arms' differences vary among the bins."""
    for groups in (actions, bins):
        rewards = rewards - (np.bincount(groups, rewards) / np.maximum(np.bincount(groups), 1))[groups]
    sums, squares = (np.bincount(actions * (bins.max() + 1) + bins, rewards**power) for power in (1, 2))
    freedom = max(np.count_nonzero(squares) - actions.max() - bins.max() - 1, 1)
    return float((np.sum(sums**2 / (squares + 1e-30)) - freedom) / np.sqrt(2 * freedom))


def _evidence(
    bins: np.ndarray, rewards: np.ndarray, weights: np.ndarray, luck: np.ndarray, units: np.ndarray, folds: np.ndarray
) -> Evidence:
    """A column is scored by the mean reward of its bin in the other folds."""
    size = FOLDS * (bins.max() + 1)
    sums, counts = (np.bincount(bins * FOLDS + folds, x, size).reshape(-1, FOLDS) for x in (weights * rewards, weights))
    sums, counts = (x.sum(axis=1, keepdims=True) - x for x in (sums, counts))
    scores = (sums / (counts + RIDGE))[bins, folds]
    scores -= np.average(scores, weights=weights)
    error = np.linalg.norm(np.bincount(units, scores * luck)) + 1e-30
    slope = max(weights @ (scores * rewards), 0) / (weights @ rewards**2)
    return Evidence(float(scores @ luck / error), float(slope * (rewards @ luck) / error))
