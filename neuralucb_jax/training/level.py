"""A level that all arms share, so that rewards which rise or fall together are not credited to the arm in play.

It is an offset to the network's mean, in logits under the logistic loss. Each row of the replay buffer keeps the level
of its own time, so the network learns only what the level leaves.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.settings import Settings
from neuralucb_jax.training.losses import Loss
from neuralucb_jax.training.replay import Rows
from neuralucb_jax.training.scaling import RewardScale


class Level(Settings):
    """Under a discount, the level follows the errors, as a Kalman filter follows a random walk.

    Args:
        speed: it moves this many times as fast as the discount forgets. 0 keeps it still.
        fewest_rows: it averages over at least about this many rows, or it would only add their noise.
    """

    speed: float = 20.0
    fewest_rows: float = 30.0

    def step(self, errors: Array, weights: Array, rate: Any, loss: Loss, scale: RewardScale) -> Array:
        """Returns how far some rows move it, given their errors in the reward's units. A weight of 0 skips a row."""
        gain = jnp.minimum(self.speed * (1 - rate), 1 / self.fewest_rows) * scale.has_varied
        slope = 1 if loss.has_units else scale.spread  # a reward's standard units for each logit
        total = jnp.sum(jnp.where(weights > 0, weights * errors, 0))
        return gain * total / slope / (1 + gain * slope * jnp.sum(weights))


def clipped(rows: Rows, now: Any, loss: Loss, scale: RewardScale) -> Array:
    """Brings outliers near the other rewards, judging each by what it would have been at the level of `now`."""
    if rows.levels is None or not loss.has_units:
        return scale.clipped(rows.rewards)
    return scale.clipped(rows.rewards + (now - rows.levels)) - (now - rows.levels)


def in_reward_units(levels: Any, loss: Loss, scale: RewardScale) -> Any:
    """Returns what these levels add to a usual reward."""
    return levels if loss.has_units else loss.expected(scale.origin + levels) - loss.expected(scale.origin)
