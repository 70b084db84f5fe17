"""The exact Z⁻¹, whole or in one block per arm, as a square root."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.tracing import repeat
from neuralucb_jax.covariance.base import fading
from neuralucb_jax.covariance.features import Features

# The most parameters for which "auto" chooses the whole matrix.
LARGEST_BY_DEFAULT = 2_000
# Above this size a matrix leaves the cache, and a batch is folded in with matrix products instead of row by row.
_LARGE = 256
# The least of the past that one fading keeps. With less, the matrix that `_fade` factors is singular in float32.
_LEAST_KEPT = 1e-5


class RootCovariance(struct.PyTreeNode):
    """Z⁻¹, held as a square root so that float32 rounding cannot make a variance negative.

    Potter's form of Sherman–Morrison: with v = R g, adding g gᵀ to Z turns R into (I − c v vᵀ/(1 + v·v)) R,
    with c from `_contraction`.
    """

    root: Array  # [blocks, n, n], Z⁻¹ = RᵀR in each block
    residue: Array  # [blocks, n, n], what rounding took from the updates so far (Kahan's summation)
    regularization: Array
    log_det: Array

    @classmethod
    def create(cls, example: Features, regularization: Array, blocks: int = 1) -> Self:
        """Returns λI. More than one block needs features from `Features.in_blocks`."""
        n, dtype = example.size // blocks, example.dtype
        check_fits(
            2 * blocks * n * n * dtype.itemsize,
            f"Z⁻¹ as a matrix needs {{size}} for {example.size:,} parameters",
            'For a network, use covariance="dual" (also exact) or "last_layer". For LinUCB, use fewer features.',
        )
        root = jnp.broadcast_to(jnp.eye(n, dtype=dtype) * lax.rsqrt(regularization), (blocks, n, n))
        return cls(root, jnp.zeros_like(root), regularization, jnp.zeros((), dtype))

    def variance(self, features: Features) -> Array:
        return jnp.sum(self._whiten(features) ** 2, axis=-1)

    def add(self, features: Features, valid: Array, discount: Array | None) -> Self:
        if discount is not None:
            kept, shares = fading(valid, discount)
            self, features = self._fade(kept), features.scaled(jnp.sqrt(shares))
        features = features.where(valid)
        if len(self.root) == 1 and features.size > _LARGE and len(valid) > 1:
            return self._add_at_once(features)
        return lax.scan(lambda z, row: (z._add_one(*row)[0], None), self, self._placed(features))[0]

    def scratch(self, features: Features, num_picks: int) -> "_Scratch":
        whitened = self._whiten(features)
        picks = jnp.zeros((num_picks, whitened.shape[-1]), whitened.dtype)
        blocks = jnp.arange(whitened.shape[1], dtype=jnp.int32) % len(self.root)
        return _Scratch(whitened, blocks, picks, picks, jnp.zeros(num_picks, jnp.int32))

    def headroom(self) -> None:
        return None

    def init_weights(self) -> Array:
        return jnp.zeros_like(self.root[:, 0])

    def predict(self, weights: Array, features: Features) -> Array:
        return jnp.sum(self._vectors(features) * weights, axis=-1)

    def regress(
        self, weights: Array, features: Features, rewards: Array, valid: Array, discount: Array | None
    ) -> tuple[Self, Array]:
        # Recursive least squares: Z⁻¹ Σ r g, formed directly, would multiply the sum's rounding by 1/λ.
        if discount is not None:
            kept, shares = fading(valid, discount)
            self = self._fade(kept)
            pull = (1 - jnp.maximum(kept, _LEAST_KEPT)) * self.regularization
            weights -= jnp.einsum("kmn,km->kn", self.root, pull * jnp.einsum("kmn,kn->km", self.root, weights))
            features, rewards = features.scaled(jnp.sqrt(shares)), rewards * jnp.sqrt(shares)

        def step(carry: tuple[Self, Array], row: tuple[Array, Array, Array]) -> tuple[tuple[Self, Array], None]:
            (z, weights), (block, vector, reward) = carry, row
            z, gain = z._add_one(block, vector)
            old = weights[block]
            new = old + gain * (reward - jnp.sum(old * vector))
            new = jnp.where(jnp.isfinite(new), new, old)
            return (z, lax.dynamic_update_index_in_dim(weights, new, block, 0)), None

        return lax.scan(step, (self, weights), (*self._placed(features.where(valid)), rewards))[0]

    def squared_length(self, weights: Array) -> Array:
        """Returns wᵀZw."""
        return jnp.sum(jnp.linalg.solve(self.root.mT, weights.reshape(len(self.root), -1, 1)) ** 2)

    def _vectors(self, features: Features) -> Array:
        return features.flat() if len(self.root) == 1 else features.factors[0].right

    def _placed(self, features: Features) -> tuple[Array, Array]:
        """Returns the block [rows] and the vector within it [rows, n] of each observation."""
        vectors = self._vectors(features)[:, 0]
        if len(self.root) == 1:
            return jnp.zeros(len(vectors), jnp.int32), vectors
        one_hot = features.factors[0].left[:, 0]
        return jnp.argmax(one_hot, axis=-1).astype(jnp.int32), jnp.max(one_hot, axis=-1, keepdims=True) * vectors

    def _whiten(self, features: Features) -> Array:
        """Returns v = R g: [rows, arms, n]. With a block per arm, `features` holds all the arms, in order."""
        vectors = self._vectors(features)
        if len(self.root) == 1:
            return jnp.einsum("ran,mn->ram", vectors, self.root[0])
        if vectors.shape[1] == 1:
            return jnp.einsum("rn,amn->ram", vectors[:, 0], self.root)
        return jnp.einsum("ran,amn->ram", vectors, self.root)

    def _add_one(self, block: Array, vector: Array) -> tuple[Self, Array]:
        """Adds g gᵀ, and also returns the gain Z⁻¹g under the new Z."""
        root = self.root[block]
        v = root @ vector
        variance = jnp.sum(v**2)
        gain = (v / (1 + variance)) @ root
        step = jnp.outer(_contraction(variance) * v, gain)
        return self._subtract(block, step, jnp.log1p(variance)), gain

    def _add_at_once(self, features: Features) -> Self:
        rows = features.shape[0]

        def count(scratch: _Scratch, row: Array) -> tuple[_Scratch, Array]:
            return scratch.count(row, row, jnp.int32(0), jnp.bool(True)), scratch.variance(row)

        scratch, variances = lax.scan(count, self.scratch(features, rows), jnp.arange(rows))
        step = scratch.left.T @ (scratch.right @ self.root[0])
        return self._subtract(jnp.int32(0), step, jnp.sum(jnp.log1p(variances)))

    def _subtract(self, block: Array, step: Array, growth: Array) -> Self:
        """Takes `step` from one block of the root. Late steps are smaller than its rounding, so that is carried."""
        old = self.root[block]
        owed = jnp.where(growth > 0, step + self.residue[block], 0)
        new = old - owed
        residue = jnp.where(growth > 0, owed - (old - new), self.residue[block])
        return self.replace(
            root=lax.dynamic_update_index_in_dim(self.root, new, block, 0),
            residue=lax.dynamic_update_index_in_dim(self.residue, residue, block, 0),
            log_det=self.log_det + growth,
        )

    def _fade(self, kept: Array) -> Self:
        """Z ← k Z + (1 − k) λI, which is R⁻¹ (kI + (1 − k) λ R Rᵀ) R⁻ᵀ. The middle has eigenvalues in [k, 1]."""
        kept = jnp.maximum(kept, _LEAST_KEPT)

        def fade(_: Array, z: Self) -> Self:
            identity = jnp.eye(z.root.shape[-1], dtype=z.root.dtype)
            scaled = z.root * jnp.sqrt((1 - kept) * z.regularization)
            factor = jnp.linalg.cholesky(kept * identity + scaled @ scaled.mT)
            shrinkage = 2 * jnp.sum(jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)))
            root = jax.scipy.linalg.solve_triangular(factor, z.root, lower=True)
            return z.replace(root=root, log_det=jnp.maximum(z.log_det + shrinkage, 0))

        return repeat(kept < 1, fade, self)


def _contraction(variance: Array) -> Array:
    """Returns the c for which (I − c v vᵀ/(1 + v·v))² = (I + v vᵀ)⁻¹, given v·v."""
    return 1 / (1 + lax.rsqrt(1 + variance))


class _Scratch(struct.PyTreeNode):
    """The picks' contractions, multiplied out: the scratch root is (I − leftᵀ right) R, block by block."""

    whitened: Array  # [rows, arms, n]
    blocks: Array  # [arms]
    left: Array  # [picks, n]
    right: Array  # [picks, n]
    picked_blocks: Array  # [picks]

    def variance(self, row: Array) -> Array:
        return jnp.sum(self._current(self.whitened[row], self.blocks) ** 2, axis=-1)

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:
        block = self.blocks[arm]
        v = jnp.where(valid, self._current(self.whitened[row, arm][None], block[None])[0], 0)
        variance = jnp.sum(v**2)
        u = v * jnp.sqrt(_contraction(variance) / (1 + variance))
        right = u - jnp.where(self.picked_blocks == block, self.left @ u, 0) @ self.right
        return self.replace(
            left=lax.dynamic_update_index_in_dim(self.left, u, slot, 0),
            right=lax.dynamic_update_index_in_dim(self.right, right, slot, 0),
            picked_blocks=lax.dynamic_update_index_in_dim(self.picked_blocks, block, slot, 0),
        )

    def _current(self, v: Array, blocks: Array) -> Array:
        return v - jnp.where(blocks[:, None] == self.picked_blocks, v @ self.right.T, 0) @ self.left
