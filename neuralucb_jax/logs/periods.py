"""Fits a level for each period of a log, which all arms share, as they share a sale, a quiet night or an outage.

    a row's mean reward = its arm's effect + what its record explains + its period's level

Rates, such as clicks, add up in logits. So arms are compared within a period, and one that had the traffic during a
sale is not credited with it. A difference that the level and the arm explain equally well goes to the arm.
"""

from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.logs import surrogate
from neuralucb_jax.logs.encoder import Packing
from neuralucb_jax.logs.surrogate import Sample

FEWEST_ROUNDS, FEWEST_RARE = 100, 10  # in a period: its rounds, and about how many of the rare rewards
STDERRS = 4.0  # by which the periods must differ, or the log has no levels
PRIOR_PERIODS = (
    4  # the pull of all levels toward 0 counts as so many periods. More would leave part of a sale to an arm
)
MOST_ARMS = 256  # that have an effect of their own
RARE_CHANCE = 0.2  # a choice with a lower propensity is an exploring one
NEWTON_STEPS, LONGEST_STEP = 15, 1.0  # the latter in logits


class Scale(NamedTuple):
    """How the rewards add up."""

    low: float | None  # for rates, which lie from this to 1 more. Other rewards add up in their own units
    least_variance: float = 0.0  # of those others, from what is known beside the log


