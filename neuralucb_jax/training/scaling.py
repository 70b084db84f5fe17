"""The map from raw features and rewards to standard ones, which outliers do not move."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.settings import Settings
from neuralucb_jax._core.trees import tree_where
from neuralucb_jax.contexts.structure import Structure, map_numbers, numbers_by_part
from neuralucb_jax.training.losses import Loss
from neuralucb_jax.training.replay import Replay, Rows

CLIP = 4.0  # the largest standardised feature, so that an outlier cannot dominate a minibatch
FAR_SHIFT, FAR_GROWTH = 2.5, 8.0  # in a feature's former units. One that only rises starts √3 from its past mean
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples jitter a sample, so that it cannot fall in step with a pattern
NO_FLOOR = float(np.finfo(np.float32).min)  # finite, as every number in a state is


class RewardScale(NamedTuple):
    """The rewards' side of the scales. The defaults leave them as they are."""

    center: Any = 0.0
    spread: Any = 1.0  # their standard deviation, or any unit while they are all equal
    low: Any = -jnp.inf  # an outlier counts as `low` or `high`
    high: Any = jnp.inf
    origin: Any = 0.0  # the network's output f stands for the mean origin + unit · f
    unit: Any = 1.0
    floor: Any = -jnp.inf  # no mean is predicted below it, since no bonus could lift such an arm
    constancy: Any = 0.0  # the share of their variance that the arm alone explains, unless they are known to be bounded

    @property
    def has_varied(self) -> Any:
        """Says whether two rewards have differed."""
        return self.high > self.low

    def clipped(self, rewards: Array) -> Array:
        """Brings outliers near the other rewards."""
        return jnp.clip(rewards, self.low, self.high)


@saved_as(columns="columns", packed="rewards")
class Scales(struct.PyTreeNode):
    """They change only at a refit. A field is None where it is not needed."""

    columns: Any = None  # [3, features], each one's centre, what it is then multiplied by, and its variance after that
    packed: Any = None  # a `RewardScale` as one array, since a call from Python pays for each

    @classmethod
    def create(cls, context: Structure) -> Self:
        """Returns the scales before any data, under which every feature and every reward is 0."""
        nothing = RewardScale(low=0, high=0, floor=NO_FLOOR)
        return cls(jnp.zeros((3, context.size), context.dtype), jnp.array(nothing, context.dtype))

    @property
    def rewards(self) -> RewardScale:
        """The rewards' side."""
        return RewardScale() if self.packed is None else RewardScale(*self.packed)

    def only_measured(self) -> Self:
        """Returns scales that know the rewards' spread, but leave the features and the network's output as they are."""
        rewards = self.rewards._replace(origin=0, unit=1, floor=NO_FLOOR)
        return self.replace(columns=None, packed=jnp.array(rewards, self.packed.dtype))

    def in_units_of(self, other: Self, only_if: Array) -> Self:
        """Returns scales under which the network's inputs and outputs mean what they do under the `other`."""
        is_unit = np.isin(RewardScale._fields, ("origin", "unit"))
        columns = tree_where(only_if, other.columns, self.columns)
        return self.replace(columns=columns, packed=jnp.where(only_if & is_unit, other.packed, self.packed))

    def has_left(self, former: Self) -> Any:
        """Says whether some feature has moved or grown so far that the `former` scales would clip much of it."""
        if self.columns is None:
            return False
        (center, slope, variance), (old_center, old_slope, _) = self.columns, former.columns
        has_grown = (variance > 0) & (old_slope > FAR_GROWTH * slope)
        return jnp.any((jnp.abs(center - old_center) * old_slope > FAR_SHIFT) | has_grown)

    def without_extremes(self) -> Self:
        """Returns scales that predict alike, and from which no row's own value follows. They cannot learn."""
        if self.packed is None:
            return self
        scale = self.rewards
        step = 2 ** jnp.floor(jnp.log2(scale.spread / 16))
        floor = jnp.where(scale.floor > NO_FLOOR, jnp.floor(scale.floor / step) * step, NO_FLOOR)
        packed = jnp.array(scale._replace(low=0, high=0, floor=floor), self.packed.dtype)
        return self.replace(columns=None if self.columns is None else self.columns.at[2].set(0), packed=packed)

    def features(self, contexts: Any) -> Any:
        """Standardises the numbers in `contexts` [rows, ...]."""
        if self.columns is None:
            return contexts
        center, slope, _ = self.columns
        return map_numbers(lambda x, at: jnp.clip((x - center[at]) * slope[at], -CLIP, CLIP), contexts)


