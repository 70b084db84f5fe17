"""The values of the setting `loss`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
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
    defaults: tuning.LossDefaults


SQUARED = Loss(
    function=optax.l2_loss,
    accepts=lambda rewards: is_moderate(rewards, rewards.ndim),
    in_reward_units=lambda mean, width: (mean, width),
    has_units=True,
    defaults=tuning.SQUARED,
)
LOGISTIC = Loss(
    function=optax.sigmoid_binary_cross_entropy,
    accepts=lambda rewards: (rewards >= 0) & (rewards <= 1),
    in_reward_units=lambda logit, width: (jax.nn.sigmoid(logit), jax.nn.sigmoid(logit + width) - jax.nn.sigmoid(logit)),
    has_units=False,
    defaults=tuning.LOGISTIC,
)
LOSSES = {"squared": SQUARED, "logistic": LOGISTIC}
