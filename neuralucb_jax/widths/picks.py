"""Counts picks into a square root of Z⁻¹ without changing it. R and v = R g are as in `widths.root`."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from neuralucb_jax._core.tracing import exact
from neuralucb_jax._core.trees import put


def contraction(variance: Array) -> Array:
    """Returns the c for which (I − c v vᵀ/(1 + v·v))² = (I + v vᵀ)⁻¹, given v·v."""
    return 1 / (1 + lax.rsqrt(1 + variance))


@exact
class RootScratch(struct.PyTreeNode):
    """The picks' contractions, multiplied out: the scratch root is (I − leftᵀ right) R, block by block."""

    whitened: Array  # [rows, arms, n]
    blocks: Array  # [arms]
    left: Array  # [picks, n]
    right: Array  # [picks, n]
    picked_blocks: Array  # [picks]

    @classmethod
    def create(cls, whitened: Array, blocks: Array, num_picks: int) -> Self:
        picks = jnp.zeros((num_picks, whitened.shape[-1]), whitened.dtype)
        return cls(whitened, blocks, picks, picks, jnp.zeros(num_picks, jnp.int32))

    def variance(self, row: Array) -> Array:
        return jnp.sum(self._current(self.whitened[row], self.blocks) ** 2, axis=-1)

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:
        block = self.blocks[arm]
        v = jnp.where(valid, self._current(self.whitened[row, arm][None], block[None])[0], 0)
        variance = jnp.sum(v**2)
        u = v * jnp.sqrt(contraction(variance) / (1 + variance))
        right = u - jnp.where(self.picked_blocks == block, self.left @ u, 0) @ self.right
        return self.replace(
            left=put(self.left, slot, u),
            right=put(self.right, slot, right),
            picked_blocks=put(self.picked_blocks, slot, block),
        )

    def _current(self, v: Array, blocks: Array) -> Array:
        return v - jnp.where(blocks[:, None] == self.picked_blocks, v @ self.right.T, 0) @ self.left


@exact
class SlateScratch(struct.PyTreeNode):
    """For many picks from one row. Each lowers every variance by one product, however many picks came before."""

    picks: RootScratch
    variances: Array  # [arms]

    def variance(self, row: Array) -> Array:
        return self.variances

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:
        picks = self.picks.count(slot, row, arm, valid)
        # With u for the pick's left side, the contraction I − u uᵀ takes (2 − u·u)(u·v)² from each v·v.
        loss = (2 - jnp.sum(picks.left[slot] ** 2)) * (picks.whitened[0] @ picks.right[slot]) ** 2
        loss = jnp.where(picks.blocks == picks.blocks[arm], loss, 0)
        return self.replace(picks=picks, variances=jnp.maximum(self.variances - loss, 0))
