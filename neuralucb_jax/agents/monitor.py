"""What every agent notes about its rounds, beside what it learns. A batch leaves the notes that its rows would."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.discount import Discount
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.means.base import Rows
from neuralucb_jax.means.replay import Replay


@saved_as(replay="replay", plays="plays", moments="moments")
class Monitor(struct.PyTreeNode):
    """It is all zeros before any data."""

    replay: Replay  # the newest rows. Each context is paired with what each trained model predicted for it
    plays: Any  # [arms], or None without `num_arms`
    moments: Array  # [3], the recent rewards' total weight, mean and variance

    @classmethod
    def create(cls, context: Structure, num_arms: int | None, num_trained: int) -> Self:
        """Returns the notes before any data."""
        forecasts = tuple(jax.ShapeDtypeStruct((1,), context.dtype) for _ in range(num_trained))
        paired = Structure.of((jax.eval_shape(lambda: context.zeros(1)), forecasts), context.dtype)
        plays = jnp.zeros(num_arms, jnp.int32) if num_arms else None
        return cls(Replay.create(sizes.ROWS_MONITORED, paired), plays, jnp.zeros(3, context.dtype))

    def add(self, rows: Rows, forecasts: tuple[Array, ...], valid: Array) -> Self:
        """Takes note of the `valid` rows."""
        plays = self.plays
        if plays is not None:
            plays = jax.vmap(saturating_add)(plays, valid & (rows.arms == jnp.arange(len(plays))[:, None]))
        arms = rows.arms * (plays is not None)  # without `num_arms`, an arm's index means nothing in later rounds
        replay = self.replay.add(Rows((rows.contexts, forecasts), arms, rows.rewards), valid)
        return self.replace(replay=replay, plays=plays, moments=moments_with(self.moments, rows.rewards, valid))

    def with_arms(self, change: ArmChange) -> Self:
        """Renumbers the arms."""
        return self.replace(replay=self.replay.with_arms(change), plays=change.along(self.plays, 0, change.after, 0))


def moments_with(moments: Array, rewards: Array, valid: Array) -> Array:
    """Takes the `valid` rewards into a monitor's moments."""
    (total, mean, variance), fading = moments, Discount(jnp.asarray(1 - 1 / tuning.SCALE_ROWS, moments.dtype))
    weights = jnp.where(valid, fading.weight(jnp.sum(valid) - jnp.cumsum(valid)), 0)
    total = fading.weight(jnp.sum(valid)) * total + jnp.sum(weights)
    shares, deviations = weights / jnp.maximum(total, 1), jnp.where(valid, rewards - mean, 0)
    shift = jnp.sum(shares * deviations)
    variance = jnp.abs(1 - jnp.sum(shares)) * (variance + shift**2) + jnp.sum(shares * (deviations - shift) ** 2)
    return jnp.stack([total, mean + shift, variance])


def scale_of(moments: Array) -> Array:
    """Returns the rewards' standard deviation, or 0 if that may be rounding alone."""
    _, mean, variance = moments
    varies = variance > (sizes.LEAST_SCALE_ROUNDINGS * jnp.finfo(mean.dtype).eps * mean) ** 2
    return jnp.where(varies, jnp.sqrt(jnp.where(varies, variance, 1)), 0)
