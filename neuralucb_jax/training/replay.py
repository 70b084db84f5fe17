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
from neuralucb_jax._core.sums import sums_before
from neuralucb_jax._core.trees import num_bytes, put, take, tree_where
from neuralucb_jax.contexts.structure import Structure, cast_numbers

T = TypeVar("T")


@saved_as(contexts="contexts", arms="arms", rewards="rewards", folds="folds", levels="levels")
class Rows(NamedTuple):
    """Observations, as they were given."""

    contexts: Any  # [rows, ...] in each leaf, the played arm's
    arms: Array  # [rows]
    rewards: Array  # [rows]
    folds: Any = None  # [rows], 0 or 1, where embeddings are cross-fitted
    levels: Any = None  # [rows], the level that all arms shared at its time, where one is kept

    @property
    def offsets(self) -> Any:
        """What is added to the model's mean for each."""
        return 0.0 if self.levels is None else self.levels

    def heads(self, num_heads: int) -> Array:
        """Returns the output [rows, 1] that predicts each: its arm's own, or the one that all arms share."""
        return self.arms[:, None] * (num_heads > 1)


@saved_as(rows="rows", weights="weights", given="given", count="count", stored="stored")
class Replay(struct.PyTreeNode):
    """A ring in which the i-th observation enters slot i modulo the size. The newest row has the age 0.

    Its newest `recent` rows are simply the newest observations. Any slots beyond hold the sample that `Memory` keeps.
    """

    rows: Rows
    weights: Array  # [size], how many observations each row stands for
    given: Any  # [2], the means of w and of |w − 1|, for the weights w that the rows were given. None stands for 1
    count: Array  # of the rows added, less any whole laps of the ring that were taken off to keep it from overflowing
    stored: Array  # how many of the newest slots are in use
    recent: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, recent: int, context: Structure, has_sample: bool = False) -> Self:
        """Returns an empty buffer. A sample takes three quarters as many slots again."""
        size, dtype = recent + has_sample * (3 * recent // 4), context.dtype
        problem = f"The replay buffer needs {{size}} for buffer_size={recent:,}"
        check_fits(size * num_bytes(jax.eval_shape(context.stored_zeros)), problem, "Use a smaller buffer_size.")
        rows = Rows(context.stored_zeros(size), jnp.zeros(size, jnp.int32), jnp.zeros(size, dtype))
        return cls(rows, jnp.zeros(size, dtype), jnp.array([1, 0], dtype), jnp.int32(0), jnp.int32(0), recent)

    def with_folds(self) -> Self:
        """Returns an empty buffer that also draws each row's fold."""
        return self.replace(rows=self.rows._replace(folds=jnp.zeros(self.size, jnp.int32)))

    def with_levels(self) -> Self:
        """Returns an empty buffer that also keeps each row's level."""
        return self.replace(rows=self.rows._replace(levels=jnp.zeros_like(self.weights)))

    @property
    def size(self) -> int:
        """The number of slots."""
        return len(self.rows.rewards)

    @property
    def mean_weight(self) -> Any:
        """The mean of the weights with which the rows were added."""
        return 1.0 if self.given is None else jnp.maximum(self.given[0], sizes.LEAST_WEIGHT)

    def add(self, rows: Rows, valid: Array, weights: Any, rate: Any) -> Self:
        """Writes the `valid` rows over the oldest, and draws their folds. `weights` is [rows], or 1.0."""
        count, dtype = jnp.sum(valid, dtype=jnp.int32), self.weights.dtype
        ticks = self.count + sums_before(valid.astype(jnp.int32))
        rows = rows._replace(folds=None if self.rows.folds is None else fold_of(ticks))
        rows = self._with_stand_ins(rows, valid & (weights > 0)) if jnp.ndim(weights) else rows
        whole, slots = (self.rows, self.weights), jax.lax.rem(ticks, jnp.int32(self.size))
        new = jax.tree.map(lambda x, old: x.astype(old.dtype), (rows, weights * jnp.ones(len(valid), dtype)), whole)
        ages = self.count + count - 1 - ticks
        if len(valid) == 1:
            whole = put(whole, slots[0], tree_where(valid[0], new, take(whole, slots[0], keepdims=True)))
        else:
            slots = jnp.where(valid & (ages < self.size), slots, self.size)
            whole = jax.tree.map(lambda old, x: old.at[slots].set(x, mode="drop"), whole, new)
        laps, total = max(2**30 // self.size, 1) * self.size, self.count + count
        total = jnp.where(total - laps >= self.size, total - laps, total)
        self = self.replace(
            rows=whole[0], weights=whole[1], count=total, stored=jnp.minimum(self.stored + count, self.size)
        )
        if self.given is None:
            return self
        shares = jnp.where(valid, discount.weight(rate, ages), 0).astype(dtype)
        shares /= jnp.maximum(self.num_rows(rate), jnp.sum(shares))
        terms = jnp.where(valid[:, None], jnp.abs(new[1][:, None] - np.arange(2, dtype=dtype)), 0)
        given = jnp.maximum(1 - jnp.sum(shares), 0) * self.given + jnp.sum(shares[:, None] * terms, axis=0)
        return self.replace(given=jnp.where(given[1] + self.given[1] > 0, given, self.given))

    def _with_stand_ins(self, rows: Rows, counts: Array) -> Rows:
        """Gives a row of the weight 0 the values of one that `counts`, so that its own cannot reach the scales."""
        index, count = jnp.arange(len(counts), dtype=jnp.int32), jnp.sum(counts, dtype=jnp.int32)
        sources = jnp.where(counts, index, jnp.nonzero(counts, size=len(index))[0][index % jnp.maximum(count, 1)])
        older = self.take(index % jnp.maximum(self.stored, 1))
        return jax.tree.map(lambda new, old: jnp.where(count > 0, new[sources], old.astype(new.dtype)), rows, older)

    def take(self, ages: Array) -> Rows:
        """Reads rows by age, with their numbers in the dtype to work in."""
        rows = jax.tree.map(lambda x: _read(x, self.slots(ages)), self.rows)
        return rows._replace(contexts=cast_numbers(rows.contexts, rows.rewards.dtype))

    def importance(self, ages: Array) -> Array:
        """Returns how many observations the rows of these ages stand for."""
        return _read(self.weights, self.slots(ages))

    def num_rows(self, rate: Any) -> Array:
        """Returns n, the number of stored rows after a discount, or 1 if there are none."""
        return discount.total(rate, jnp.maximum(self.stored, 1).astype(self.rows.rewards.dtype))

    def num_rows_after(self, valid: Array, rate: Any) -> Array:
        """Returns what `num_rows` will be after each of some rows has been added."""
        stored = jnp.minimum(self.stored + sums_before(valid.astype(jnp.int32)) + valid, self.size)
        return self.replace(stored=stored).num_rows(rate)

    def total_weight(self, rate: Any) -> Array:
        """Returns how many rows of the weight 1 those n rows stand for."""
        return self.num_rows(rate) * self.mean_weight

    def horizon(self, rate: Any) -> Array:
        """Returns how many of the newest rows a discount has not yet faded away."""
        return jnp.minimum(self.stored, (sizes.HORIZON * self.num_rows(rate)).astype(jnp.int32))

    def draw(self, uniform: Array, rate: Any) -> Array:
        """Turns `uniform` numbers into ages, each with a chance in proportion to what a discount leaves of it."""
        return jnp.clip(discount.quantile(rate, uniform, self.stored).astype(jnp.int32), 0, self.stored - 1)

    def sample(self, uniform: Array, rate: Any) -> tuple[Array, Array]:
        """Turns `uniform` numbers into the ages of rows for minibatches, and their weights within one.

        Rows that were given weights are drawn in proportion to them, or a heavy one would miss most minibatches.
        """

        def by_weight(_: Array, drawn: tuple[Array, Array, Array, Self]) -> tuple[Array, Array, Array, Self]:
            uniform, replay = drawn[2:]
            ages, weights = replay.slots(jnp.arange(self.size, dtype=jnp.int32)), replay.weights
            sums = jnp.cumsum(jnp.where(ages < replay.stored, weights * discount.weight(rate, ages), 0))
            slots = jnp.minimum(jnp.searchsorted(sums, uniform * sums[-1], side="right"), self.size - 1)
            return replay.slots(slots.astype(jnp.int32)), (weights[slots] > 0).astype(weights.dtype), uniform, replay

        ages, is_weighted = self.draw(uniform, rate), self.given is not None and self.given[1] > sizes.LEAST_UNEVEN
        return repeat(is_weighted, by_weight, (ages, self.importance(ages), uniform, self))[:2]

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
        weights = jnp.where(slots < stored, self.weights[sources], 0)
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

    def make_room(self, replay: Replay, standardise: Callable[[Rows], Array], rate: Any) -> Replay:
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
            masses = weights * (jnp.abs(standardise(replay.take(ages))) + self.least_priority)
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
