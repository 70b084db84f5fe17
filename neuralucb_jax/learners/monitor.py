"""What every agent notes about its rounds, beside what it learns: running means, and no rows."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import fading, sums_before
from neuralucb_jax._core.trees import vector
from neuralucb_jax.training.replay import Rows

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

    def add(self, rows: Rows, expected: Array, uncertainty: Array, valid: Array, weights: Any) -> Self:
        """Takes note of the `valid` rewards in turn, and of what was predicted for them. Each array is [rows]."""
        arms, rewards = rows.arms, rows.rewards
        squares = jnp.minimum((rewards - expected) ** 2, jnp.finfo(rewards.dtype).max / sizes.OVERFLOW_MARGIN)
        noise = squares / (1 + uncertainty**2)
        is_judged = valid & jnp.isfinite(noise)
        total, past, shares = _shares(self.errors[0], ERROR_ROWS, is_judged, weights)
        gaps = shares * jnp.where(is_judged, noise - self.errors[2], 0)
        before = self.errors[2]
        if len(valid) > 1:
            before += sums_before(gaps) / jnp.maximum(past + sums_before(shares), sizes.LEAST_SCALE)
        terms = vector(0, squares[:, None], noise[:, None], (noise <= tuning.INTERVAL_STDERRS**2 * before)[:, None])
        changes = jnp.where(is_judged[:, None], shares[:, None] * (terms - self.errors), 0)
        errors = jnp.where(np.arange(4) == 0, total, self.errors + jnp.sum(changes, axis=0))

        total, past, shares = _shares(self.moments[0], SCALE_ROWS, valid, weights)
        gaps = jnp.where(valid, rewards - self.moments[1], 0)
        shift = jnp.sum(shares * gaps)
        variance = past * (self.moments[2] + shift**2) + jnp.sum(shares * (gaps - shift) ** 2)
        plays = self.plays
        if plays is not None:
            counts = jnp.sum(valid & (np.arange(len(plays))[:, None] == arms), axis=1, dtype=plays.dtype)
            plays += jnp.minimum(counts, jnp.iinfo(plays.dtype).max - plays)
        return self.replace(errors=errors, moments=vector(total, self.moments[1] + shift, variance), plays=plays)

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


def _shares(total: Array, memory: int, valid: Array, weights: Any) -> tuple[Array, Array, Array]:
    """Returns the total weight after some rows, and the shares of it that the past and each row have."""
    kept, left = fading(jnp.where(valid, 1 - 1 / memory, 1).astype(total.dtype))
    past, left = kept * total, jnp.where(valid, left * weights, 0)
    total = past + jnp.sum(left)
    inverse = 1 / jnp.maximum(total, sizes.LEAST_SCALE)
    return total, past * inverse, left * inverse
