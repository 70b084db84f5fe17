"""The estimators of a fixed policy's value, as NumPy formulas over one number for each logged round.

w is a round's weight: the policy's probability of the logged action, over its propensity. q is a model of the rewards.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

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


def mean_of(terms: np.ndarray) -> tuple[float, float]:
    """Returns the mean of independent terms, and its standard error, which is infinite for fewer than two."""
    mean, stderr = mean_and_error(terms) if len(terms) else (np.nan, np.nan)
    return float(mean), float(stderr) if len(terms) > 1 else np.inf


def _ips(rounds: Rounds) -> tuple[float, float]:
    return mean_of(rounds.weights * rounds.rewards)


def _snips(rounds: Rounds) -> tuple[float, float]:
    weights, rewards = rounds[:2]
    ratio = weights @ rewards / weights.sum() if weights.any() else np.nan
    # Linearised around the ratio, so that the terms' spread gives its error.
    return mean_of(ratio + weights * (rewards - ratio) / (weights.mean() or 1))


def _doubly_robust(rounds: Rounds) -> tuple[float, float]:
    return mean_of(rounds.expected + rounds.weights * (rounds.rewards - rounds.predicted))


def _direct(rounds: Rounds) -> tuple[float, float]:
    """Reports the doubly robust standard error, since the model's noise comes from the same residuals."""
    return float(rounds.expected.mean()), _doubly_robust(rounds)[1]


def _shrunk_doubly_robust(rounds: Rounds) -> tuple[float, float]:
    """Clips w at √rows, and replaces q by the a + b·q that leaves the least variance. With a = b = 0 that is IPS."""
    weights, rewards, predicted, expected = rounds
    weights = np.minimum(weights, np.sqrt(len(weights)))
    controls = np.stack([1 - weights, expected - weights * predicted], axis=1)  # whose true means are 0
    centred, terms = controls - controls.mean(axis=0), weights * rewards
    inverse = np.linalg.pinv(centred / (scale := np.abs(controls).max(axis=0) + 1e-30), rcond=tuning.LEAST_CONTROL)
    inverse /= scale[:, None]
    terms = terms - controls @ (inverse @ terms)
    # The jackknife standard error allows for fitting a and b, which a few rounds with large weights may dominate.
    leverage = 1 / len(terms) + np.sum(centred * inverse.T, axis=1)
    influence = (1 / len(terms) - controls.mean(axis=0) @ inverse) / np.maximum(1 - leverage, 1e-9)
    stderr = float(np.linalg.norm(influence * (terms - terms.mean())))
    plain = _ips(rounds)
    if not stderr < plain[1] < np.inf:
        return plain
    return float(terms.mean()), min(float(np.hypot(stderr, unseen_error(weights, rewards))), plain[1])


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


def missed_share(weights: np.ndarray) -> float:
    """Returns what the weights' mean surely lacks of 1, which it is if every arm that the agent plays had a chance."""
    missed, error = 1 - float(weights.mean()), weights.std() / np.sqrt(len(weights))
    return missed if missed > max(tuning.MISSED_STDERRS * error, tuning.MISSED_SHARE) else 0.0


def effective_size(subject: str, weights: np.ndarray, rewards: np.ndarray) -> float:
    """Returns the effective sample size, and warns if the logs say too little for the estimate called `subject`."""
    effective = float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0
    problem = ""
    if effective < tuning.FEW_SAMPLES:
        problem = f"has an effective sample size of {effective:.0f}"
    elif missed := missed_share(weights):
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
