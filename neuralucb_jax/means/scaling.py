"""The map from raw features and rewards to standard ones."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import tree_where
from neuralucb_jax.contexts.structure import map_numbers, num_rows, numbers_by_part
from neuralucb_jax.means.replay import Replay
from neuralucb_jax.means.statistics import Columns, describe


@saved_as(is_fitted="is_fitted", center="center", scale="scale", low="low", high="high", reach="reach")
class Scaler(struct.PyTreeNode):
    """It is refitted at trainings only, so that θ and it change together. Its arrays are [columns], the reward last."""

    is_fitted: Array
    center: Array
    scale: Array  # 0 where nothing has varied yet
    low: Array  # the range of the values that were not wild
    high: Array
    reach: Array  # see `Columns`

    @classmethod
    def create(cls, num_columns: int, dtype: jnp.dtype) -> Self:
        """Returns the scaler for the rounds before the first training."""
        return cls(jnp.bool(False), *jnp.zeros((5, num_columns), dtype))

    def refit(self, replay: Replay, discount: AnyDiscount) -> Self:
        """Follows the newest rows. A column that has come to rest within its old range keeps its old map."""
        columns = describe(replay, discount, self.reach)
        spread = jnp.sqrt(columns.variance)
        scale = jnp.maximum(spread, _typical_excursion(columns)).at[-1].set(spread[-1])
        fitted = type(self)(self.is_fitted, columns.mean, scale, columns.low, columns.high, columns.reach)
        rests = (scale == 0) & (columns.low >= self.low) & (columns.high <= self.high)
        return tree_where(rests, self, fitted).replace(is_fitted=jnp.bool(True))

    @property
    def has_unit(self) -> Array:
        """Says whether the rewards have varied."""
        return self.scale[-1] > 0

    @property
    def reward_scale(self) -> Array:
        """The unit of the targets. While all rewards are equal, any unit gives the same choices."""
        return jnp.where(self.has_unit, self.scale[-1], jnp.maximum(jnp.abs(self.center[-1]), 1))

    @property
    def slopes(self) -> Array:
        """[columns], what a fitted scaler multiplies each centred column by."""
        return jnp.append(self._feature_slopes(self.scale[:-1]), 1 / self.reward_scale)

    def features(self, contexts: Any) -> Any:
        """Standardises the numbers in `contexts`. Before the first fit, each row is scaled by its own largest entry."""

        def standard(rows: Array, columns: slice) -> Array:
            own = jnp.max(jnp.abs(rows), axis=1, keepdims=True)
            return self._standard(rows, columns, jnp.where(self.is_fitted, self.scale[columns], own))

        return map_numbers(standard, contexts)

    def fitted_features(self, contexts: Any) -> Any:
        """Does `features` for a scaler that is known to be fitted."""
        return map_numbers(lambda rows, columns: self._standard(rows, columns, self.scale[columns]), contexts)

    def novelty(self, contexts: Any) -> Array:
        """Returns a factor [rows] for the widths, above 1 if a feature lies far outside its range.

        Standardising hides such a value, because it is clipped or its column has the slope 0.
        """
        spans = jnp.ones(num_rows(contexts), self.low.dtype)
        for rows, columns in numbers_by_part(contexts):
            low, high = self.low[columns], self.high[columns]
            outside = jnp.maximum(low - rows, rows - high) / jnp.maximum(high - low, sizes.LEAST_SCALE)
            spans = jnp.maximum(spans, jnp.max(outside, axis=1))
        return jnp.where(self.is_fitted, jnp.minimum(spans, tuning.NOVELTY), 1)

    def clipped(self, rewards: Array) -> Array:
        """Counts a wild reward as somewhat beyond any other. It is pursued, and counts in full once it is common."""
        margin = tuning.WILD_MARGIN * (self.high[-1] - self.low[-1])
        return jnp.clip(rewards, self.low[-1] - margin, self.high[-1] + margin)

    def targets(self, rewards: Array) -> Array:
        """Standardises rewards."""
        return (self.clipped(rewards) - self.center[-1]) / self.reward_scale

    def rewards(self, outputs: Array) -> Array:
        """Takes standard values back to the reward's units."""
        return self.center[-1] + self.reward_scale * outputs

    def _standard(self, rows: Array, columns: slice, scale: Array) -> Array:
        return jnp.clip((rows - self.center[columns]) * self._feature_slopes(scale), -tuning.CLIP, tuning.CLIP)

    def _feature_slopes(self, scale: Array) -> Array:
        num_features = self.scale.shape[-1] - 1
        return jnp.where(scale > sizes.LEAST_SCALE, (1 + num_features / tuning.WIDE_CONTEXT) ** -0.5 / scale, 0)


def _ramp(x: Array, start: float, end: float) -> Array:
    return jnp.clip((x - start) / (end - start), 0, 1)


def _typical_excursion(m: Columns) -> Array:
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
