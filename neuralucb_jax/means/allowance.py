"""The parts of γ that allow for what no error on the rewards so far can reveal: far larger rewards, and bad luck."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.means.replay import Replay
from neuralucb_jax.means.scaling import Scaler
from neuralucb_jax.means.statistics import horizon, two_valuedness


def growth(count: Array) -> Array:
    """Returns the factor by which γ has grown after `count` observations, so that an unlucky arm is tried again."""
    return jnp.sqrt(1 + jnp.log1p(count / tuning.GROWTH_ROWS))


def search(count: Array, unexplained: Array, num_heads: int, power: int) -> Array | float:
    """Returns the factor by which γ is raised while a large share of the rewards' variance is `unexplained`.

    An agent that has settled on an arm which pays alike everywhere explains nothing, and no error tells it that another
    arm pays more in some contexts. Arms that share one head learn from each other's plays, and need no such search.
    """
    if num_heads == 1:
        return 1.0
    # At first even an easy task is unexplained, and later the context may really say nothing.
    timing = count / (count + tuning.EARLY_ROWS) / (1 + count / tuning.SEARCH_ROWS)
    return 1 + tuning.SEARCH * (tuning.SEARCH_ARMS / num_heads) ** power * timing * jnp.minimum(unexplained, 1) ** 2


@saved_as(best="best", peak="peak", openness="openness", proven="proven")
class Allowance(struct.PyTreeNode):
    """What the rewards have shown of their range."""

    best: Array  # the highest reward, even if it is wild
    peak: Array  # their largest spread. The spread itself collapses once the agent settles on an arm
    openness: Array  # from 0 if they look bounded, as clicks do, to 1 if far larger ones may be hidden
    proven: Array  # the openness that they had when such rewards turned up, below which it does not fall

    @classmethod
    def create(cls, dtype: jnp.dtype) -> Self:
        """Returns the state before any data."""
        return cls(*jnp.array([-float(jnp.finfo(dtype).max), 0, 1, 0], dtype))

    def add(self, rewards: Array, valid: Array) -> Self:
        """Takes note of the `valid` rewards."""
        return self.replace(best=jnp.max(rewards, where=valid, initial=self.best))

    def refit(self, old: Scaler, new: Scaler, replay: Replay, discount: AnyDiscount, rows: Array) -> Self:
        """Follows a refit of the scaler, which came after this many `rows`."""
        spread = new.scale[-1]
        was_wild = old.scale[-1] > tuning.LARGEST_RESCALING * spread
        has_leapt = (self.peak > 0) & (spread > tuning.LEAP * self.peak)
        proven = jnp.where(has_leapt, self.openness, jnp.where(was_wild, 0, self.proven))
        bounded = two_valuedness(replay, horizon(replay, discount), new.low[-1], new.high[-1])
        # A bound that has shown itself still holds after its rows have left the buffer.
        most = jnp.where(was_wild | (replay.stored < tuning.EARLY_ROWS), 1, self.openness)
        return self.replace(
            peak=jnp.where(was_wild, spread, jnp.maximum(discount.weight(rows) * self.peak, spread)),
            openness=jnp.clip((1 - bounded) ** tuning.OPENNESS_POWER, proven, most),
            proven=proven,
        )

    def size(self, scaler: Scaler, count: Array) -> Array:
        """Returns the allowance after `count` observations, in the reward's units."""
        # A wild reward far above the others may be a mistake or a discovery. It earns a bounded second look.
        spread = jnp.maximum(self.peak, scaler.reward_scale)
        spread = jnp.clip(
            (self.best - scaler.center[-1]) / tuning.OUTLIER_SPREADS, spread, tuning.OUTLIER_BOOST * spread
        )
        return tuning.DISTRUST / (1 + count / tuning.EARLY_ROWS) * self.openness * spread
