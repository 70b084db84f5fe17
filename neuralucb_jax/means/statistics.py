"""Describes each column of the newest rows in a replay buffer, unmoved by up to 1% of wild values (outliers)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.loops import batch_max, fori_loop
from neuralucb_jax.contexts.structure import numbers_by_part
from neuralucb_jax.means.replay import Replay


class Columns(NamedTuple):
    """Statistics of the values that are not wild. Each is [columns]: the features, and then the reward."""

    mean: Array
    variance: Array
    nonzero: Array  # the share of values that are not 0
    low: Array
    high: Array
    reach: Array  # the distance from the median that too many values have reached for them to be outliers


def horizon(replay: Replay, discount: AnyDiscount) -> Array:
    """Returns how many of the newest rows are described: the recent ones that the discount has not faded away."""
    recent = jnp.clip(replay.stored, 1, replay.recent)
    weight = discount.total(recent.astype(replay.rows.rewards.dtype))
    return jnp.minimum(recent, (tuning.HORIZON * weight).astype(jnp.int32))


def spread_over(count: Array, size: int) -> Array:
    """Returns `size` ages that are evenly spread over the newest `count` rows."""
    (step, rest), index = divmod(count, size), jnp.arange(size, dtype=count.dtype)
    return index * step + index * rest // size  # index · count could overflow


def describe(replay: Replay, discount: AnyDiscount, reach: Array) -> Columns:
    """Returns the statistics, given the `reach` that they had last time."""
    count, size = horizon(replay, discount), min(sizes.ROWS_DESCRIBED, replay.recent)
    middle = jnp.sort(_table(replay, spread_over(count, sizes.ROWS_IN_MEDIAN)), axis=0)[sizes.ROWS_IN_MEDIAN // 2]

    # A sample of the features is enough, but a rare reward matters too much to be missed.
    sample = _table(replay, spread_over(jnp.maximum(count, size), size))[:, :-1]
    rewards = replay.take(jnp.arange(replay.recent)).rewards[:, None]
    features = _limit(jnp.abs(sample - middle[:-1]), jnp.minimum(count, size), reach[:-1], is_eager=False)
    limit, reach = map(jnp.append, features, _limit(jnp.abs(rewards - middle[-1]), count, reach[-1:], is_eager=True))
    unit = jnp.where(reach > sizes.LEAST_SCALE, reach, 1)  # in which the sums of squares cannot overflow

    def add(piece: Array, totals: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ages = piece * size + jnp.arange(size)
        values = _table(replay, ages)
        counts = (ages < count)[:, None] & (jnp.abs(values - middle) <= limit)
        weights = counts * jnp.reshape(discount.weight(ages), (-1, 1)).astype(values.dtype)
        values = jnp.where(counts, values, middle)
        gaps = (values - middle) / unit
        sums = jnp.stack([jnp.sum(weights * x, axis=0) for x in (1, gaps, gaps**2, values != 0)])
        return totals[0] + sums, jnp.minimum(totals[1], values.min(axis=0)), jnp.maximum(totals[2], values.max(axis=0))

    start = jnp.zeros((4, len(middle)), middle.dtype), middle, middle
    sums, low, high = fori_loop(batch_max(-(-count // size)), add, start, most=-(-replay.recent // size))
    shift, square, nonzero = sums[1:] / jnp.maximum(sums[0], sizes.LEAST_SCALE)
    variance = jnp.nan_to_num(unit**2 * jnp.maximum(square - shift**2, 0))
    return Columns(middle + unit * shift, variance, nonzero, low, high, jnp.minimum(reach, high - low))


def two_valuedness(replay: Replay, count: Array, low: Array, high: Array) -> Array:
    """Says, from 0 to 1, how nearly some arm's newest `count` rewards lie at both `low` and `high`, as clicks do.

    That is the share of the largest variance that their mean allows, by the Bhatia–Davis inequality.
    """
    ages = jnp.arange(replay.recent)
    _, arms, rewards, _ = replay.take(ages)
    counts = (ages < count) & (rewards >= low) & (rewards <= high)
    x = jnp.where(counts, (rewards - low) / jnp.maximum(high - low, sizes.LEAST_SCALE), 0)
    sums = jax.ops.segment_sum(jnp.stack([counts, x, x**2], axis=1), arms % sizes.ARM_GROUPS, sizes.ARM_GROUPS)
    mean, square = sums[:, 1:].T / jnp.maximum(sums[:, 0], 1)
    return jnp.clip(jnp.max((square - mean**2) / jnp.maximum(mean * (1 - mean), tuning.LEAST_RATE)), 0, 1)


def _table(replay: Replay, ages: Array) -> Array:
    rows = replay.take(ages)
    return jnp.concatenate([*(numbers for numbers, _ in numbers_by_part(rows.contexts)), rows.rewards[:, None]], axis=1)


def _limit(distances: Array, count: Array, reach: Array, is_eager: bool) -> tuple[Array, Array]:
    """Returns the distance from the median beyond which a value is wild, and the new reach.

    Only the first `count` of the `distances` [rows, columns] are read. A value is wild if a wide gap parts it from the
    reach. A column that hardly ever leaves its median, such as rare clicks, reaches as far as its smallest departure.

    The reach lasts, so it moves out only for twice as many values as may be wild. A limit that `is_eager` does not
    wait for that.
    """

    def most_wild(rows: Any) -> Any:
        return tuning.WILD_FEW + tuning.WILD_SHARE * rows

    distances = jnp.where(jnp.arange(len(distances))[:, None] < count, distances, 0)
    largest = jax.lax.top_k(distances.T, min(int(2 * most_wild(len(distances))) + 1, len(distances)))[0]
    ranks = (most_wild(count) * jnp.array([1, 2])).astype(jnp.int32)
    likely, reach = jnp.maximum(reach, largest.at[:, ranks].get(mode="fill", fill_value=0).T)
    start = likely if is_eager else reach
    least = jnp.min(distances, axis=0, where=distances > 0, initial=jnp.inf)
    bridged = tuning.WILD_GAP * jnp.where(start > 0, start, least)
    furthest = jnp.max(distances, axis=0, where=distances <= bridged, initial=0)
    return jnp.maximum(bridged, tuning.WILD_GAP * furthest), reach
