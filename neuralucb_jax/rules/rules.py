"""The rules that users choose from. Each built-in one is settings for a sampler."""

from typing import Any

from jax import Array

from neuralucb_jax._core.settings import Settings
from neuralucb_jax._core.tracing import numerics
from neuralucb_jax.rules.samplers import BlackBoxSampler, EpsilonSampler, NormalSampler, Sampler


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
        return _SAMPLERS[UCB.__call__](self).draw_scores(key, mean, width)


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
        return _SAMPLERS[EpsilonGreedy.__call__](self).draw_scores(key, mean, width)


class Thompson(Rule):
    """Draws each arm's score independently from N(mean, width²)."""

    @numerics
    def __call__(self, key: Array, mean: Array, width: Array, num_observations: Array) -> Array:
        return NormalSampler().draw_scores(key, mean, width)


# Keyed by the method, so that a subclass which scores the arms in its own way is not taken for its parent.
_SAMPLERS: dict[Any, Any] = {
    UCB.__call__: lambda rule: EpsilonSampler(rule.epsilon, is_optimistic=True),
    EpsilonGreedy.__call__: lambda rule: EpsilonSampler(rule.epsilon, is_optimistic=False),
    Thompson.__call__: lambda rule: NormalSampler(),
}


def sampler_for(rule: Any) -> Sampler:
    """Returns what draws the actions of any rule."""
    return _SAMPLERS.get(type(rule).__call__, BlackBoxSampler)(rule)
