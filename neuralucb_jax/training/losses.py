"""The values of the setting `loss`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuralucb_jax._core.trees import is_moderate

LEAST_CURVATURE = 1e-3  # of the logistic loss, so that a row still counts in Z however sure the network is


class Loss(NamedTuple):
    """A likelihood of the rewards. A `mean` is the predicted reward, or its logit under the logistic loss."""

    function: Callable[[Array, Array, Any], Array]  # of the means, the rewards and their `RewardScale`
    residual: Callable[[Array, Array, Any], Array]  # of the same: how far it pulls each mean, in the reward's units
    accepts: Callable[[Array], Array]  # marks the rewards that it can learn from
    expected: Callable[[Array], Array]  # the reward that a mean stands for
    curvature: Callable[[Array], Any]  # at a mean, which is a row's weight in Z
    has_units: bool  # means are in the rewards' own units
    has_curvature: bool = True  # `curvature` is its second derivative, so Newton's steps lead toward its minimum

    def in_reward_units(self, mean: Array, width: Array) -> tuple[Array, Array]:
        """Returns a decision's mean and bonus."""
        return self.expected(mean), width if self.has_units else self.expected(mean + width) - self.expected(mean)


SQUARED = Loss(
    function=lambda mean, reward, scale: ((mean - reward) / scale.unit) ** 2 / 2,
    residual=lambda mean, reward, scale: reward - mean,
    accepts=lambda rewards: is_moderate(rewards, rewards.ndim),
    expected=lambda mean: mean,
    curvature=lambda mean: 1.0,
    has_units=True,
)
LOGISTIC = Loss(
    function=lambda logit, reward, scale: optax.sigmoid_binary_cross_entropy(logit, reward),
    residual=lambda logit, reward, scale: reward - jax.nn.sigmoid(logit),
    accepts=lambda rewards: (rewards >= 0) & (rewards <= 1),
    expected=jax.nn.sigmoid,
    curvature=lambda logit: jnp.maximum(jax.nn.sigmoid(logit) * jax.nn.sigmoid(-logit), LEAST_CURVATURE),
    has_units=False,
)
LOSSES = {"squared": SQUARED, "logistic": LOGISTIC}


@functools.lru_cache(maxsize=64)
def loss_for(setting: str | Callable[[Array, Array], Array]) -> Loss:
    """Returns the loss of this name, or wraps a function of one prediction and one reward."""
    if isinstance(setting, str):
        return LOSSES[setting]

    def of_one(mean: Array, reward: Array) -> Array:
        if jnp.shape(value := setting(mean, reward)) != ():
            raise ValueError(
                f"loss must return one number for one reward, of shape (), but it gave {jnp.shape(value)}."
            )
        return jnp.asarray(value, mean.dtype)

    def curvature(scale: Any) -> Any:
        """Its mean second derivative within a spread of the mean reward. Over that, any loss weighs as the squared."""
        if isinstance(scale.unit, float):  # nothing is standardised
            return 1.0
        low, high = (jax.grad(of_one)(scale.center + side * scale.spread, scale.center) for side in (-1, 1))
        found = (high - low) / (2 * scale.spread)
        return jnp.where(jnp.isfinite(found) & (found > 0), found, 1)

    def function(means: Array, rewards: Array, scale: Any) -> Array:
        return jax.vmap(of_one)(means, rewards) / scale.unit / (curvature(scale) * scale.unit)

    def residual(means: Array, rewards: Array, scale: Any) -> Array:
        return -jax.vmap(jax.grad(of_one))(means, rewards) / curvature(scale)

    return SQUARED._replace(function=function, residual=residual, has_curvature=False)
