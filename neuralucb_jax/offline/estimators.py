"""The estimators of a fixed policy's value, as NumPy formulas over one number for each logged round.

w is a round's weight: the policy's probability of the logged action, over its propensity. q is a model of the rewards.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax._core import tuning


class Estimate(NamedTuple):
    """An estimate of the mean reward per round.

    Attributes:
        value: the estimate.
        stderr: its standard error. A 95% interval is `value` ± 1.96 `stderr`.
        effective_sample_size: how many of the agent's own rounds the logs are worth.
    """

    value: float
    stderr: float
    effective_sample_size: float


class Sampling(NamedTuple):
    """What the rows stand for. By default each is one round, and independent of the others."""

    sizes: Any = 1.0  # each row's weight in a mean, over the mean of that
    counts: Any = 1.0  # of the independent rounds behind each
    units: Any = None  # numbered from 0, if the rows of one unit are not independent

    def by_unit(self, *columns: Any) -> tuple[np.ndarray, ...]:
        """Returns the sizes and the counts of what is independent, and then each column's means for those."""
        sizes, counts, *columns = np.broadcast_arrays(self.sizes, self.counts, *columns)  # type: ignore[assignment]
        if self.units is None:
            return sizes, counts, *columns
        totals = np.bincount(self.units, sizes)
        means = (np.bincount(self.units, sizes * column) / np.maximum(totals, 1e-30) for column in columns)
        return totals / totals.mean(), np.ones(len(totals)), *means


SINGLE_ROUNDS = Sampling()


class Rounds(NamedTuple):
    """What the estimators need to know. Each array is [rows]."""

    weights: np.ndarray
    rewards: np.ndarray
    predicted: np.ndarray  # q of the logged action
    expected: np.ndarray  # the policy's mean of q over the arms
    sampling: Sampling = SINGLE_ROUNDS

    def only(self, marks: np.ndarray) -> "Rounds":
        """Keeps some rows."""
        sizes, counts, units = (x[marks] if np.ndim(x) else x for x in self.sampling)
        sampling = Sampling(
            sizes / np.mean(sizes), counts, None if units is None else np.unique(units, return_inverse=True)[1]
        )
        return Rounds(*(x[marks] for x in self[:4]), sampling)  # type: ignore[call-arg]

    @property
    def variances(self) -> Any:
        """Those of the rewards among each row's own rounds. Unless they are rates, its residual has to show that."""
        if not np.ndim(counts := self.sampling.counts) or self.sampling.units is not None:
            return 0.0
        if np.ptp(np.r_[self.rewards, 0]) <= 1:
            return (counts > 1) * np.abs(self.rewards) * (1 - np.abs(self.rewards))
        return (counts - 1) * (self.rewards - self.predicted) ** 2


def mean_of(terms: np.ndarray, sampling: Sampling = SINGLE_ROUNDS, variances: Any = 0.0) -> tuple[float, float]:
    """Returns the mean of some terms and its standard error, given their `variances` among each row's own rounds."""
    sizes, counts, terms, variances = sampling.by_unit(terms, variances)
    if (total := counts.sum()) <= 1:
        return float(terms.mean()) if len(terms) else np.nan, np.inf
    mean = np.mean(sizes * terms)
    squares = np.sum(sizes**2 * ((terms - mean) ** 2 + variances) / counts)
    return float(mean), float(np.sqrt(squares * total / (total - 1)) / len(terms))


def _weighted_mean(terms: np.ndarray, rounds: Rounds) -> tuple[float, float]:
    value, stderr = mean_of(terms, rounds.sampling, rounds.weights**2 * rounds.variances)
    return value, float(np.hypot(stderr, unseen_error(rounds.weights, rounds.rewards, rounds.sampling)))


def _ips(rounds: Rounds) -> tuple[float, float]:
    return _weighted_mean(rounds.weights * rounds.rewards, rounds)


def _snips(rounds: Rounds) -> tuple[float, float]:
    weights = rounds.weights / (np.mean(rounds.sampling.sizes * rounds.weights) or np.nan)
    ratio = np.mean(rounds.sampling.sizes * weights * rounds.rewards)
    # Linearised around the ratio, so that the terms' spread gives its error.
    return _weighted_mean(ratio + weights * (rounds.rewards - ratio), rounds._replace(weights=weights))


def _doubly_robust(rounds: Rounds) -> tuple[float, float]:
    return _weighted_mean(rounds.expected + rounds.weights * (rounds.rewards - rounds.predicted), rounds)


def _direct(rounds: Rounds) -> tuple[float, float]:
    """Reports the doubly robust standard error, since the model's noise comes from the same residuals."""
    return float(np.mean(rounds.sampling.sizes * rounds.expected)), _doubly_robust(rounds)[1]


