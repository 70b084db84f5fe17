"""The replay buffer."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import scan
from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import in_pieces, num_bytes
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.means.base import Rows


@saved_as(rows="rows", weights="weights", count="count", stored="stored")
class Replay(struct.PyTreeNode):
    """A ring in which the i-th observation enters slot i modulo the size.

    Its newest `recent` rows are simply the newest observations. Any slots beyond hold a weighted sample of the older
    ones: a row that is about to be overwritten is first merged into the row that has just ceased to be recent.
    """

    rows: Rows
    weights: Any  # [size], how many observations each row stands for, or None if all rows are recent
    count: Array  # of the rows added, less any whole laps of the ring that were taken off to keep it from overflowing
    stored: Array  # how many of the newest slots are in use
    recent: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, recent: int, context: Structure, sampled: int = 0, has_folds: bool = False) -> Self:
        """Returns an empty buffer, with `sampled` slots for older rows."""
        size, dtype = recent + sampled, context.dtype
        problem = f"The replay buffer needs {{size}} for buffer_size={recent:,}"
        check_fits(size * num_bytes(jax.eval_shape(context.zeros)), problem, "Use a smaller buffer_size.")
        folds = jnp.zeros(size, jnp.int32) if has_folds else None
        rows = Rows(context.zeros(size), jnp.zeros(size, jnp.int32), jnp.zeros(size, dtype), folds)
        return cls(rows, jnp.zeros(size, dtype) if sampled else None, jnp.int32(0), jnp.int32(0), recent)

    @property
    def size(self) -> int:
        """The number of slots."""
        return len(self.rows.rewards)

    @property
    def _laps(self) -> int:
        """A multiple of the size near half of int32's range."""
        return max(2**30 // self.size, 1) * self.size

    def add(self, rows: Rows, valid: Array) -> Self:
        """Writes the `valid` rows over the oldest."""
        rank = jnp.cumsum(valid, dtype=jnp.int32)
        slots = jnp.where(valid & (rank[-1] - rank < self.size), self._slots(-rank), self.size)
        return self._written(slots, rows, 1, rank[-1])

    def add_sampling(self, rows: Rows, valid: Array, priority: Callable[[Array], Array], kept: Any) -> Self:
        """Does `add`, and merges the oldest rows into the sample, after multiplying their weights by `kept`.

        One of two rows survives, with a chance in proportion to its weight times the `priority` of its reward. Its
        weight is divided by that chance, so any weighted sum over the buffer keeps its expectation.
        """
        if self.weights is None:
            return self.add(rows, valid)
        if len(valid) > (most := self.size - self.recent):
            pieces = in_pieces((rows, valid), -(-len(valid) // most))
            replay, _ = scan(lambda old, new: (old.add_sampling(new[0], new[1], priority, kept), None), self, pieces)
            return replay
        rank = jnp.cumsum(valid, dtype=jnp.int32)
        slots = jnp.stack([self._slots(-rank), self._slots(self.recent - rank)])  # the oldest, and the other
        weights = self.weights[slots].at[0].multiply(kept)
        masses = weights * priority(self.rows.rewards[slots])
        chances = masses / jnp.maximum(masses[0] + masses[1], sizes.LEAST_SCALE)
        oldest_wins = uniform_hash(self.count + rank) < chances[0]
        winners, weight, chance = (jnp.where(oldest_wins, x[0], x[1]) for x in (slots, weights, chances))
        both = jax.tree.map(lambda new, old: jnp.concatenate([new, old[winners]]), rows, self.rows)
        weights = jnp.concatenate([jnp.ones_like(weight), weight / jnp.maximum(chance, sizes.LEAST_SCALE)])
        return self._written(jnp.where(valid, slots, self.size).reshape(-1), both, weights, rank[-1])

    def in_folds(self, rows: Rows, valid: Array) -> Rows:
        """Draws the fold of each row that is about to be added."""
        is_first = uniform_hash(~(self.count + jnp.cumsum(valid, dtype=jnp.int32))) < 0.5
        return rows._replace(folds=jnp.where(is_first, 0, 1).astype(jnp.int32))

    def newest(self, count: Array) -> Self:
        """Forgets all but the newest `count` rows."""
        stored, ages = jnp.minimum(self.stored, count), self._slots(jnp.arange(self.size))
        return self.replace(stored=stored, weights=jax.tree.map(lambda w: jnp.where(ages < stored, w, 0), self.weights))

    def with_arms(self, change: ArmChange) -> Self:
        """Renumbers the arms. A dropped arm's rows go, and the older rows close up."""
        ages = jnp.arange(self.size, dtype=jnp.int32)
        arms = change.renumbered(self.rows.arms)
        stays = (arms[self._slots(ages)] >= 0) & (ages < self.stored)
        sources = self._slots(jnp.argsort(~stays, stable=True))[self._slots(ages)]
        rows = self.rows._replace(arms=jnp.maximum(arms, 0))
        rows, weights = jax.tree.map(lambda x: x[sources], (rows, self.weights))
        return self.replace(rows=rows, weights=weights).newest(jnp.sum(stays, dtype=jnp.int32))

    def added_since(self, count: Array) -> Array:
        """Counts the rows that came after the buffer had this `count`."""
        return (self.count - count) % self._laps

    def multiples_since(self, before: Self, step: int) -> Array:
        """Counts the multiples of `step` that the count has reached since the buffer `before`."""
        return (before.count % step + self.added_since(before.count)) // step

    def rows_until_multiple(self, step: int) -> Array:
        """Returns how many more rows bring the count to a multiple of `step`."""
        return step - self.count % step

    def take(self, ages: Array) -> Rows:
        """Reads rows by age, where the newest has age 0."""
        return jax.tree.map(lambda x: x.at[self._slots(ages)].get(mode="clip"), self.rows)

    def importance(self, ages: Array) -> Array | float:
        """Returns the weights of the rows of these ages."""
        return 1.0 if self.weights is None else self.weights.at[self._slots(ages)].get(mode="clip")

    def _slots(self, ages: Array) -> Array:
        """Turns ages into slots, or slots into ages."""
        return (self.count - 1 - ages) % self.size

    def _written(self, slots: Array, rows: Rows, weights: Any, added: Array) -> Self:
        def write(old: Array, new: Any) -> Array:
            return old.at[slots].set(new, mode="drop")

        count = self.count + added
        return self.replace(
            rows=jax.tree.map(write, self.rows, rows),
            weights=None if self.weights is None else write(self.weights, weights),
            count=jnp.where(count - self._laps >= self.size, count - self._laps, count),
            stored=jnp.minimum(self.stored + added, self.size),
        )


def uniform_hash(counts: Array) -> Array:
    """Hashes each count to a number from 0 to 1, so that a batch is sampled as its rows would be one by one."""
    x = counts.astype(jnp.uint32)
    for _ in range(3):  # Fibonacci hashing, with the high bits folded back. A key for each row costs far more
        x = (x ^ (x >> 15)) * jnp.uint32(0x9E3779B9)
    return (x >> 8) / 2**24
