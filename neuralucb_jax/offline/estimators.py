"""The estimators of a fixed policy's value, as NumPy formulas over one number for each logged round.

w is a round's weight: the policy's probability of the logged action, over its propensity. q is a model of the rewards.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax._core import tuning
from neuralucb_jax._core.text import mean_and_error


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


class Rounds(NamedTuple):
    """What the estimators need to know. Each field is [rows]."""

    weights: np.ndarray
    rewards: np.ndarray
    predicted: np.ndarray  # q of the logged action
    expected: np.ndarray  # the policy's mean of q over the arms
    sizes: Any = 1.0  # how many rounds each row stands for, over the mean of that


def mean_of(terms: np.ndarray, sizes: Any = None) -> tuple[float, float]:
    """Returns the mean of independent terms, and its standard error, which is infinite for fewer than two."""
    if np.ndim(sizes) and sizes.any():  # linearised around the weighted mean, so that the terms' spread gives its error
        terms = (centre := np.average(terms, weights=sizes)) + sizes / sizes.mean() * (terms - centre)
    mean, stderr = mean_and_error(terms) if len(terms) else (np.nan, np.nan)
    return float(mean), float(stderr) if len(terms) > 1 else np.inf


def _ips(rounds: Rounds) -> tuple[float, float]:
    return mean_of(rounds.weights * rounds.rewards, rounds.sizes)


def _snips(rounds: Rounds) -> tuple[float, float]:
    weights, rewards = rounds.sizes * rounds.weights, rounds.rewards
    ratio = weights @ rewards / weights.sum() if weights.any() else np.nan
    # Linearised around the ratio, so that the terms' spread gives its error.
    return mean_of(ratio + weights * (rewards - ratio) / (weights.mean() or 1))


def _doubly_robust(rounds: Rounds) -> tuple[float, float]:
    return mean_of(rounds.expected + rounds.weights * (rounds.rewards - rounds.predicted), rounds.sizes)


def _direct(rounds: Rounds) -> tuple[float, float]:
    """Reports the doubly robust standard error, since the model's noise comes from the same residuals."""
    return float(np.mean(rounds.sizes * rounds.expected)), _doubly_robust(rounds)[1]


def _shrunk_doubly_robust(rounds: Rounds) -> tuple[float, float]:
    """Clips w at √rows, and replaces q by the a + b·q that leaves the least variance. With a = b = 0 that is IPS."""
    weights, controls = _clipped(rounds)
    (value, stderr), plain = _controlled(weights * rounds.rewards, controls, rounds.sizes), _ips(rounds)
    if not stderr < plain[1] < np.inf:
        return plain
    return value, min(float(np.hypot(stderr, unseen_error(rounds.sizes * weights, rounds.rewards))), plain[1])


def difference_of(first: Rounds, second: Rounds | None) -> tuple[float, float]:
    """Estimates one policy's value less another's in the same way, row by row. None is the logging policy."""
    (weights, controls), (others, more) = _clipped(first), _clipped(second) if second else (1, [])
    value, stderr = _controlled((weights - others) * first.rewards, controls + more, first.sizes)
    return value, float(np.hypot(stderr, unseen_error(first.sizes * np.abs(weights - others), first.rewards)))


def _clipped(rounds: Rounds) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the clipped weights, and control variates whose true means are 0."""
    weights = np.minimum(rounds.weights, np.sqrt(len(rounds.weights)))
    return weights, [1 - weights, rounds.expected - weights * rounds.predicted]


def _controlled(terms: np.ndarray, variates: list[np.ndarray], sizes: Any) -> tuple[float, float]:
    """Returns the mean of the terms less their regression on the variates, and its standard error."""
    controls = np.stack([sizes * variate for variate in variates] + [1 - sizes] * np.ndim(sizes), axis=1)
    centred, terms = controls - controls.mean(axis=0), sizes * terms
    inverse = np.linalg.pinv(centred / (scale := np.abs(controls).max(axis=0) + 1e-30), rcond=tuning.LEAST_CONTROL)
    inverse /= scale[:, None]
    terms = terms - controls @ (inverse @ terms)
    # The jackknife standard error allows for that regression, which a few rounds with large weights may dominate.
    leverage = 1 / len(terms) + np.sum(centred * inverse.T, axis=1)
    influence = (1 / len(terms) - controls.mean(axis=0) @ inverse) / np.maximum(1 - leverage, 1e-9)
    return float(terms.mean()), float(np.linalg.norm(influence * (terms - terms.mean())))


def unseen_error(weights: np.ndarray, rewards: np.ndarray) -> float:
    """Returns the standard error that a few more rare rewards, of a typical size and weight, would add.

    A sample with few of the rare rewards also underestimates the variance. This follows Agresti and Coull (1998).
    """
    return (
        (tuning.IMAGINED_ROUNDS * _typical((rewards - rewards.mean()) ** 2)) ** 0.5 * _typical(weights) / len(weights)
    )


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


def missed_share(weights: np.ndarray, sizes: Any = None) -> float:
    """Returns what the weights' mean surely lacks of 1, which it is if every arm that the agent plays had a chance."""
    missed, error = mean_of(1 - weights, sizes)
    return missed if missed > max(tuning.MISSED_STDERRS * error, tuning.MISSED_SHARE) else 0.0


def effective_size(subject: str, weights: np.ndarray, rewards: np.ndarray, sizes: Any = 1.0) -> float:
    """Returns the effective sample size, and warns if the logs say too little for the estimate called `subject`."""
    each = sizes * weights
    effective = float(each.sum() ** 2 / (each @ each)) if each.any() else 0.0
    problem = ""
    if effective < tuning.FEW_SAMPLES:
        problem = f"has an effective sample size of {effective:.0f}"
    elif missed := missed_share(weights, sizes):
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
