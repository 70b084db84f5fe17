"""The width that a category's value adds while it has rarely been seen.

An embedding table is far too large for Z. Each value has a count in its place, as an arm has without contexts.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.trees import put


class Ids(NamedTuple):
    """One category of some predicted arms. A value that was seen n times adds the width prior/√(1 + rate·n)."""

    values: Array  # [rows, arms or 1, draws], which differ between heads
    counts: Array  # [rows, arms or 1, draws], n
    prior: Array  # [rows, arms or 1], in the units of √(gᵀZ⁻¹g)
    rate: Array  # [rows, arms or 1]


class IdScratch(struct.PyTreeNode):
    """The counts as seen by a fixed list of candidates, into which picks can be counted."""

    ids: Ids
    picked: Array  # [picks, draws], −1 for none

    @classmethod
    def create(cls, ids: Ids, num_picks: int) -> Self:
        """Prepares for `num_picks` picks."""
        return cls(ids, jnp.full((num_picks, ids.values.shape[-1]), -1, jnp.int32))

    def width(self, row: Array) -> Array:
        """Returns the widths of one row's arms: [arms or 1]."""
        index, counts, prior, rate = (x[row] for x in self.ids)
        counts += jnp.sum(index[..., None] == self.picked.reshape(-1), axis=-1, dtype=counts.dtype)
        return prior * jnp.sqrt(jnp.mean(1 / (1 + rate[:, None] * counts), axis=-1))

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:
        """Adds one candidate if `valid`."""
        index = self.ids.values[row, arm if self.ids.values.shape[1] > 1 else 0]
        return self.replace(picked=put(self.picked, slot, jnp.where(valid, index, -1)))
