"""From each arm's mean and width to an action and its probability."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfinv, log_ndtr

from neuralucb_jax._core import sizes


class Estimates(NamedTuple):
    """What a rule decides on.

    Attributes:
        mean: [arms], the predicted rewards.
        width: [arms], their bonuses.
        num_observations: how many rewards the agent has seen.
        mask: [arms], True where an arm may be played.
        reward_scale: the standard deviation of the last several thousand rewards. It is 0 until two of them differ.
    """

    mean: Array
    width: Array
    num_observations: Array
    mask: Array
    reward_scale: Array


def allowed_arms(estimates: Estimates) -> Array:
    """Marks the arms that the mask allows, and whose estimates are finite."""
    return estimates.mask & jnp.isfinite(estimates.mean + estimates.width)


def with_epsilon(chances: Any, allowed: Any, epsilon: Any) -> Any:
    """Spreads the share ε of some probabilities [..., arms] evenly over the `allowed` arms, in JAX or in NumPy."""
    allowed = allowed.astype(chances.dtype)
    return (1 - epsilon) * chances + epsilon * (allowed / allowed.sum(axis=-1, keepdims=True).clip(1))


class Sampler(Protocol):
    """A distribution over the allowed arms."""

    def draw(self, key: Array, num_arms: int) -> Any:
        """Returns all the noise of one decision. Drawing it for many rounds at once is cheaper than in each."""

    def choose(self, noise: Any, estimates: Estimates) -> tuple[Array, Array]:
        """Returns the action, which is −1 if no arm is allowed, and the probability that it had."""

    def probabilities(self, estimates: Estimates) -> Array:
        """Returns each arm's probability: [arms]."""


class ExactSampler(abc.ABC):
    """Plays the highest of scores that are a function of uniform numbers, and knows the probabilities that result."""

    @abc.abstractmethod
    def _num_uniforms(self, num_arms: int) -> int: ...

    @abc.abstractmethod
    def _noise(self, uniform: Array) -> Array: ...

    @abc.abstractmethod
    def _scores(self, noise: Array, estimates: Estimates) -> Array: ...

    @abc.abstractmethod
    def probabilities(self, estimates: Estimates) -> Array: ...

    def draw(self, key: Array, num_arms: int) -> tuple[Array, Array]:
        # One draw also breaks the ties, since deriving a key costs as much as a round of LinUCB.
        uniform = jax.random.uniform(key, (1 + self._num_uniforms(num_arms),), jnp.float32)
        return uniform[0], self._noise(uniform[1:])

    def draw_scores(self, key: Array, mean: Array, width: Array, num_observations: Array) -> Array:
        """Returns the scores alone, as if every arm were allowed: [arms]."""
        uniform = jax.random.uniform(key, (self._num_uniforms(len(mean)),), jnp.float32)
        estimates = Estimates(mean, width, num_observations, jnp.ones(len(mean), bool), jnp.ones((), mean.dtype))
        return self._scores(self._noise(uniform), estimates)

    def choose(self, noise: tuple[Array, Array], estimates: Estimates) -> tuple[Array, Array]:
        tie, rest = noise
        action = _one_of(_best_arms(self._scores(rest, estimates), allowed_arms(estimates)), tie)
        probabilities = jnp.maximum(self.probabilities(estimates), jnp.finfo(estimates.mean.dtype).tiny)
        return action, jnp.where(action >= 0, probabilities[action], 0)


@dataclasses.dataclass(frozen=True)
class EpsilonSampler(ExactSampler):
    """Plays the highest mean, or mean + width, except that with probability ε it gives every arm the same score."""

    epsilon: float
    is_optimistic: bool

    def _num_uniforms(self, num_arms: int) -> int:
        return 1

    def _noise(self, uniform: Array) -> Array:
        return uniform[0] < self.epsilon

    def _scores(self, noise: Array, estimates: Estimates) -> Array:
        return jnp.where(noise, 0, self.score(estimates.mean, estimates.width))

    def score(self, mean: Array, width: Array) -> Array:
        """Returns what it maximises when it does not choose at random."""
        return mean + width if self.is_optimistic else mean

    def probabilities(self, estimates: Estimates) -> Array:
        mean, allowed = estimates.mean, allowed_arms(estimates)
        best = _best_arms(self.score(mean, estimates.width), allowed)
        return with_epsilon(_shares(best, mean.dtype), allowed, self.epsilon)


class NormalSampler(ExactSampler):
    """Thompson sampling: each arm's score is drawn from N(mean, width²)."""

    def _num_uniforms(self, num_arms: int) -> int:
        return num_arms

    def _noise(self, uniform: Array) -> Array:
        # The middle of each step between uniform numbers, so that no draw is infinite.
        return jnp.sqrt(2.0) * erfinv(2 * uniform - 1 + float(jnp.finfo(uniform.dtype).eps))

    def _scores(self, noise: Array, estimates: Estimates) -> Array:
        return estimates.mean + estimates.width * noise.astype(estimates.mean.dtype)

    def probabilities(self, estimates: Estimates) -> Array:
        """Cuts the range of the winning score into intervals, and shares each among the arms by their hazards."""
        (mean, width, *_), allowed, reach = estimates, allowed_arms(estimates), sizes.THOMPSON_REACH
        mean = jnp.where(allowed, mean - jnp.max(mean, where=allowed, initial=-jnp.inf), -jnp.inf)
        widest = jnp.max(width, where=allowed, initial=sizes.LEAST_SCALE)
        mean, width = mean / widest, jnp.where(allowed, jnp.maximum(width / widest, sizes.THOMPSON_LEAST_WIDTH), 1)
        # No winning score is below the highest mean − reach · width. Each arm that can win spreads over at most twice
        # its own reach above that floor, so a geometric grid resolves narrow and wide arms alike.
        lows = mean - reach * width
        nearest, farthest = width[jnp.argmax(lows)] / 2, 2 * reach + 1
        offsets = nearest * (farthest / nearest) ** jnp.linspace(0, 1, sizes.THOMPSON_NODES, dtype=mean.dtype)
        log_below = log_ndtr(jnp.clip((offsets[:, None] + (jnp.max(lows) - mean)) / width, -reach - 1, 2 * reach - 1))
        hazards = jnp.where(allowed, jnp.maximum(jnp.diff(log_below, axis=0), 0), 0)
        total = jnp.sum(hazards, axis=1)
        mass = jnp.exp(jnp.sum(log_below[1:], axis=1)) * -jnp.expm1(-total)
        wins = jnp.sum((mass / jnp.maximum(total, sizes.LEAST_SCALE))[:, None] * hazards, axis=0)
        return jnp.where(jnp.any(allowed), wins / jnp.sum(wins), 0)


