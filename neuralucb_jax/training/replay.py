"""The replay buffer: the newest rows, and a weighted sample of the older ones."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import batch_max, fori_loop, repeat
from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.settings import Settings
from neuralucb_jax._core.trees import num_bytes, put, take, tree_where
from neuralucb_jax.contexts.structure import Structure, cast_numbers

T = TypeVar("T")


@saved_as(contexts="contexts", arms="arms", rewards="rewards", folds="folds")
class Rows(NamedTuple):
    """Observations, as they were given."""

    contexts: Any  # [rows, ...] in each leaf, the played arm's
    arms: Array  # [rows]
    rewards: Array  # [rows]
    folds: Any = None  # [rows], 0 or 1, where embeddings are cross-fitted

    def heads(self, num_heads: int) -> Array:
        """Returns the output [rows, 1] that predicts each: its arm's own, or the one that all arms share."""
        return self.arms[:, None] * (num_heads > 1)


@saved_as(rows="rows", weights="weights", count="count", stored="stored")
class Replay(struct.PyTreeNode):
    """A ring in which the i-th observation enters slot i modulo the size. The newest row has the age 0.

    Its newest `recent` rows are simply the newest observations. Any slots beyond hold the sample that `Memory` keeps.
    """

    rows: Rows
    weights: Any  # [size], how many observations each row stands for, or None if all rows are recent
    count: Array  # of the rows added, less any whole laps of the ring that were taken off to keep it from overflowing
    stored: Array  # how many of the newest slots are in use
    recent: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, recent: int, context: Structure, has_sample: bool = False, has_folds: bool = False) -> Self:
        """Returns an empty buffer. A sample takes three quarters as many slots again."""
        size, dtype = recent + has_sample * (3 * recent // 4), context.dtype
        problem = f"The replay buffer needs {{size}} for buffer_size={recent:,}"
        check_fits(size * num_bytes(jax.eval_shape(context.stored_zeros)), problem, "Use a smaller buffer_size.")
        folds = jnp.zeros(size, jnp.int32) if has_folds else None
        rows = Rows(context.stored_zeros(size), jnp.zeros(size, jnp.int32), jnp.zeros(size, dtype), folds)
        return cls(rows, jnp.zeros(size, dtype) if size > recent else None, jnp.int32(0), jnp.int32(0), recent)

    @property
    def size(self) -> int:
        """The number of slots."""
        return len(self.rows.rewards)

    def add(self, row: Rows, valid: Array) -> Self:
        """Writes one row over the oldest if it is `valid`, and draws its fold."""
        if self.rows.folds is not None:
            row = row._replace(folds=fold_of(self.count[None]))
        slot, whole = jax.lax.rem(self.count, jnp.int32(self.size)), (self.rows, self.weights)
        row = jax.tree.map(lambda new, old: new.astype(old.dtype), row, self.rows)
        new = row, None if self.weights is None else jnp.ones_like(row.rewards)
        rows, weights = put(whole, slot, tree_where(valid, new, take(whole, slot, keepdims=True)))
        count, laps = self.count + valid, max(2**30 // self.size, 1) * self.size
        count, stored = jnp.where(count - laps >= self.size, count - laps, count), self.stored + valid
        return self.replace(rows=rows, weights=weights, count=count, stored=jnp.minimum(stored, self.size))

    def take(self, ages: Array) -> Rows:
        """Reads rows by age, with their numbers in the dtype to work in."""
        rows = jax.tree.map(lambda x: _read(x, self.slots(ages)), self.rows)
        return rows._replace(contexts=cast_numbers(rows.contexts, rows.rewards.dtype))

    def importance(self, ages: Array) -> Array:
        """Returns how many observations the rows of these ages stand for."""
        if self.weights is None:
            return jnp.ones(ages.shape, self.rows.rewards.dtype)
        return _read(self.weights, self.slots(ages))

    def num_rows(self, rate: Any) -> Array:
        """Returns n, the number of stored rows after a discount, or 1 if there are none."""
        return discount.total(rate, jnp.maximum(self.stored, 1).astype(self.rows.rewards.dtype))

    def horizon(self, rate: Any) -> Array:
        """Returns how many of the newest rows a discount has not yet faded away."""
        return jnp.minimum(self.stored, (sizes.HORIZON * self.num_rows(rate)).astype(jnp.int32))

    def draw(self, uniform: Array, rate: Any) -> Array:
        """Turns `uniform` numbers into ages, each with a chance in proportion to what a discount leaves of it."""
        return jnp.clip(discount.quantile(rate, uniform, self.stored).astype(jnp.int32), 0, self.stored - 1)

    def reduce(self, step: Callable[[T, Rows, Array], T], value: T, rate: Any, count: Array | None = None) -> T:
        """Calls `step(value, rows, weights)` on each piece of the newest `count` rows, by default the horizon."""
        size, count = min(sizes.ROWS_IN_PIECE, self.size), self.horizon(rate) if count is None else count

        def piece(index: Array, value: T) -> T:
            ages = index * size + jnp.arange(size, dtype=jnp.int32)
            weights = jnp.where(ages < count, self.importance(ages) * discount.weight(rate, ages), 0)
            return step(value, self.take(ages), weights)

        return fori_loop(batch_max(-(-count // size)), piece, value)

    def with_arms(self, change: ArmChange) -> Self:
        """Renumbers the arms. A dropped arm's rows go, and the older rows close up."""
        slots, arms = self.slots(jnp.arange(self.size, dtype=jnp.int32)), change.renumbered(self.rows.arms)
        stays = (arms[slots] >= 0) & (jnp.arange(self.size) < self.stored)
        sources, stored = self.slots(jnp.argsort(~stays, stable=True))[slots], jnp.sum(stays, dtype=jnp.int32)
        rows = jax.tree.map(lambda x: x[sources], self.rows._replace(arms=jnp.maximum(arms, 0)))
        weights = jax.tree.map(lambda x: jnp.where(slots < stored, x[sources], 0), self.weights)
        return self.replace(rows=rows, weights=weights, stored=stored)

    def slots(self, ages: Array) -> Array:
        """Turns ages into slots, or slots into ages."""
        return (self.count - 1 - ages) % self.size


class Memory(Settings):
    """Keeps a weighted sample of the rows that are no longer recent.

    Args:
        kept: the share of its weight that a row keeps on each pass through the sample. Weights that grew for ever
            would only add variance. 0 keeps no sample.
        least_priority: added to the size of a standardised reward, which is its row's priority, so that the weight of
            a usual reward stays bounded.
    """

    kept: float = 0.8
    least_priority: float = 0.1

    def make_room(self, replay: Replay, standardise: Callable[[Array], Array], rate: Any) -> Replay:
        """Merges the oldest rows, which are the next to be overwritten, with those that have just ceased to be recent.

        One of two rows survives, with a chance in proportion to its weight times its priority. Its weight is divided
        by that chance, so any weighted sum over the buffer keeps its expectation.
        """
        if not (size := (replay.size - replay.recent) // 3):
            return replay

        def merge(_: Array, replay: Replay) -> Replay:
            index = np.arange(size, dtype=np.int32)
            ages: Any = np.stack([replay.size - 1 - index, replay.recent + index])
            slots, weights = replay.slots(ages), replay.importance(ages)
            weights = weights.at[0].multiply(self.kept * discount.weight(rate, ages[0] - ages[1]))
            masses = weights * (jnp.abs(standardise(_read(replay.rows.rewards, slots))) + self.least_priority)
            chances = masses / jnp.maximum(masses[0] + masses[1], sizes.LEAST_SCALE)
            oldest_wins = uniform_hash(replay.count * size + index) < chances[0]
            winners, weight, chance = (jnp.where(oldest_wins, x[0], x[1]) for x in (slots, weights, chances))
            weights = jnp.stack([jnp.zeros_like(weight), weight / jnp.maximum(chance, sizes.LEAST_SCALE)])
            rows = jax.tree.map(lambda x: x.at[slots[1]].set(_read(x, winners)), replay.rows)
            return replay.replace(rows=rows, weights=replay.weights.at[slots].set(weights))

        return repeat(replay.stored > replay.size - size, merge, replay)


def fold_of(counts: Array) -> Array:
    """Returns the fold, 0 or 1, of the rows that enter a buffer at these counts."""
    return (uniform_hash(~counts) < 0.5).astype(jnp.int32)


def uniform_hash(counts: Array) -> Array:
    """Hashes each count to a number from 0 to 1. A key for each would cost a CPU far more."""
    x = counts.astype(jnp.uint32)
    for _ in range(3):  # Fibonacci hashing, with the high bits folded back
        x = (x ^ (x >> 15)) * jnp.uint32(0x9E3779B9)
    return (x >> 8).astype(jnp.float32) / 2**24


def _read(array: Array, slots: Array) -> Array:
    return array.at[slots].get(mode="promise_in_bounds", wrap_negative_indices=False)
