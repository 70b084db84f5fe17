"""The rules, and the policy that each one implies."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfinv, log_ndtr

from neuralucb_jax._core.settings import Settings
from neuralucb_jax._core.tracing import numerics

_THOMPSON_NODES = 256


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


class BuiltInRule(Rule):
    """A rule whose random numbers can be drawn ahead of time, and whose policy is known."""

    @numerics
    def __call__(self, key: Array, mean: Array, width: Array, num_observations: Array) -> Array:
        uniform = jax.random.uniform(key, (self._num_uniforms(len(mean)),), jnp.float32)
        return self._scores(self._noise(uniform), mean, width)

    def _num_uniforms(self, num_arms: int) -> int:
        raise NotImplementedError

    def _noise(self, uniform: Array) -> Array:
        raise NotImplementedError

    def _scores(self, noise: Array, mean: Array, width: Array) -> Array:
        raise NotImplementedError

    def _probabilities(self, mean: Array, width: Array, allowed: Array) -> Array:
        raise NotImplementedError


class _SometimesUniform(BuiltInRule):
    """Plays the best of `_index`, except that with probability ε it gives every arm the same score."""

    epsilon: float

    def __post_init__(self) -> None:
        self._number("epsilon", "[0, 1]")

    def _index(self, mean: Array, width: Array) -> Array:
        raise NotImplementedError

    def _num_uniforms(self, num_arms: int) -> int:
        return 1

    def _noise(self, uniform: Array) -> Array:
        return uniform[0] < self.epsilon

    def _scores(self, noise: Array, mean: Array, width: Array) -> Array:
        return jnp.where(noise, 0, self._index(mean, width))

    def _probabilities(self, mean: Array, width: Array, allowed: Array) -> Array:
        best = best_arms(self._index(mean, width), allowed)
        return (1 - self.epsilon) * shares(best, mean.dtype) + self.epsilon * shares(allowed, mean.dtype)


class UCB(_SometimesUniform):
    """Plays the highest mean + width.

    Args:
        epsilon: the probability of a uniform choice instead. Above 0, every arm has a positive propensity, which
            makes the agent's logs usable for offline evaluation.
    """

    epsilon: float = 0.0

    def _index(self, mean: Array, width: Array) -> Array:
        return mean + width


class EpsilonGreedy(_SometimesUniform):
    """Plays the highest mean.

    Args:
        epsilon: the probability of a uniform choice instead.
    """

    epsilon: float = 0.05

    def _index(self, mean: Array, width: Array) -> Array:
        return mean


class Thompson(BuiltInRule):
    """Draws each arm's score independently from N(mean, width²)."""

    def _num_uniforms(self, num_arms: int) -> int:
        return num_arms

    def _noise(self, uniform: Array) -> Array:
        return jnp.sqrt(2.0) * erfinv(2 * uniform - 1 + 2.0**-23)  # the middle of each step, so that none is infinite

    def _scores(self, noise: Array, mean: Array, width: Array) -> Array:
        return mean + width * noise.astype(mean.dtype)

    def _probabilities(self, mean: Array, width: Array, allowed: Array) -> Array:
        """Cuts the range of the winning score into intervals, and shares each among the arms by their hazards."""
        mean = jnp.where(allowed, mean - jnp.max(mean, where=allowed, initial=-jnp.inf), -jnp.inf)
        widest = jnp.max(width, where=allowed, initial=1e-20)
        mean, width = mean / widest, jnp.where(allowed, jnp.maximum(width / widest, 1e-4), 1)
        # No winning score is below the highest mean − 5 widths. Each arm that can win spreads over at most 10 of its
        # own widths above that floor, so a geometric grid resolves narrow and wide arms alike.
        lows = mean - 5 * width
        nearest = width[jnp.argmax(lows)] / 2
        offsets = nearest * (11 / nearest) ** jnp.linspace(0, 1, _THOMPSON_NODES, dtype=mean.dtype)
        log_below = log_ndtr(jnp.clip((offsets[:, None] + (jnp.max(lows) - mean)) / width, -6, 9))
        hazards = jnp.where(allowed, jnp.maximum(jnp.diff(log_below, axis=0), 0), 0)
        total = jnp.sum(hazards, axis=1)
        mass = jnp.exp(jnp.sum(log_below[1:], axis=1)) * -jnp.expm1(-total)
        wins = (mass / jnp.maximum(total, 1e-30)) @ hazards
        return jnp.where(jnp.any(allowed), wins / jnp.sum(wins), 0)


def best_arms(scores: Array, allowed: Array) -> Array:
    """Marks the allowed arms that share the highest finite score."""
    allowed &= jnp.isfinite(scores)
    scores = jnp.where(allowed, scores, -jnp.inf)
    return allowed & (scores == jnp.max(scores))


def shares(marked: Array, dtype: Any) -> Array:
    """Spreads a probability of 1 evenly over the marked arms."""
    return marked.astype(dtype) / jnp.maximum(jnp.sum(marked), 1).astype(dtype)