class Scaling(Settings):
    """Fits the scales to the recent rows.

    Args:
        outliers: the share of a column's values that may be outliers.
        few: a number of values that may be outliers besides, however few rows there are.
        gap: an outlier is this many times further from the median than any other value, so a long tail is none.
        margin: a reward that is an outlier counts as this many ranges beyond the others. A real jackpot is
            therefore pursued, and counts in full once it is common.
        excursion: a column that rests at one end of its range, as a flag or a pixel does, has at least this share of
            its typical departure as its unit. Its standard deviation would blow up the rarest columns the most.
        novelty: a column that has never varied counts a step of the finest unit among the others as this many.
        wide: beyond this many columns all are shrunk, since an optimiser's step moves all their weights at once.
    """

    outliers: float = 0.025
    few: float = 1.5
    gap: float = 10.0
    margin: float = 1.5
    excursion: float = 0.8
    novelty: float = 4.0
    wide: float = 100.0

    def fit(self, replay: Replay, rate: Any, loss: Loss, level: Any = None, is_chosen: Any = False) -> Scales:
        """Returns the scales of the recent rows, under a discount `rate`.

        Given the present `level`, each reward counts less its own. `is_chosen` marks the columns that describe an arm.
        One of those rests where the agent has left it, and so is no flag.
        """
        count, level = jnp.clip(replay.horizon(rate), 1, replay.recent), level if loss.has_units else None
        total, mean, variance, low, high, constancy = self._moments(replay, count, rate, level)
        spread, from_end = jnp.sqrt(variance), jnp.maximum(jnp.minimum(mean - low, high - mean), sizes.LEAST_SCALE)
        departure = jnp.where(is_chosen, 0, jnp.minimum(variance / from_end, high - low)[:-1])
        scale = jnp.maximum(spread[:-1], self.excursion * departure)
        # A column that has never varied takes a share of the least unit, so a context that is new in it stands out.
        units = jnp.where(scale > sizes.LEAST_SCALE, scale, jnp.abs(mean[:-1]))
        least = jnp.min(units, where=units > sizes.LEAST_SCALE, initial=jnp.inf)
        unvaried = jnp.maximum(jnp.where(jnp.isfinite(least), least, 1), jnp.abs(mean[:-1])) / self.novelty
        scale = jnp.where(scale > sizes.LEAST_SCALE, scale, unvaried)
        slope = jax.lax.rsqrt(1 + len(scale) / jnp.asarray(self.wide)) / scale

        center, has_varied = mean[-1], (spread[-1] > 0) & (high[-1] > low[-1])
        unit, margin = jnp.where(has_varied, spread[-1], jnp.maximum(jnp.abs(center), 1)), self.margin * (high - low)
        if loss.has_units:
            now, ends = 0 if level is None else level, (low[-1] - margin[-1], high[-1] + margin[-1])
            floor = jnp.where(has_varied, low[-1] - now, NO_FLOOR)
            rewards = RewardScale(center - now, unit, *ends, center - now, unit, floor, constancy)
        else:  # rewards from 0 to 1 have no outliers, and a logit has no unit
            odds = (total[-1] * center + 1) / (total[-1] * jnp.abs(1 - center) + 1)
            ends = jnp.where(has_varied, 0, center), jnp.where(has_varied, 1, center)
            rewards = RewardScale(center, unit, *ends, jnp.log(odds), 1, NO_FLOOR)
        return Scales(
            jnp.stack([mean[:-1], slope, (slope * spread[:-1]) ** 2]).astype(mean.dtype), jnp.array(rewards, mean.dtype)
        )

    def _moments(self, replay: Replay, count: Array, rate: Any, level: Any) -> tuple[Array, ...]:
        """Returns each column's weight, mean, variance, least and greatest value, and the rewards' constancy."""
        median, limit = self._limits(replay, count)
        unit = jnp.where(jnp.isfinite(limit) & (limit > sizes.LEAST_SCALE), limit, 1)  # so no square overflows
        heavy = (self.few + self.outliers * count) * jnp.maximum(replay.mean_weight, 1)  # too many rows to be outliers

        def add(totals: Any, rows: Rows, weights: Array) -> Any:
            values = _table(rows)
            is_usual = (jnp.abs(values - median) <= limit) | (weights[:, None] > heavy)
            weights = jnp.where(is_usual, weights[:, None], 0)
            values = jnp.where(weights > 0, values, median)
            moved = 0 if level is None else (np.arange(len(unit)) == len(unit) - 1) * (level - rows.levels[:, None])
            gaps = (values - median + moved) / unit
            sums = tuple(total + jnp.sum(weights * gaps**power, axis=0) for power, total in enumerate(totals[0]))
            by_arm = (
                totals[1]
                .at[rows.arms % sizes.ARM_GROUPS]
                .add(weights[:, -1:] * jnp.where(np.arange(2), gaps[:, -1:], 1))
            )
            return sums, by_arm, jnp.minimum(totals[2], values.min(0)), jnp.maximum(totals[3], values.max(0))

        start = (jnp.zeros_like(median),) * 3, jnp.zeros((sizes.ARM_GROUPS, 2), median.dtype), median, median
        sums, by_arm, low, high = replay.reduce(add, start, rate, count)
        shift, square = (total / jnp.maximum(sums[0], sizes.LEAST_SCALE) for total in sums[1:])
        variance, (plays, paid) = jnp.nan_to_num(jnp.maximum(square - shift**2, 0)), by_arm.T
        between = plays @ (paid / jnp.maximum(plays, sizes.LEAST_SCALE) - shift[-1]) ** 2
        constancy = jnp.minimum(between / jnp.maximum(sums[0][-1] * variance[-1], sizes.LEAST_SCALE), 1)
        return sums[0], median + unit * shift, jnp.nan_to_num(variance * unit * unit), low, high, constancy

    def _limits(self, replay: Replay, count: Array) -> tuple[Array, Array]:
        """Returns each column's rough median, and the distance from it beyond which a value is an outlier."""
        size = min(sizes.ROWS_SAMPLED, replay.recent)
        index, used = np.arange(size, dtype=np.int32), jnp.minimum(count, size)
        ages = ((index + index * GOLDEN_RATIO % 1).astype("f") * jnp.maximum(count / size, 1)).astype(jnp.int32)
        sample, middle = _table(replay.take(jnp.minimum(ages, count - 1))), sizes.ROWS_IN_MEDIAN // 2
        median = jnp.sort(sample[jnp.arange(sizes.ROWS_IN_MEDIAN) * used // sizes.ROWS_IN_MEDIAN], axis=0)[middle]
        distances = jnp.where((index < count)[:, None], jnp.abs(sample - median), 0).T
        largest = jax.lax.top_k(distances, min(size, sizes.MOST_OUTLIERS))[0]
        usual = largest[:, jnp.asarray(self.few + self.outliers * used).astype(jnp.int32)]
        # A column that hardly ever leaves its median, such as rare clicks, reaches as far as its smallest departure.
        usual = jnp.maximum(usual, jnp.min(largest, axis=1, where=largest > 0, initial=jnp.inf))
        furthest = jnp.max(largest, axis=1, where=largest <= self.gap * usual[:, None], initial=0)
        return median, self.gap * jnp.maximum(usual, furthest)


def _table(rows: Rows) -> Array:
    return jnp.concatenate([*(numbers for numbers, _ in numbers_by_part(rows.contexts)), rows.rewards[:, None]], axis=1)
