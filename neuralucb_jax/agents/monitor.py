"""What every agent notes about its rounds, beside what it learns: running means, and no rows."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import vector

ERROR_ROWS, SCALE_ROWS = 128, 5_000  # in which a row's weight in `errors` and in `moments` fades by a factor of e


@saved_as(errors="errors", moments="moments", plays="plays")
class Monitor(struct.PyTreeNode):
    """It is all zeros before any data."""

    errors: Array  # [4], the total weight, and the means of e², of e²/(1 + gᵀZ⁻¹g) and of e's being within its interval
    moments: Array  # [3], the rewards' total weight, mean and variance
    plays: Any  # [arms], or None without `num_arms`

    @classmethod
    def create(cls, num_arms: int | None, dtype: Any) -> Self:
        """Returns the notes before any data."""
        return cls(jnp.zeros(4, dtype), jnp.zeros(3, dtype), jnp.zeros(num_arms, jnp.int32) if num_arms else None)

    def add(self, arm: Array, reward: Array, expected: Array, uncertainty: Array, valid: Array) -> Self:
        """Takes note of a `valid` reward, and of what was predicted for it."""
        square = jnp.minimum((reward - expected) ** 2, jnp.finfo(reward.dtype).max / sizes.OVERFLOW_MARGIN)
        noise, total = square / (1 + uncertainty**2), (1 - 1 / ERROR_ROWS) * self.errors[0] + 1
        is_within = noise <= tuning.INTERVAL_STDERRS**2 * self.errors[2]
        errors = self.errors + (vector(0, square, noise, is_within) - self.errors) / total
        errors = jnp.where(np.arange(4) == 0, total, errors)

        total, gap = (1 - 1 / SCALE_ROWS) * self.moments[0] + 1, reward - self.moments[1]
        moments = vector(total, self.moments[1] + gap / total, (1 - 1 / total) * (self.moments[2] + gap**2 / total))
        plays = self.plays
        if plays is not None:
            plays += valid & (jnp.arange(len(plays)) == arm) & (plays < jnp.iinfo(plays.dtype).max)
        return self.replace(
            errors=jnp.where(valid & jnp.isfinite(noise), errors, self.errors),
            moments=jnp.where(valid, moments, self.moments),
            plays=plays,
        )

    @property
    def reward_scale(self) -> Array:
        """The rewards' standard deviation, or 0 if that may be rounding alone."""
        _, mean, variance = self.moments
        varies = variance > (sizes.LEAST_SCALE_ROUNDINGS * jnp.finfo(mean.dtype).eps * mean) ** 2
        return jnp.where(varies, jnp.sqrt(jnp.where(varies, variance, 1)), 0)

    def report(self) -> dict[str, Array]:
        """Returns its part of `Agent.diagnose`."""
        _, square, noise, coverage = jnp.where(self.errors[0] > 0, self.errors, jnp.nan)
        found = {"error": jnp.sqrt(square), "noise": jnp.sqrt(noise), "coverage": coverage}
        return found if self.plays is None else found | {"plays": self.plays}
