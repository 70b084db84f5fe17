"""What a policy knows of its costs, which are a second outcome.

Arms' costs may differ a thousandfold. So an `Auto` of its own learns each cost over its arm's average, and a factor for
each arm follows a changed price sooner than that could.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from neuralucb_jax.agents.auto import Auto
from neuralucb_jax.learners.state import State
from neuralucb_jax.policy.prices import Curve

RECENT_ROWS, RECENT_VALUES = 2_048, 2**18  # the most rows on which prices are tried, and the most arms over all of them
MEMORY = 500  # the requests over which a price is followed, and over which what was overspent is saved again
FACTOR_STDERRS = 1.5  # a smaller departure of the recent costs from the model's is taken for chance
RISE_STDERRS, FALL_STDERRS = 3.0, 4.5  # of an arm's newest costs, for its older ones to be left out
TRUST_SPREAD = 0.5  # of the prior for the share of a predicted difference that is real, around 1
UNIT_ROWS = 50  # from which an arm's average cost stays as it is, until its price changes
LEAST_DEBT, MOST_DEBT = -0.2, 0.5  # as shares of the budget for `MEMORY` requests


class Recent(NamedTuple):
    """The newest rounds, from the oldest."""

    records: np.ndarray  # [rows, ...], packed
    masks: np.ndarray  # [rows, arms]
    arms: np.ndarray  # the played arm's place, or −1
    costs: np.ndarray  # NaN where it is not known


class Costs(NamedTuple):
    """It is immutable. What is [arms] is in the order of the policy's arms."""

    agent: Any
    state: State
    totals: np.ndarray  # [2, arms], the number and the sum of the costs. Arms with features share one column
    factors: np.ndarray  # [arms]
    recent: Recent
    curve: Curve
    # d is how far a request's prediction departs from what its arm and its record have on average, and e its error.
    errors: np.ndarray  # Σ d·e, Σ d² and Σ (d·e)², on rows that had not been learned
    budget: float | None = None
    debt: float = 0.0  # what `update` has reported beyond the budget
    unpriced: int = 0  # the rounds since the curve was drawn

    @classmethod
    def create(cls, context: Any, width: int, num_arms: int, has_features: bool) -> Self:
        """Returns what is known before any cost, for contexts like this one and packed records of this width."""
        agent = Auto(None if has_features else num_arms)
        recent = Recent(np.zeros((0, width), np.float32), np.zeros((0, num_arms), bool), np.zeros(0, int), np.zeros(0))
        totals, curve = np.zeros((2, agent.num_arms or 1)), Curve.empty(num_arms)
        return cls(agent, agent.init(jax.random.key(0), context), totals, np.ones(num_arms), recent, curve, np.zeros(3))

    @property
    def units(self) -> np.ndarray:
        """Each arm's average cost. One that has none yet is taken to be as dear as the dearest."""
        averages = self.totals[1] / np.maximum(self.totals[0], 1e-30)
        return np.where(self.totals[0] > 0, averages, averages.max())

    @property
    def allowed(self) -> float:
        """What a request may cost on average, now."""
        return np.inf if self.budget is None else self.budget - max(self.debt, 0) / MEMORY

    @property
    def trust(self) -> float:
        """The share of a request's predicted differences between the arms that new rows have borne out."""
        products, squares, noise = self.errors
        return float(np.clip(1 + products * squares / (squares**2 + noise / TRUST_SPREAD**2 + 1e-300), 0, 1))

    def counting(self, actions: np.ndarray, costs: np.ndarray, weights: np.ndarray) -> Self:
        """Adds costs to their arms' averages until those settle, since the model cannot follow a unit that moves."""
        sums = [np.bincount(actions, terms, self.totals.shape[1]) for terms in (weights, weights * costs)]
        is_open = (self.totals[0] < UNIT_ROWS) | (self.totals[1] == 0)
        return self._replace(totals=self.totals + is_open * np.array(sums))

    def relative(self, actions: Any, costs: Any) -> Any:
        """Returns what the model is to learn."""
        return np.where((units := self.units[actions]) > 0, costs / np.where(units > 0, units, 1), 1)

    def remembering(self, new: Recent) -> Self:
        """Adds rounds, and forgets the oldest."""
        most = min(RECENT_ROWS, max(RECENT_VALUES // len(self.factors), 64))
        recent = Recent(*(np.concatenate(pair)[-most:] for pair in zip(self.recent, new, strict=True)))
        return self._replace(recent=recent, unpriced=self.unpriced + len(new.arms))

    def owing(self, cost: float) -> Self:
        """Books a cost against the budget."""
        if self.budget is None:
            return self
        least, most = (share * MEMORY * self.budget for share in (LEAST_DEBT, MOST_DEBT))
        return self._replace(debt=min(max(self.debt + cost - self.budget, least), most))

    def with_factors(self, predicted: np.ndarray) -> Self:
        """Compares the recent costs with those that are `predicted` without factors: [rows, arms]."""
        rows = np.flatnonzero(
            (self.recent.arms >= 0)
            & ~np.isnan(self.recent.costs)
            & (predicted[np.arange(len(predicted)), self.recent.arms] > 0)
        )
        arms, weights = self.recent.arms[rows], np.exp((rows - len(self.recent.arms)) / MEMORY)
        ratios = np.log(0.05 + self.recent.costs[rows] / np.maximum(predicted[rows, arms], 1e-300))
        costs = self.recent.costs.copy()
        for own in (np.flatnonzero(arms == arm) for arm in np.unique(arms)):
            weights[stale := own[: _last_change(ratios[own])]] = 0
            costs[rows[stale]] = np.nan
        errors = weights * (self.recent.costs[rows] - predicted[rows, arms])
        expected, excess, variance = (
            np.bincount(arms, terms, len(self.factors))
            for terms in (weights * predicted[rows, arms], errors, errors**2)
        )
        trust = np.maximum(1 - FACTOR_STDERRS**2 * variance / np.maximum(excess**2, 1e-300), 0)
        trust = np.where(excess > 0, trust > 0, trust)  # a rise that is believed counts whole, or it would overspend
        factors = 1 + trust * excess / np.where(expected > 0, expected, 1)
        return self._replace(
            factors=np.where(expected > 0, factors, self.factors), recent=self.recent._replace(costs=costs)
        )

    def in_new_units(self) -> Self:
        """Moves each arm's factor into its unit, so that the model need not learn a new price record by record."""
        if not self.agent.num_arms:
            return self
        return self._replace(
            totals=self.totals * [np.ones_like(self.factors), self.factors], factors=np.ones_like(self.factors)
        )

    def forgetting(self, places: list[int]) -> Self:
        """Lets go of the recent costs of arms whose features have changed."""
        factors, costs = self.factors.copy(), np.where(np.isin(self.recent.arms, places), np.nan, self.recent.costs)
        factors[places] = 1
        return self._replace(factors=factors, recent=self.recent._replace(costs=costs))

    def with_arms(self, before: list[str], after: list[str]) -> Self:
        """Follows the policy's arms, given their keys. Arms are either dropped or added at the end."""
        if before == after:
            return self
        places = {key: place for place, key in enumerate(after)}
        moved = np.array([places.get(key, -1) for key in before] + [-1])
        stays, added = moved[:-1] >= 0, max(len(after) - len(before), 0)

        def resized(x: np.ndarray, fill: Any) -> np.ndarray:
            return np.concatenate([x[..., stays], np.full((*x.shape[:-1], added), fill, x.dtype)], axis=-1)

        recent = self.recent._replace(masks=resized(self.recent.masks, True), arms=moved[self.recent.arms])
        curve = dataclasses.replace(
            self.curve, extras=resized(self.curve.extras, 0), usual=resized(self.curve.usual, 0)
        )
        new = self._replace(factors=resized(self.factors, 1), recent=recent, curve=curve)
        if not self.agent.num_arms:
            return new
        gone = np.flatnonzero(~stays).tolist()
        agent, state = self.agent.add_arms(self.state, added) if added else self.agent.drop_arms(self.state, gone)
        return new._replace(agent=agent, state=state, totals=resized(self.totals, 0))


def _last_change(values: np.ndarray) -> int:
    """Returns how many of these come before the last sure step in their mean, by binary segmentation."""
    if (count := len(values)) < 8 or not values.std():
        return 0
    before = np.arange(1, count)
    steps = np.cumsum(values - values.mean())[:-1] / np.sqrt(before * (1 - before / count)) / values.std()
    steps = np.maximum(-steps / RISE_STDERRS, steps / FALL_STDERRS)
    cut = int(np.argmax(steps[:-2])) + 1
    return cut + _last_change(values[cut:]) if steps[cut - 1] > 1 else 0