def _shrunk_doubly_robust(rounds: Rounds) -> tuple[float, float]:
    """Clips w at √rounds, and replaces q by the a + b·q that leaves the least variance. With a = b = 0 that is IPS."""
    weights, controls = _clipped(rounds)
    (value, stderr), plain = _controlled(weights, rounds, controls), _ips(rounds)
    if not stderr < plain[1] < np.inf:
        return plain
    return value, min(float(np.hypot(stderr, unseen_error(weights, rounds.rewards, rounds.sampling))), plain[1])


def difference_of(first: Rounds, second: Rounds | None) -> tuple[float, float]:
    """Estimates one policy's value less another's in the same way, row by row. None is the logging policy."""
    (weights, controls), (others, more) = _clipped(first), _clipped(second) if second else (1, [])
    value, stderr = _controlled(weights - others, first, controls + more)
    return value, float(np.hypot(stderr, unseen_error(np.abs(weights - others), first.rewards, first.sampling)))


def _clipped(rounds: Rounds) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the clipped weights, and control variates whose true means are 0."""
    weights = np.minimum(rounds.weights, np.sqrt(rounds.sampling.by_unit(rounds.weights)[1].sum()))
    return weights, [1 - weights, rounds.expected - weights * rounds.predicted]


def _controlled(weights: np.ndarray, rounds: Rounds, variates: list[np.ndarray]) -> tuple[float, float]:
    """Returns the mean of the weighted rewards less their regression on the variates, and its standard error."""
    columns = weights * rounds.rewards, weights**2 * rounds.variances, *variates
    sizes, counts, terms, variances, *variates = rounds.sampling.by_unit(*columns)
    shares, controls = sizes / len(sizes), np.stack(variates, axis=1)
    centred, roots = controls - shares @ controls, np.sqrt(sizes)[:, None]
    scale = np.abs(controls).max(axis=0) + 1e-30
    inverse = np.linalg.pinv(roots * centred / scale, rcond=tuning.LEAST_CONTROL) * roots.T / scale[:, None]
    terms = terms - controls @ (inverse @ terms)
    # The jackknife standard error allows for that regression, which a few rounds with large weights may dominate.
    leverage = (shares + np.sum(centred * inverse.T, axis=1)) / counts
    influence = (shares - shares @ controls @ inverse) / np.maximum(1 - leverage, 1e-9)
    mean = float(shares @ terms)
    return mean, float(np.sqrt(np.sum(influence**2 * ((terms - mean) ** 2 + variances) / counts)))


def unseen_error(weights: np.ndarray, rewards: np.ndarray, sampling: Sampling = SINGLE_ROUNDS) -> float:
    """Returns the standard error that a few more rare rewards, of a typical size and weight, would add.

    A sample with few of the rare rewards also underestimates the variance. This follows Agresti and Coull (1998).
    """
    each = sampling.sizes * weights
    typical = each @ (each / sampling.counts) / each.sum() if each.any() else 0.0
    return (tuning.IMAGINED_ROUNDS * _typical((rewards - rewards.mean()) ** 2)) ** 0.5 * typical / len(weights)


def _typical(sizes: np.ndarray) -> float:
    """Returns the size-weighted mean Σx² / Σx, which ignores the values near 0."""
    return float(sizes @ sizes / sizes.sum()) if sizes.any() else 0.0


ESTIMATORS: dict[str, Callable[[Rounds], tuple[float, float]]] = {
    "shrunk_doubly_robust": _shrunk_doubly_robust,
    "doubly_robust": _doubly_robust,
    "ips": _ips,
    "snips": _snips,
    "direct": _direct,
}


def missed_share(weights: np.ndarray, sampling: Sampling) -> float:
    """Returns what the weights' mean surely lacks of 1, which it is if every arm that the agent plays had a chance."""
    missed, error = mean_of(1 - weights, sampling)
    return missed if missed > max(tuning.MISSED_STDERRS * error, tuning.MISSED_SHARE) else 0.0


def effective_size(subject: str, weights: np.ndarray, rewards: np.ndarray, sampling: Sampling) -> float:
    """Returns the effective sample size, and warns if the logs say too little for the estimate called `subject`."""
    shares, counts, means = sampling.by_unit(weights)
    each = shares * means
    effective = float(each.sum() ** 2 / (each @ (each / counts))) if each.any() else 0.0
    problem = ""
    if effective < tuning.FEW_SAMPLES:
        problem = f"has an effective sample size of {effective:.0f}"
    elif missed := missed_share(weights, sampling):
        problem = f"misses about {missed:.0%} of the agent's choices, which the logging policy never makes"
    elif np.ptp(rewards[weights > 0]) == 0 < np.ptp(rewards):
        problem = "rests on rounds that all paid the same"
    elif (squares := (rewards - rewards.mean()) ** 2).any() and (
        rare := effective * squares.mean() / _typical(squares)  # for rare clicks, the number to be expected
    ) < tuning.FEW_REWARDS:
        problem = f"can expect only {rare:.1f} of the rare rewards among its {effective:.0f} effective samples"
    if problem:
        advice = "so neither it nor its standard error can be trusted. Log more rounds, or explore more in them."
        warnings.warn(f"{subject} {problem}, {advice}", stacklevel=4)
    return effective
