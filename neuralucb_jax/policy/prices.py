"""Earns the most reward whose average cost stays within a budget.

At a price λ for each unit of cost, a policy plays the highest mean + bonus − λ · cost. On some recent records, each
of many prices gives an average cost, with the random choices counted. The policy draws between the two neighbouring
prices whose costs enclose the budget. That is the solution of the linear programme, by its Lagrange multiplier.

Random choices are uniform, unless that would cost too much. Then the dear arms' chances fall, until each adds the same.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.policy.new_arms import limited

PRICES = np.array([0, *np.geomspace(1e-3, 1e4, 62), 1e12])  # in a typical gap of reward for a typical gap of cost
STDERRS = 2.0  # are added to an average cost, since the next requests will differ from the recent ones
EXPLORING_SHARE = 0.1  # of the budget, that the random choices may cost beyond the cheapest arm
LEAST_KEPT = 1e-3  # of an arm's uniform chance, so that any policy can be evaluated on the logs


class Scores(NamedTuple):
    """What a policy knows of some requests. Each is [rows, slots]."""

    mean: np.ndarray  # of the reward, or of the loss that is minimised
    bonus: np.ndarray
    probability: np.ndarray
    bound: np.ndarray  # what the policy maximises: the mean with its bonus, in the direction in which more is better
    careful: np.ndarray  # the same without the arms on trial, or without any bonus if arms have features
    offered: np.ndarray
    on_trial: np.ndarray
    arms: np.ndarray  # the place of each slot's arm among the policy's, or −1
    cost: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """What rising prices cost on average."""

    prices: np.ndarray
    costs: np.ndarray  # [prices], an upper bound, if the random choices are uniform
    extras: np.ndarray  # [prices, arms], what each arm's random choices add to that. The last price's are the greatest
    usual: np.ndarray  # [arms], each one's average mean
    trust: np.ndarray  # the share of a request's departure from those that is believed

    @classmethod
    def empty(cls, num_arms: int, prices: Any = (0.0,), costs: Any = (0.0,)) -> "Curve":
        """Returns one that knows nothing of the arms."""
        return cls(
            np.array(prices), np.array(costs), np.zeros((len(prices), num_arms)), np.zeros(num_arms), np.ones(())
        )

    @functools.lru_cache(16)  # noqa: B019
    def under(self, budget: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the share of its uniform chance that each arm keeps under a budget, and the cost at each price."""
        extras, allowed = np.maximum(self.extras[-1], 1e-300), EXPLORING_SHARE * max(budget, 0)
        rising = np.sort(extras)
        most = np.max((allowed - np.cumsum(rising) + rising) / np.arange(len(rising), 0, -1))
        kept = np.maximum(np.minimum(most, extras) / extras, LEAST_KEPT)
        return kept, np.minimum.accumulate(self.costs - self.extras @ (1 - kept))

    @property
    def least(self) -> float:
        """The smallest budget that can be met."""
        budget = 0.0
        for _ in range(16):  # each step leaves at most `EXPLORING_SHARE` of the gap
            budget = float(self.under(budget)[1][-1])
        return budget * (1 + 1e-9)


def curve_of(scores: Scores, epsilon: float, trust: float = 1.0) -> Curve:
    """Tries every price on requests that have a slot for each arm."""
    usual = np.mean(scores.bound - scores.bonus, axis=0, dtype=float)
    scores = _shrunk(scores, usual, trust)
    gaps = [np.mean(np.ptp(x, axis=1)) or 1.0 for x in (scores.bound, scores.cost)]
    prices, floors, costs, extras = PRICES * gaps[0] / gaps[1], _floors(scores, epsilon), [], []
    for price in prices:
        each = np.sum(_at_price(scores, price, floors) * scores.cost, axis=1)
        costs.append(each.mean() + STDERRS * each.std() / len(each) ** 0.5)
        usual_cost = np.sum(_at_price(scores, price, 0 * floors) * scores.cost, axis=1, keepdims=True)
        extras.append(np.mean(floors * (scores.cost - usual_cost), axis=0))
    return Curve(prices, np.array(costs), np.array(extras), usual, np.array(trust))


def within(scores: Scores, curve: Curve, budget: float, epsilon: float) -> np.ndarray:
    """Returns each arm's probability. Under a budget that cannot be met, it spends the least that it can."""
    scores, (kept, costs) = _shrunk(scores, curve.usual[scores.arms], float(curve.trust)), curve.under(budget)
    floors = _floors(scores, epsilon) * kept[scores.arms]
    if not 0 < (high := int(np.sum(costs > budget))) < len(costs):
        return _at_price(scores, curve.prices[min(high, len(costs) - 1)], floors)
    share = (budget - costs[high]) / (costs[high - 1] - costs[high])
    dear, cheap = _at_price(scores, curve.prices[high - 1 : high + 1, None, None], floors)
    return share * dear + (1 - share) * cheap


def _shrunk(scores: Scores, usual: np.ndarray, trust: float) -> Scores:
    doubted = (1 - trust) * (scores.bound - scores.bonus - usual)
    return scores._replace(bound=scores.bound - doubted, careful=scores.careful - doubted)


def _floors(scores: Scores, epsilon: float) -> np.ndarray:
    return epsilon * scores.offered / np.maximum(scores.offered.sum(axis=1, keepdims=True), 1)


def _at_price(scores: Scores, price: Any, floors: np.ndarray) -> np.ndarray:
    def by(values: np.ndarray) -> np.ndarray:
        allowed = scores.offered & (values > -np.inf)
        best = np.argmax(np.where(allowed, values - price * scores.cost, -np.inf), axis=-1)
        own = np.where(allowed, floors, 0)
        return own + (1 - own.sum(axis=1, keepdims=True)) * (allowed & (np.arange(allowed.shape[1]) == best[..., None]))

    bold = by(scores.bound)
    return limited(bold, by(scores.careful), scores.on_trial) if scores.on_trial.any() else bold
