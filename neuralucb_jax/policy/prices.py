"""Earns the most reward whose average cost stays within a budget.

At a price λ for each unit of cost, a policy plays the highest mean + bonus − λ · cost. On some recent records, each
of many prices gives an average cost, with the random choices counted. The policy draws between the two neighbouring
prices whose costs enclose the budget. That is the solution of the linear programme, by its Lagrange multiplier.
"""

from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.policy.new_arms import limited
from neuralucb_jax.rules.samplers import with_epsilon

PRICES = np.array([0, *np.geomspace(1e-3, 1e4, 62), 1e12])  # in a typical gap of reward for a typical gap of cost
STDERRS = 2.0  # are added to an average cost, since the next requests will differ from the recent ones


class Scores(NamedTuple):
    """What a policy knows of some requests. Each is [rows, arms]."""

    mean: np.ndarray  # of the reward, or of the loss that is minimised
    bonus: np.ndarray
    probability: np.ndarray
    bound: np.ndarray  # what the policy maximises: the mean with its bonus, in the direction in which more is better
    careful: np.ndarray  # the same without the arms on trial, or without any bonus if arms have features
    offered: np.ndarray
    on_trial: np.ndarray
    cost: Any = None


class Curve(NamedTuple):
    """Rising prices, and an upper bound on the average cost at each."""

    prices: np.ndarray
    costs: np.ndarray


def curve_of(scores: Scores, epsilon: float) -> Curve:
    """Tries every price."""
    gaps = [np.mean(np.ptp(x, axis=1)) or 1.0 for x in (scores.bound, scores.cost)]
    prices = PRICES * gaps[0] / gaps[1]
    each = (np.sum(_at_price(scores, price, epsilon) * scores.cost, axis=1) for price in prices)
    return Curve(prices, np.minimum.accumulate([x.mean() + STDERRS * x.std() / len(x) ** 0.5 for x in each]))


def within(scores: Scores, curve: Curve, budget: float, epsilon: float) -> np.ndarray:
    """Returns each arm's probability. Under a budget that cannot be met, it spends the least that it can."""
    if not 0 < (high := int(np.sum(curve.costs > budget))) < len(curve.prices):
        return _at_price(scores, curve.prices[min(high, len(curve.prices) - 1)], epsilon)
    share = (budget - curve.costs[high]) / (curve.costs[high - 1] - curve.costs[high])
    dear, cheap = (_at_price(scores, price, epsilon) for price in curve.prices[high - 1 : high + 1])
    return share * dear + (1 - share) * cheap


def _at_price(scores: Scores, price: float, epsilon: float) -> np.ndarray:
    def by(values: np.ndarray) -> np.ndarray:
        allowed = scores.offered & (values > -np.inf)
        best = np.argmax(np.where(allowed, values - price * scores.cost, -np.inf), axis=1)
        return with_epsilon(1.0 * (allowed & (np.arange(allowed.shape[1]) == best[:, None])), allowed, epsilon)

    bold = by(scores.bound)
    return limited(bold, by(scores.careful), scores.on_trial) if scores.on_trial.any() else bold
