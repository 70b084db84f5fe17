"""The rules that users choose from. Each built-in one is settings for a sampler."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.settings import Settings
from neuralucb_jax._core.tracing import numerics
from neuralucb_jax.rules.samplers import (
    BlackBoxSampler,
    EpsilonSampler,
    Estimates,
    NormalSampler,
    ProbabilitySampler,
    Sampler,
)


class Rule(Settings):
    """The base of a rule: a frozen dataclass and a pytree, whose fields are leaves."""

    def __call__(self, key: Array, mean: Array, width: Array, num_observations: Array) -> Array:
        """Returns a score for each arm.

        Args:
            key: a fresh key for this decision.
            mean: [arms], the predicted rewards, or their logits under the logistic loss.
            width: [arms], exploration · γ · √(gᵀZ⁻¹g), in the units of `mean`.
            num_observations: how many rewards the agent has seen.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")


class UCB(Rule):
    """Plays the highest mean + width.

    Args:
        epsilon: the probability of a uniform choice instead. Above 0, every arm has a positive propensity, which
            makes the agent's logs usable for offline evaluation.
    """

    epsilon: float = 0.0

    def __post_init__(self) -> None:
        self._number("epsilon", "[0, 1]")

    @numerics
    def __call__(self, key: Array, mean: Array, width: Array, num_observations: Array) -> Array:
        return _SAMPLERS[UCB.__call__](self, None).draw_scores(key, mean, width, num_observations)


class EpsilonGreedy(Rule):
    """Plays the highest mean.

    Args:
        epsilon: the probability of a uniform choice instead.
    """

    epsilon: float = 0.05

    def __post_init__(self) -> None:
        self._number("epsilon", "[0, 1]")

    @numerics
    def __call__(self, key: Array, mean: Array, width: Array, num_observations: Array) -> Array:
        return _SAMPLERS[EpsilonGreedy.__call__](self, None).draw_scores(key, mean, width, num_observations)


class Thompson(Rule):
    """Draws each arm's score independently from N(mean, width²)."""

    @numerics
    def __call__(self, key: Array, mean: Array, width: Array, num_observations: Array) -> Array:
        return NormalSampler().draw_scores(key, mean, width, num_observations)


class ProbabilityRule(Rule):
    """The base of a rule that gives each arm's probability, and so has exact propensities."""

    def probabilities(self, estimates: Estimates) -> Array:
        """Returns a weight for each arm: [arms].

        The agent sets those of masked arms to 0, and scales the rest to sum to 1. The means and the widths are in the
        reward's units, under the logistic loss too.
        """
        raise NotImplementedError(f"{type(self).__name__} must define probabilities.")

    @numerics
    def __call__(self, key: Array, mean: Array, width: Array, num_observations: Array) -> Array:
        sampler = ProbabilitySampler(self.probabilities, lambda mean, width: (mean, width))
        return sampler.draw_scores(key, mean, width, num_observations)


class SquareCB(ProbabilityRule):
    """Inverse gap weighting (Foster and Rakhlin, 2020). It does not use the widths.

    Among K allowed arms, one whose mean lies Δ below the best has the probability 1/(K + γΔ), and the best arm has the
    rest. After t rewards with the standard deviation σ, γ = scale · √(Kt)/σ, so the rewards' units do not matter.

    Args:
        scale: higher is greedier.
    """

    scale: float = 2.0

    def __post_init__(self) -> None:
        self._number("scale", "[0, inf)")

    def probabilities(self, estimates: Estimates) -> Array:
        mean, _, count, mask, unit = estimates
        best, num_arms = jnp.max(mean, where=mask, initial=-jnp.inf), jnp.sum(mask, dtype=mean.dtype)
        gaps = jnp.where(mask & (unit > 0), best - mean, 0) / jnp.where(unit > 0, unit, 1)
        shares = jnp.where(mask, 1 / (num_arms + self.scale * jnp.sqrt(num_arms * count) * gaps), 0)
        is_best = mask & (mean == best)
        return shares + is_best * (1 - jnp.sum(shares)) / jnp.maximum(jnp.sum(is_best), 1)


class Softmax(ProbabilityRule):
    """Boltzmann exploration: an arm's probability is in proportion to exp(mean / temperature).

    Args:
        temperature: in the reward's units. Lower is greedier.
    """

    temperature: float = 0.1

    def __post_init__(self) -> None:
        self._number("temperature", "(0, inf)")

    def probabilities(self, estimates: Estimates) -> Array:
        best = jnp.max(estimates.mean, where=estimates.mask, initial=-jnp.inf)
        return jax.nn.softmax((estimates.mean - best) / self.temperature, where=estimates.mask)


# Keyed by the method, so that a subclass which scores the arms in its own way is not taken for its parent.
_SAMPLERS: dict[Any, Any] = {
    UCB.__call__: lambda rule, _: EpsilonSampler(rule.epsilon, is_optimistic=True),
    EpsilonGreedy.__call__: lambda rule, _: EpsilonSampler(rule.epsilon, is_optimistic=False),
    Thompson.__call__: lambda rule, _: NormalSampler(),
    ProbabilityRule.__call__: lambda rule, in_reward_units: ProbabilitySampler(rule.probabilities, in_reward_units),
}


def sampler_for(rule: Any, in_reward_units: Callable[[Array, Array], tuple[Array, Array]]) -> Sampler:
    """Returns what draws the actions of any rule, given how a mean and a width are brought to the reward's units."""
    known = _SAMPLERS.get(type(rule).__call__)
    return known(rule, in_reward_units) if known else BlackBoxSampler(rule)
