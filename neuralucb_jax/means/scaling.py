"""Standardises features and rewards from the past alone, unmoved by a few wild values."""

import functools
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.loops import scan
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import compensated_add


@saved_as(
    weight="weight",
    mean="mean",
    variance="variance",
    nonzero="nonzero",
    low="low",
    high="high",
    held_low="held_low",
    held_high="held_high",
    residues="residues",
)
class Moments(struct.PyTreeNode):
    """Running statistics of each feature, and of the reward in the last column."""

    weight: Array
    mean: Array  # [columns]
    variance: Array
    nonzero: Array  # the share of values that are not 0
    low: Array  # the range of the values in the moments
    high: Array
    held_low: Array  # [held, columns], the most extreme first
    held_high: Array
    residues: Array  # [4, columns], of the compensated sums of the weight, the mean, the variance and `nonzero`

    @classmethod
    def create(cls, num_columns: int, dtype: jnp.dtype) -> Self:
        """Returns the moments of no data."""

        def full(value: float, *rows: int) -> Array:
            return jnp.full((*rows, num_columns), value, dtype)

        none = float(jnp.finfo(dtype).max)  # stands for no value yet, and keeps the state finite
        return cls(
            jnp.zeros((), dtype),
            full(0),
            full(0),
            full(0),
            full(none),
            full(-none),
            full(none, tuning.HELD_OUT),
            full(-none, tuning.HELD_OUT),
            full(0, 4),
        )

    def add(self, contexts: Array, rewards: Array, valid: Array, discount: AnyDiscount) -> Self:
        """Takes in the `valid` rows, in order."""

        def hold(held: Array, x: Array) -> tuple[Array, Array]:
            """Keeps the largest, and lets go of the smallest. That is no value while there is room."""
            kept = []
            for old in held:
                kept.append(jnp.maximum(old, x))
                x = jnp.minimum(old, x)
            return jnp.stack(kept), x

        def step(m: Self, row: tuple[Array, Array]) -> tuple[Self, None]:
            (values, counts), none = row, jnp.finfo(rewards.dtype).max
            high, x = hold(m.held_high, jnp.where(counts, values, -none))
            low, x = hold(-m.held_low, jnp.where(x > -none, -x, -none))
            released = x[0] > -none
            x = jnp.where(released, -x, m.mean)
            growth = jnp.where(released, m.weight * (discount.weight(1) - 1) + 1, 0)
            share, gap = jnp.where(released, 1 / (m.weight + growth), 0), x - m.mean
            steps = growth, share * gap, share * ((1 - share) * gap**2 - m.variance), share * ((x != 0) - m.nonzero)
            totals = jnp.broadcast_arrays(m.weight, m.mean, m.variance, m.nonzero)
            (weight, mean, variance, nonzero), residues = compensated_add(
                jnp.stack(totals), m.residues, jnp.stack(jnp.broadcast_arrays(*steps))
            )
            return m.replace(
                weight=weight[0],
                mean=mean,
                variance=jnp.maximum(variance, 0),
                nonzero=nonzero,
                residues=residues,
                low=jnp.where(released, jnp.minimum(m.low, x), m.low),
                high=jnp.where(released, jnp.maximum(m.high, x), m.high),
                held_low=-low,
                held_high=high,
            ), None

        rows = jnp.concatenate([contexts.reshape(len(contexts), -1), rewards[:, None]], axis=1)
        return scan(step, self, (rows, valid))[0]

    @property
    def best_reward_recurs(self) -> Array:
        """Says whether the highest reward was seen more than once, as a ceiling is. One wild value is overlooked."""
        second = self.held_high[1, -1]
        return (second == self.held_high[0, -1]) | (second == self.high[-1])


def _ramp(x: Array, start: float, end: float) -> Array:
    return jnp.clip((x - start) / (end - start), 0, 1)


def _typical_excursion(m: Moments) -> Array:
    """Returns how far each column goes when it leaves its resting value, or 0 if it has none or a long tail.

    One-hot columns and pixels rest at an end of their range, and an arm's own block of features rests at 0. A z-score
    would blow up the rarest of these the most.
    """
    tiny, width = jnp.finfo(m.mean.dtype).tiny, jnp.where(m.high > m.low, m.high - m.low, 1)
    from_end = jnp.minimum(m.variance / jnp.maximum(jnp.minimum(m.mean - m.low, m.high - m.mean), tiny), width)
    from_zero = jnp.where((m.low < 0) & (m.high > 0), jnp.sqrt(m.variance / jnp.maximum(m.nonzero, tiny)), 0)
    # A typical departure that is a small part of the range shows a long tail. Ramps, so that no scale jumps.
    is_flag_like, is_block_like = (
        _ramp(from_end / width, *tuning.FLAG_RAMP),
        _ramp(from_zero / width, *tuning.SPARSE_RAMP),
    )
    crowding = tuning.FLAG_SCALE * min(len(width) / tuning.WIDE_CONTEXT, 1) ** 0.5
    return jnp.maximum(crowding * from_end * is_flag_like, from_zero * is_block_like)


