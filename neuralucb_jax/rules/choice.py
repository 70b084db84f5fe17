"""From a rule's scores to an action and its probability."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax.rules.rules import BuiltInRule, best_arms, shares

# A user's rule is a black box, so its policy is estimated from this many draws.
_NUM_DRAWS = 4096


class Luck(NamedTuple):
    """All the randomness of one decision. Drawing it for many rounds at once is cheaper than round by round."""

    tie: Array  # uniform in [0, 1)
    noise: Array  # a built-in rule's random numbers, or the key for a user's rule


class Outlook(NamedTuple):
    """What a rule decides on."""

    mean: Array  # [arms]
    width: Array  # [arms]
    num_observations: Array
    mask: Array  # [arms]

    @property
    def allowed(self) -> Array:
        """Marks the arms that may be played."""
        return self.mask & jnp.isfinite(self.mean + self.width)


def draw_luck(rule: Any, key: Array, num_arms: int) -> Luck:
    """Turns a decision's key into its random numbers."""
    if _is_built_in(rule):  # one draw, since deriving a key costs as much as a round of LinUCB
        uniform = jax.random.uniform(key, (1 + rule._num_uniforms(num_arms),), jnp.float32)
        return Luck(uniform[0], rule._noise(uniform[1:]))
    tie_key, rule_key = jax.random.split(key)
    return Luck(jax.random.uniform(tie_key, (), jnp.float32), rule_key)


def choose(rule: Any, luck: Luck, outlook: Outlook) -> Array:
    """Returns one of the best arms, each with the same probability, or −1 if no arm is allowed."""
    ranks = jnp.cumsum(_winners(rule, luck.noise, outlook), dtype=jnp.int32)
    wanted = jnp.minimum((luck.tie * ranks[-1]).astype(jnp.int32), ranks[-1] - 1)
    return jnp.where(ranks[-1] > 0, jnp.sum(ranks <= wanted, dtype=jnp.int32), -1)


def policy(rule: Any, outlook: Outlook) -> Array:
    """Returns each arm's probability: [arms]."""
    if _is_built_in(rule):
        return rule._probabilities(outlook.mean, outlook.width, outlook.allowed)
    return _estimate_policy(rule, jax.random.key(0), outlook)


def propensity(rule: Any, luck: Luck, outlook: Outlook, action: Array) -> Array:
    """Returns the probability that `action`, chosen with `luck`, had."""
    if _is_built_in(rule):
        probabilities = jnp.maximum(policy(rule, outlook), jnp.finfo(outlook.mean.dtype).tiny)
    else:
        # Counting the draw that was played keeps the estimate above 0, and its inverse nearly unbiased.
        played = shares(_winners(rule, luck.noise, outlook), outlook.mean.dtype)
        others = _estimate_policy(rule, jax.random.fold_in(luck.noise, 1), outlook)
        probabilities = others + (played - others) / (_NUM_DRAWS + 1)
    return jnp.where(action >= 0, probabilities[action], 0)


def _is_built_in(rule: Any) -> bool:
    return type(rule).__call__ is BuiltInRule.__call__


def _winners(rule: Any, noise: Array, outlook: Outlook) -> Array:
    if _is_built_in(rule):
        return best_arms(rule._scores(noise, outlook.mean, outlook.width), outlook.allowed)
    scores = jnp.asarray(rule(noise, outlook.mean, outlook.width, outlook.num_observations))
    if scores.shape != outlook.mean.shape:
        raise ValueError(f"The rule gave scores of shape {scores.shape}. Return one per arm: {outlook.mean.shape}.")
    return best_arms(scores, outlook.allowed)


def _estimate_policy(rule: Any, key: Array, outlook: Outlook) -> Array:
    def wins(keys: Array) -> Array:
        return jax.vmap(lambda k: shares(_winners(rule, k, outlook), outlook.mean.dtype))(keys).mean(axis=0)

    return jax.lax.map(wins, jax.random.split(key, (16, _NUM_DRAWS // 16))).mean(axis=0)
