"""The values of the setting `loss`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuralucb_jax._core import tuning
from neuralucb_jax._core.trees import is_moderate


class Loss(NamedTuple):
    """A likelihood of the rewards."""

    function: Callable[[Array, Array], Array]  # of the output and the target
    accepts: Callable[[Array], Array]  # marks the rewards that it can learn from
    in_reward_units: Callable[[Array, Array], tuple[Array, Array]]  # from an output and its width to a mean and a bonus
    has_units: bool  # outputs are in the rewards' own units, so the rewards may be standardised
    curvature: Callable[[Array], Array] | None  # at an output, which is a row's weight in Z. None is 1
    defaults: tuning.LossDefaults

    def expected(self, mean: Array) -> Array:
        """Returns the reward that a predicted mean stands for."""
        return self.in_reward_units(mean, jnp.zeros_like(mean))[0]


SQUARED = Loss(
    function=optax.l2_loss,
    accepts=lambda rewards: is_moderate(rewards, rewards.ndim),
    in_reward_units=lambda mean, width: (mean, width),
    has_units=True,
    curvature=None,
    defaults=tuning.SQUARED,
)
LOGISTIC = Loss(
    function=optax.sigmoid_binary_cross_entropy,
    accepts=lambda rewards: (rewards >= 0) & (rewards <= 1),
    in_reward_units=lambda logit, width: (jax.nn.sigmoid(logit), jax.nn.sigmoid(logit + width) - jax.nn.sigmoid(logit)),
    has_units=False,
    curvature=lambda logit: jnp.maximum(jax.nn.sigmoid(logit) * jax.nn.sigmoid(-logit), tuning.LEAST_CURVATURE),
    defaults=tuning.LOGISTIC,
)
LOSSES = {"squared": SQUARED, "logistic": LOGISTIC}
