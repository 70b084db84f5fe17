"""The replay buffer."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.machine import check_fits


class Rows(struct.PyTreeNode):
    """Observations, as they were given."""

    contexts: Array  # [rows, ...], the played arm's
    heads: Array  # [rows], the output that predicts each
    rewards: Array  # [rows]


class Replay(struct.PyTreeNode):
    """A ring of the newest observations. The i-th ever made lies in slot i modulo the size."""

    rows: Rows

    @classmethod
    def create(cls, size: int, context: jax.ShapeDtypeStruct) -> Self:
        """Returns an empty buffer."""
        needed = size * context.size * context.dtype.itemsize
        check_fits(needed, f"The replay buffer needs {{size}} for buffer_size={size:,}", "Use a smaller buffer_size.")
        contexts = jnp.zeros((size, *context.shape), context.dtype)
        return cls(Rows(contexts, jnp.zeros(size, jnp.int32), jnp.zeros(size, context.dtype)))

    @property
    def size(self) -> int:
        """The number of slots."""
        return len(self.rows.rewards)

    def add(self, count: Array, rows: Rows, valid: Array) -> Self:
        """Writes the `valid` rows, after `count` earlier ones."""
        rank = jnp.cumsum(valid, dtype=jnp.int32)
        survives = valid & (rank[-1] - rank < self.size)
        slots = jnp.where(survives, (count + rank - 1) % self.size, self.size)
        return self.replace(rows=jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), self.rows, rows))

    def take(self, count: Array, ages: Array) -> Rows:
        """Reads rows by age, where the newest of `count` has age 0."""
        return jax.tree.map(lambda x: x.at[(count - 1 - ages) % self.size].get(mode="clip"), self.rows)


def total_weight(count: Array, discount: Array | None) -> Array:
    """Returns Σ discountᵃᵍᵉ over `count` rows."""
    if discount is None:
        return count
    return jnp.where(discount < 1, jnp.expm1(count * jnp.log(discount)) / (discount - 1), count)


def draw_ages(uniform: Array, count: Array, discount: Array | None) -> Array:
    """Turns uniform numbers into ages below `count`, each with a probability in proportion to discountᵃᵍᵉ."""
    ages = uniform * count
    if discount is not None:
        rate = jnp.log(discount)
        ages = jnp.where(discount < 1, jnp.log1p(uniform * jnp.expm1(count * rate)) / rate, ages)
    return jnp.clip(ages.astype(jnp.int32), 0, count - 1)