class Levels(NamedTuple):
    """A log's levels, relative to its usual one."""

    periods: np.ndarray  # [rows], in the file's order
    levels: np.ndarray  # [periods]
    low: float | None  # as in `Scale`
    usual: float  # the mean reward at the usual level, less any `low`
    past: float  # the level of what the policy had learned before

    def removed(self, rows: Any, rewards: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rewards and the weights that these rows would have had at the usual level."""
        return self.shifted(self.levels[self.periods[rows]], rewards, weights)

    def shifted(self, levels: Any, rewards: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes levels off some rewards, so that any agent can learn as if its model had them as an offset.

        An offset l to a logit is as if each failure counted eˡ times (Mantel and Haenszel, 1959).
        A success stays a success, and the rows of an outage count for next to nothing.
        """
        if self.low is None:
            return rewards - levels, weights
        odds, rates = np.exp(levels), (rewards - self.low).clip(0, 1)
        total = rates + (1 - rates) * odds
        return self.low + rates / total, weights * total / (1 - self.usual + self.usual * odds)


def periods_of(rewards: np.ndarray, weights: Any, times: Any, thinning: float) -> np.ndarray:
    """Numbers the periods of rows that are in order. Rows of one time stay together."""
    some = surrogate.without_outliers(rewards[:: int(thinning)])
    squares = (some - some.mean()) ** 2
    rarity = np.mean(squares**2) / squares.mean() ** 2 if squares.any() else 1  # for rare clicks, 1 over their rate
    rounds = max(FEWEST_ROUNDS, FEWEST_RARE * rarity)
    is_first = np.ones(len(rewards), bool) if times is None else np.r_[True, times[1:] != times[:-1]]
    shares = np.full(len(rewards), 1 / rounds) if weights is None else np.minimum(weights / rounds, 1)
    if weights is not None:  # a row that is alone at its time would otherwise be its own period, and teach nothing
        shares = np.where(is_first & np.r_[is_first[1:], True], np.minimum(shares, 1 / FEWEST_ROUNDS), shares)
    periods = np.maximum.accumulate(np.where(is_first, (np.cumsum(shares) - shares) // thinning, 0))
    return np.cumsum(np.diff(periods, prepend=0) > 0, dtype=np.int32)


def levels_of(
    sample: Sample, periods: np.ndarray, is_past: np.ndarray, chances: Any, packing: Packing, scale: Scale
) -> tuple[np.ndarray, float] | None:
    """Returns each period's level and the usual mean reward, or None unless the arms share levels that differ.

    Args:
        sample: the rows.
        periods: each one's, from 0.
        is_past: marks those that only stand in for what a policy has learned before, and so have no noise.
        chances: their propensities, or None.
        packing: of their records.
        scale: how their rewards add up.
    """
    is_rate, count = scale.low is not None, int(periods.max()) + 1
    rewards = (sample.rewards - scale.low).clip(0, 1) if is_rate else surrogate.without_outliers(sample.rewards)
    if count < 2 or not np.ptp(rewards) or not sample.weights[~is_past].any():
        return None
    common = surrogate.commonest(sample.arms, MOST_ARMS)
    places = np.full(sample.arms.max() + 1, len(common))
    places[common] = np.arange(len(common))
    context = surrogate.explained(sample._replace(rewards=rewards), packing)
    model = _Model(places[sample.arms], rewards, sample.weights, context / (context.std() or 1), is_rate)

    least = 1.0 if is_rate else scale.least_variance / 2
    flat, _ = model.fitted(0 * periods)
    both, levels = model.fitted(periods, model.dispersion(flat, ~is_past, 0, least))
    dispersion = model.dispersion(both, ~is_past, count, least)
    sums = [np.bincount(periods, x) for x in model.slopes(flat)]
    if not _differ(sums[0], sums[1], dispersion):
        return None

    # Were one arm to fail, or the logging policy's favourites, the level would follow, but the other rows would not.
    curvature = model.slopes(both)[1]
    information = np.bincount(periods, curvature) + 1e-30

    def gains(rows: Any) -> np.ndarray:
        own = _Model(model.arms[rows], rewards[rows], sample.weights[rows], model.context[rows], is_rate)
        return (own.losses(both[rows] - levels[periods[rows]]) - own.losses(both[rows])) / dispersion

    # Each row has helped to set its level, and gains from that alone.
    by_arm = gains(slice(None)) - np.bincount(model.arms, curvature / information[periods]) / 2
    if by_arm.sum() <= by_arm.max() or (chances is not None and gains(is_past | (chances < RARE_CHANCE)).sum() < -2):
        return None
    levels -= information @ levels / information.sum()
    return levels, float(np.average(model.means(both - levels[periods]), weights=sample.weights))


def _differ(residuals: np.ndarray, information: np.ndarray, dispersion: float) -> bool:
    """Tests the periods' summed residuals by χ², and then those of ever longer stretches."""
    while (freedom := np.count_nonzero(information) - 1) > 0:
        ratio = np.sum(residuals**2 / (information + 1e-30)) / dispersion / freedom
        variance = 2 / (9 * freedom)  # of that ratio's cube root, which is nearly normal (Wilson and Hilferty, 1931)
        if ratio ** (1 / 3) > 1 - variance + STDERRS * variance**0.5:
            return True
        residuals, information = (np.bincount(np.arange(len(x)) // 2, x) for x in (residuals, information))
    return False


class _Model(NamedTuple):
    """A linear or a logistic regression. A `link` is each row's mean, or its logit."""

    arms: np.ndarray
    rewards: np.ndarray
    weights: np.ndarray
    context: np.ndarray  # what each row's record explains, which has one slope
    is_rate: bool

    def means(self, link: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-link.clip(-30, 30))) if self.is_rate else link

    def slopes(self, link: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's weighted residual, and the curvature of its loss."""
        means = self.means(link)
        return self.weights * (self.rewards - means), self.weights * (means * (1 - means) if self.is_rate else 1)

    def dispersion(self, link: np.ndarray, rows: np.ndarray, num_levels: int, least: float) -> float:
        """Returns the variance of the weighted residuals, over their curvature."""
        residuals, curvature = (x[rows] for x in self.slopes(link))
        free = max(1 - (num_levels + self.arms.max()) / len(residuals), 0.1)
        return max(residuals @ residuals / (curvature.sum() + 1e-30) / free, least, 1e-9 * self.rewards.var())

    def fitted(self, periods: np.ndarray, dispersion: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Returns the link and the levels, by Newton's method. A level's prior has long tails, for an outage."""
        count, width = periods.max() + 1, self.arms.max() + 1
        mean = np.average(self.rewards, weights=self.weights)
        start = np.log((mean + 1e-9) / (1 - mean + 1e-9)) if self.is_rate else mean
        link, levels = np.full(len(periods), start), np.zeros(count)
        for index in range(NEWTON_STEPS if count > 1 else NEWTON_STEPS // 3):
            residuals, curvature = self.slopes(link)
            cells = np.bincount(periods * width + self.arms, curvature, count * width).reshape(count, width)
            shared, own = cells.sum(axis=1) + 1e-12, np.bincount(self.arms, curvature * self.context)
            cross = np.c_[cells, np.bincount(periods, curvature * self.context)]
            gram = np.block([[np.diag(cells.sum(axis=0)), own[:, None]], [own, curvature @ self.context**2]])
            prior = PRIOR_PERIODS / count / (1 / shared + levels**2 / dispersion) * (1 if index else 1e-3)
            pull, total = np.bincount(periods, residuals) - prior * levels, shared + prior
            gram += 1e-9 * curvature.sum() * np.eye(width + 1) - cross.T / total @ cross  # the levels are eliminated
            slope = np.r_[np.bincount(self.arms, residuals), residuals @ self.context]
            effects = np.linalg.solve(gram, slope - cross.T @ (pull / total))
            effects, step = self._bounded(effects), self._bounded((pull - cross @ effects) / total)
            levels += step
            link = link + effects[self.arms] + effects[-1] * self.context + step[periods]
        return link, levels

    def losses(self, link: np.ndarray) -> np.ndarray:
        """Returns each arm's summed loss, after its own effect has been fitted anew."""
        for _ in range(NEWTON_STEPS // 2 if self.is_rate else 1):
            residuals, curvature = (np.bincount(self.arms, x) for x in self.slopes(link))
            link = link + self._bounded(residuals / (curvature + 1e-12))[self.arms]
        each = np.logaddexp(0, link) - self.rewards * link if self.is_rate else (self.rewards - link) ** 2 / 2
        return np.bincount(self.arms, self.weights * each)

    def _bounded(self, steps: np.ndarray) -> np.ndarray:
        return steps.clip(-LONGEST_STEP, LONGEST_STEP) if self.is_rate else steps
