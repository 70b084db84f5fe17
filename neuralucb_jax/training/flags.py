"""Counts how often each number of the context has been other than 0, as a flag, a one-hot column or a lit pixel is.

The last layer has too few features to tell hundreds of such columns apart. So a row's rarest flag is counted for each
arm, as the value of a `Category` is.
"""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.names import saved_as
from neuralucb_jax.contexts.structure import numbers_by_part
from neuralucb_jax.contexts.vectors import after_one

LEAST_PRECISION = 1 / 16  # so a flag that has never been raised adds at most 4, however little the noise


def raised(contexts: Any, dtype: Any) -> Array:
    """Returns [rows, 1 + columns]: a flag that every row has, and then 1 for each number that is not 0."""
    return after_one(jnp.concatenate([x != 0 for x, _ in numbers_by_part(contexts)], axis=1).astype(dtype))


@saved_as(counts="counts", totals="totals")
class FlagCounts(struct.PyTreeNode):
    """The rows so far in which each flag was raised."""

    counts: Array  # [heads, 1 + columns]
    totals: Array  # [1 + columns], over all heads

    @classmethod
    def create(cls, num_heads: int, num_columns: int, dtype: Any) -> Self:
        """Returns the counts before any data."""
        return cls(jnp.zeros((num_heads, 1 + num_columns), dtype), jnp.zeros(1 + num_columns, dtype))

    def add(self, flags: Array, heads: Array, weights: Array) -> Self:
        """Counts the `raised` flags of some rows, which have these heads [rows]."""
        flags = weights[:, None] * flags
        counts = self.counts.at[heads].add(flags, mode="promise_in_bounds", wrap_negative_indices=False)
        return self.replace(counts=counts, totals=self.totals + jnp.sum(flags, axis=0))

    def width(self, flags: Array, heads: Array, signal: Array) -> Array:
        """Returns how far the posterior deviation of a row's rarest flag exceeds that of the flag which all rows have.

        That is 0 for dense numbers. A row's flags share the prior variance `signal`, which is over the noise's.
        `flags` is [rows, arms or 1, ·], and `heads` and the result are [rows, arms].
        """
        rarest = jnp.argmin(jnp.where(flags > 0, self.totals, jnp.inf), axis=-1)
        read = self.counts.at[heads[..., None], jnp.stack([rarest, 0 * rarest], axis=-1)]
        precision = jnp.maximum((jnp.sum(flags, axis=-1, keepdims=True) - 1) / signal, LEAST_PRECISION)
        deviations = (precision + read.get(mode="promise_in_bounds", wrap_negative_indices=False)) ** -0.5
        return deviations[..., 0] - deviations[..., 1]
