"""The replay buffer."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.means.base import Rows


@saved_as(rows="rows", count="count")
class Replay(struct.PyTreeNode):
    """A ring of the newest observations. The i-th lies in slot i modulo the size."""

    rows: Rows
    count: Array  # of the rows added, less any whole laps of the ring that were taken off to keep it from overflowing

    @classmethod
    def create(cls, size: int, context: jax.ShapeDtypeStruct) -> Self:
        """Returns an empty buffer."""
        needed = size * context.size * context.dtype.itemsize
        check_fits(needed, f"The replay buffer needs {{size}} for buffer_size={size:,}", "Use a smaller buffer_size.")
        contexts = jnp.zeros((size, *context.shape), context.dtype)
        return cls(Rows(contexts, jnp.zeros(size, jnp.int32), jnp.zeros(size, context.dtype)), jnp.int32(0))

    @property
    def size(self) -> int:
        """The number of slots."""
        return len(self.rows.rewards)

    @property
    def _laps(self) -> int:
        """A multiple of the size near half of int32's range."""
        return max(2**30 // self.size, 1) * self.size

    def add(self, rows: Rows, valid: Array) -> Self:
        """Writes the `valid` rows."""
        rank = jnp.cumsum(valid, dtype=jnp.int32)
        survives = valid & (rank[-1] - rank < self.size)
        slots = jnp.where(survives, (self.count + rank - 1) % self.size, self.size)
        rows = jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), self.rows, rows)
        count = self.count + rank[-1]
        return self.replace(rows=rows, count=jnp.where(count - self._laps >= self.size, count - self._laps, count))

    def added_since(self, before: Self) -> Array:
        """Counts the rows that came after the buffer `before`."""
        return (self.count - before.count) % self._laps

    def multiples_since(self, before: Self, step: int) -> Array:
        """Counts the multiples of `step` that the count has reached since the buffer `before`."""
        return (before.count % step + self.added_since(before)) // step

    def rows_until_multiple(self, step: int) -> Array:
        """Returns how many more rows bring the count to a multiple of `step`."""
        return step - self.count % step

    def take(self, ages: Array) -> Rows:
        """Reads rows by age, where the newest has age 0."""
        return jax.tree.map(lambda x: x.at[(self.count - 1 - ages) % self.size].get(mode="clip"), self.rows)