@dataclasses.dataclass(frozen=True)
class ProbabilitySampler(ExactSampler):
    """Draws from the probabilities that a rule gives, as the highest of their logarithms plus Gumbel noise."""

    weights: Callable[[Estimates], Array]
    in_reward_units: Callable[[Array, Array], tuple[Array, Array]]

    def _num_uniforms(self, num_arms: int) -> int:
        return num_arms

    def _noise(self, uniform: Array) -> Array:
        return -jnp.log(-jnp.log(uniform + float(jnp.finfo(uniform.dtype).eps) / 2))

    def _scores(self, noise: Array, estimates: Estimates) -> Array:
        return jnp.log(self.probabilities(estimates)) + noise.astype(estimates.mean.dtype)

    def probabilities(self, estimates: Estimates) -> Array:
        allowed = allowed_arms(estimates)
        mean, width = self.in_reward_units(*(jnp.where(jnp.isfinite(x), x, 0) for x in estimates[:2]))
        weights = jnp.asarray(self.weights(estimates._replace(mean=mean, width=width, mask=allowed)), mean.dtype)
        if weights.shape != mean.shape:
            raise ValueError(f"The rule gave probabilities of shape {weights.shape}. Return one per arm: {mean.shape}.")
        weights = jnp.where(allowed & jnp.isfinite(weights) & (weights > 0), weights, 0)
        return weights / jnp.where(jnp.any(weights > 0), jnp.sum(weights), 1)


@dataclasses.dataclass(frozen=True)
class BlackBoxSampler:
    """Plays the highest of the scores that a user's rule gives, and estimates its probabilities by drawing often."""

    rule: Any

    def draw(self, key: Array, num_arms: int) -> tuple[Array, Array]:
        tie_key, rule_key = jax.random.split(key)
        return jax.random.uniform(tie_key, (), jnp.float32), rule_key

    def choose(self, noise: tuple[Array, Array], estimates: Estimates) -> tuple[Array, Array]:
        tie, key = noise
        winners = self._winners(key, estimates)
        action, others = _one_of(winners, tie), self._frequencies(jax.random.fold_in(key, 1), estimates)
        # Counting the draw that was played keeps the estimate above 0, and its inverse nearly unbiased.
        probabilities = others + (_shares(winners, others.dtype) - others) / (sizes.POLICY_DRAWS + 1)
        return action, jnp.where(action >= 0, probabilities[action], 0)

    def probabilities(self, estimates: Estimates) -> Array:
        return self._frequencies(jax.random.key(0), estimates)

    def _winners(self, key: Array, estimates: Estimates) -> Array:
        mean, width, num_observations, *_ = estimates
        scores = jnp.asarray(self.rule(key, mean, width, num_observations))
        if scores.shape != mean.shape:
            raise ValueError(f"The rule gave scores of shape {scores.shape}. Return one per arm: {mean.shape}.")
        return _best_arms(scores, allowed_arms(estimates))

    def _frequencies(self, key: Array, estimates: Estimates) -> Array:
        def wins(keys: Array) -> Array:
            return jax.vmap(lambda k: _shares(self._winners(k, estimates), estimates.mean.dtype))(keys).mean(axis=0)

        shape = sizes.POLICY_DRAWS // sizes.POLICY_DRAWS_AT_ONCE, sizes.POLICY_DRAWS_AT_ONCE
        return jax.lax.map(wins, jax.random.split(key, shape)).mean(axis=0)


def _best_arms(scores: Array, allowed: Array) -> Array:
    """Marks the allowed arms that share the highest finite score."""
    allowed &= jnp.isfinite(scores)
    scores = jnp.where(allowed, scores, -jnp.inf)
    return allowed & (scores == jnp.max(scores))


def _one_of(marked: Array, uniform: Array) -> Array:
    """Returns one of the marked arms, each with the same probability, or −1 if there is none."""
    ranks = jnp.cumsum(marked, dtype=jnp.int32)
    wanted = jnp.minimum((uniform * ranks[-1]).astype(jnp.int32), ranks[-1] - 1)
    return jnp.where(ranks[-1] > 0, jnp.sum(ranks <= wanted, dtype=jnp.int32), -1)


def _shares(marked: Array, dtype: Any) -> Array:
    """Spreads a probability of 1 evenly over the marked arms."""
    return marked.astype(dtype) / jnp.maximum(jnp.sum(marked), 1).astype(dtype)