@saved_as(
    is_fitted="is_fitted",
    center="center",
    scale="scale",
    reward_range="reward_range",
    peak_reward_scale="peak_reward_scale",
    optimism="optimism",
)
class Scaler(struct.PyTreeNode):
    """The map from raw to standard values. It is refitted at trainings only, so that θ and it change together."""

    is_fitted: Array
    center: Array  # [columns], with the reward last
    scale: Array  # [columns], 0 where nothing has varied yet
    reward_range: Array  # [2], to which targets are clipped
    peak_reward_scale: Array
    optimism: Array  # γ without a radius, in the reward's units

    @classmethod
    def create(cls, num_columns: int, dtype: jnp.dtype) -> Self:
        """Returns the scaler for the rounds before the first training."""
        zeros = functools.partial(jnp.zeros, dtype=dtype)
        return cls(jnp.bool(False), zeros(num_columns), zeros(num_columns), zeros(2), zeros(()), jnp.ones((), dtype))

    def refit(self, m: Moments, count: Array, kept: Array | float) -> Self:
        """Follows the moments of `count` observations. `kept` is the share of the peak that a discount leaves."""
        seen = jnp.concatenate([m.held_low, m.held_high, m.low[None], m.high[None]])
        is_value = jnp.abs(seen) < jnp.finfo(seen.dtype).max
        least = jnp.min(seen, axis=0, where=is_value, initial=jnp.inf)
        most = jnp.max(seen, axis=0, where=is_value, initial=-jnp.inf)
        varies, span = (m.high > m.low) & (m.variance > 0), jnp.maximum(most - least, 0)
        center = jnp.where(m.weight > 0, m.mean, jnp.where(most >= least, least + span / 2, 0))
        spread = jnp.sqrt(m.variance)
        scale = jnp.where(varies, jnp.maximum(spread, _typical_excursion(m)).at[-1].set(spread[-1]), span)
        # A held reward counts as somewhat more than any other. Once it recurs, it counts in full.
        margin = m.high[-1] - m.low[-1]
        trusted = jnp.stack([m.low[-1] - margin, m.high[-1] + margin])
        fitted = self.replace(
            is_fitted=jnp.bool(True),
            center=center,
            scale=scale,
            reward_range=jnp.where(varies[-1], trusted, center[-1] + jnp.stack([-span[-1], span[-1]])),
            peak_reward_scale=jnp.maximum(kept * self.peak_reward_scale, jnp.where(varies[-1], spread[-1], 0)),
        )
        return fitted.replace(optimism=fitted.optimism_for(m, count, best_reward=most[-1]))

    def optimism_for(self, m: Moments, count: Array, best_reward: Array) -> Array:
        """Returns γ for an agent without a radius."""
        # Rewards without a ceiling may hide far larger ones, so their spread so far is distrusted, less as it lasts.
        # The peak stands in for it, because the spread collapses once the agent settles on an arm.
        allowance = 1 + tuning.DISTRUST / (1 + count / tuning.DISTRUST_ROWS)
        unit = jnp.maximum(self.reward_scale, self.peak_reward_scale)
        # A held reward far above the others may be a mistake or a discovery. It earns a bounded second look.
        surprise = (best_reward - self.center[-1]) / tuning.OUTLIER_SPREADS
        open_ended = allowance * jnp.clip(surprise, unit, tuning.OUTLIER_BOOST * unit)
        growth = jnp.sqrt(1 + jnp.log1p(count / tuning.GROWTH_ROWS))
        return growth * jnp.where(m.best_reward_recurs, self.reward_scale, open_ended)

    @property
    def reward_scale(self) -> Array:
        """The unit of the targets. While all rewards are equal, any unit gives the same choices."""
        return jnp.where(self.scale[-1] > 0, self.scale[-1], jnp.maximum(jnp.abs(self.center[-1]), 1))

    @property
    def slopes(self) -> Array:
        """[columns], what a fitted scaler multiplies each centred column by."""
        return jnp.append(_feature_slopes(self.scale[:-1]), 1 / self.reward_scale)

    def features(self, contexts: Array) -> Array:
        """Standardises `contexts` [rows, ...]. Before the first fit, each row is scaled by its own largest entry."""
        rows = contexts.reshape(len(contexts), -1)
        own = jnp.max(jnp.abs(rows), axis=1, keepdims=True)
        return self._standard(rows, jnp.where(self.is_fitted, self.scale[:-1], own)).reshape(contexts.shape)

    def fitted_features(self, contexts: Array) -> Array:
        """Does `features` for a scaler that is known to be fitted."""
        return self._standard(contexts.reshape(len(contexts), -1), self.scale[:-1]).reshape(contexts.shape)

    def targets(self, rewards: Array) -> Array:
        """Standardises rewards."""
        return (jnp.clip(rewards, *self.reward_range) - self.center[-1]) / self.reward_scale

    def rewards(self, outputs: Array) -> Array:
        """Takes the network's outputs back to the reward's units."""
        return self.center[-1] + self.reward_scale * outputs

    def _standard(self, rows: Array, scale: Array) -> Array:
        return jnp.clip((rows - self.center[:-1]) * _feature_slopes(scale), -tuning.CLIP, tuning.CLIP)


def _feature_slopes(scale: Array) -> Array:
    return jnp.where(scale > sizes.LEAST_SCALE, (1 + scale.shape[-1] / tuning.WIDE_CONTEXT) ** -0.5 / scale, 0)
