"""The values of the setting `loss`."""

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

    function: Callable[[Array, Array, Any], Array]  # of the mean, the reward, and the unit of the network's output
    accepts: Callable[[Array], Array]  # marks the rewards that it can learn from
    expected: Callable[[Array], Array]  # the reward that a mean stands for
    curvature: Callable[[Array], Any]  # at a mean, which is a row's weight in Z
    has_units: bool  # means are in the rewards' own units

    def in_reward_units(self, mean: Array, width: Array) -> tuple[Array, Array]:
        """Returns a decision's mean and bonus."""
        return self.expected(mean), width if self.has_units else self.expected(mean + width) - self.expected(mean)


SQUARED = Loss(
    function=lambda mean, reward, unit: ((mean - reward) / unit) ** 2 / 2,
    accepts=lambda rewards: is_moderate(rewards, rewards.ndim),
    expected=lambda mean: mean,
    curvature=lambda mean: 1.0,
    has_units=True,
)
LOGISTIC = Loss(
    function=lambda logit, reward, unit: optax.sigmoid_binary_cross_entropy(logit, reward),
    accepts=lambda rewards: (rewards >= 0) & (rewards <= 1),
    expected=jax.nn.sigmoid,
    curvature=lambda logit: jnp.maximum(jax.nn.sigmoid(logit) * jax.nn.sigmoid(-logit), LEAST_CURVATURE),
    has_units=False,
)
LOSSES = {"squared": SQUARED, "logistic": LOGISTIC}
