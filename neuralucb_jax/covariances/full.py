"""The exact Z⁻¹, whole or in one block per arm, as a square root."""

import functools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.linalg import (
    add_outer_products,
    block_products,
    block_sums,
    cholesky,
    map_matrices,
    solve_lower,
)
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import compensated_add
from neuralucb_jax._core.trees import take, vector, zeroed
from neuralucb_jax.contexts.vectors import after_one
from neuralucb_jax.covariances.base import Covariance
from neuralucb_jax.covariances.features import Features
from neuralucb_jax.covariances.root import Root, Whitened, add_many, add_one


@saved_as(root="root", residue="residue", regularization="regularization", log_det_sum="log_det")
class Full(Covariance):
    """The exact Z⁻¹, held as a square root so that float32 rounding cannot make a variance negative."""

    # With several blocks, each row of the vectors has every arm's in order, or the played one's.
    root: Any = None  # [blocks, n, n], Z⁻¹ = RᵀR in each block
    residue: Any = None  # likewise, what rounding took from the updates (Kahan's summation)
    log_det_sum: Any = None  # [2], log det and its residue

    def init(self, example: Features) -> Self:
        blocks, dtype, copies = example.num_blocks, example.dtype, 1 if isinstance(self, LastLayer) else 2
        n = example.size // blocks
        check_fits(
            copies * blocks * n * n * dtype.itemsize,
            f"Z⁻¹ as a matrix needs {{size}} for {example.size:,} parameters",
            'For a network, use covariance="dual" (also exact) or "last_layer". For LinUCB, use fewer features.',
        )
        root = jnp.broadcast_to(np.eye(n, dtype=dtype) * lax.rsqrt(self.regularization), (blocks, n, n))
        residue = jnp.zeros_like(root) if copies == 2 else None
        return self.replace(root=root, residue=residue, log_det_sum=jnp.zeros(2, dtype))

    @property
    def log_det(self) -> Array:
        return self.log_det_sum[..., 0]

    def prepare(self, features: Features) -> Features:
        """Finds v = R g."""
        vectors, (blocks, n, _) = self._vectors(features), self.root.shape
        if features.shape[1] < blocks:
            owners, vectors = self._placed(features)
            single = len(owners) == 1
            whitened = take(self.root, owners[0]) @ vectors[0] if single else block_products(self.root, owners, vectors)
        elif blocks == 1 or vectors.shape[1] == 1:
            rows, roots = vectors.reshape(-1, n), self.root.reshape(-1, n)
            whitened = roots @ rows[0] if len(rows) == 1 else rows @ roots.T
        else:
            whitened = jnp.einsum("amn,ran->ram", self.root, vectors)
        return features.replace(whitened=whitened.reshape(*features.shape, n))

    def variance(self, features: Features) -> Array:
        return jnp.einsum("ran,ran->ra", features.whitened, features.whitened)

    def inner_products(self, features: Features) -> Array:
        """Returns gᵀZ⁻¹g′ for every pair of prepared vectors in one block: [rows · arms, rows · arms]."""
        whitened = features.whitened.reshape(-1, self.root.shape[-1])
        return whitened @ whitened.T

    def add(self, features: Features) -> Self:
        return self.add_if(features, jnp.bool(True))

    def add_if(self, features: Features, valid: Array) -> Self:
        return self.add_rows(features, valid[None])

    def add_rows(self, features: Features, valid: Array) -> Self:
        return self.regress(features, valid, jnp.zeros(len(valid), features.dtype))[0]

    def add_picks(self, features: Features, valid: Array) -> Self:
        z = self.regress(features, valid, jnp.zeros(len(valid), features.dtype), keeps_log_det=False, is_exact=False)
        return z[0]

    def regress(
        self, features: Features, valid: Array, errors: Array, keeps_log_det: bool = True, is_exact: bool = True
    ) -> tuple[Self, Array]:
        """Does `add_rows`, and also returns how far the weights [blocks, n] of a ridge regression move.

        That is the new Z⁻¹ Σ g e, for the regression's `errors` e [rows]. Only a `radius` needs log det to be kept.
        """
        rows = Whitened(*zeroed((*self._placed(features), features.whitened[:, 0], errors), unless=valid))
        root = Root(self.root, self.residue, jnp.zeros_like(self.root[:, 0]), jnp.zeros_like(self.log_det))
        root = add_one(root, rows) if len(valid) == 1 else add_many(root, rows, is_exact)
        log_det = self.log_det_sum
        if keeps_log_det:
            log_det = vector(*compensated_add(log_det[0], log_det[1], root.growth))
        return self.replace(root=root.matrix, residue=root.residue, log_det_sum=log_det), root.shift

    def faded(self, kept: Array) -> Self:
        """Z ← k Z + (1 − k) λI, which is R⁻¹ (kI + (1 − k) λ R Rᵀ) R⁻ᵀ. The middle has eigenvalues in [k, 1]."""
        share = jnp.maximum(kept, sizes.LEAST_KEPT)

        def fade(is_slight: bool, _: Array, z: Self) -> Self:
            scaled = z.root * jnp.sqrt((1 - share) * z.regularization)
            middle = share * jnp.eye(z.root.shape[-1], dtype=z.root.dtype) + scaled @ scaled.mT
            if is_slight:
                root, shrinkage = _by_series(z.root, scaled, 1 - share)
            else:
                root, shrinkage = map_matrices(_by_cholesky, z.root, middle)
            log_det = jnp.maximum(z.log_det + jnp.sum(shrinkage), 0)
            return z.replace(root=root, log_det_sum=z.log_det_sum.at[0].set(log_det))

        is_slight = (1 - share) ** 4 < sizes.SERIES_ROUNDINGS * jnp.finfo(self.root.dtype).eps
        self = repeat((kept < 1) & is_slight, functools.partial(fade, True), self)
        return repeat(~is_slight, functools.partial(fade, False), self)

    def rebuilt(self, gram: Array, ridge: Array, keeps_log_det: bool = True) -> Self:
        """Returns Z = gram + diag(ridge), given Σ g gᵀ [blocks, n, n] and one λ, or one for each of the n columns."""
        identity = np.eye(gram.shape[-1], dtype=gram.dtype)

        def inverse_root(z: Array) -> tuple[Array, Array]:
            # Without that much more on its diagonal, the rounding of the sum could make the matrix indefinite.
            return _by_cholesky(
                jnp.asarray(identity), z * (1 + sizes.LEAST_RIDGE_ROUNDINGS * np.finfo(z.dtype).eps * identity)
            )

        root, log_dets = map_matrices(inverse_root, gram + identity * ridge)
        log_det = jnp.sum(log_dets - jnp.sum(jnp.log(ridge) * jnp.ones(len(identity), gram.dtype)))
        return self._with_root(root, jnp.maximum(log_det, 0) if keeps_log_det else self.log_det)

    def with_arms(self, change: ArmChange, like: Self, widening: Any = 1.0) -> Self:
        """A new arm's width is the prior's times `widening`."""
        (blocks, n, _), width = like.root.shape, widening * lax.rsqrt(self.regularization)
        if blocks != len(self.root):
            root = change.along(self.root, 0, blocks, width * jnp.eye(n, dtype=width.dtype)[..., None, None])
            return self.replace(root=root, residue=change.resized(self.residue, like.residue, 0))
        # The columns that stay give the same Z⁻¹ among themselves, and a QR factorisation makes them square again.
        is_new = change.along(jnp.zeros_like(self.root[0, 0]), 0, n, 1)
        rows = jnp.concatenate([change.along(self.root[0], 1, n, 0), jnp.diag(width * is_new)])
        return self._with_root(jnp.linalg.qr(rows, mode="r")[None], self.log_det)

    def dot(self, weights: Array, features: Features) -> Array:
        """Returns wᵀg [rows, arms], for w [blocks, n] or [n]."""
        vectors, weights = self._vectors(features), weights.reshape(len(self.root), -1)
        if features.shape[1] < len(weights):
            return jnp.sum(vectors * weights[features.blocks], axis=-1)
        return vectors[:, 0] @ weights.T if vectors.shape[1] == 1 else jnp.sum(vectors * weights, axis=-1)

    def typical_change(self, step: Array, features: Features, valid: Array) -> Array:
        """Returns each block's root mean square of what a `step` [blocks, n] adds to wᵀg, over its `valid` rows."""
        squares = jnp.where(valid[:, None], self.dot(step, features) ** 2, 0)
        sums = block_sums(len(step), self._placed(features)[0], valid.astype(step.dtype), after_one(squares))
        return jnp.sqrt(sums[:, 1] / jnp.maximum(sums[:, 0], 1))

    def solve(self, weights: Array) -> Array:
        """Returns Z⁻¹w, for w [blocks, n]."""
        return jnp.sum(self.root * jnp.sum(self.root * weights[:, None], axis=2, keepdims=True), axis=1)

    def squared_length(self, weights: Array) -> Array:
        """Returns wᵀZw."""
        return jnp.sum(jnp.linalg.solve(self.root.mT, weights.reshape(len(self.root), -1, 1)) ** 2)

    def _with_root(self, root: Array, log_det: Array) -> Self:
        residue = None if self.residue is None else jnp.zeros_like(root)
        return self.replace(root=root, residue=residue, log_det_sum=jnp.pad(log_det[None], (0, 1)))

    def _vectors(self, features: Features) -> Array:
        """Returns each g within its block: [rows, arms or 1, n]."""
        return features.flat() if len(self.root) == 1 else features.factors[0].right

    def _placed(self, features: Features) -> tuple[Array, Array]:
        """Returns the block [rows] of each vector [rows, 1], and the vector within it [rows, n]."""
        vectors = self._vectors(features)[:, 0]
        if len(self.root) == 1:
            return jnp.zeros(len(vectors), jnp.int32), vectors
        return features.blocks[:, 0], features.factors[0].left[:, 0] * vectors


class LastLayer(Full):
    """`Full` for each head's own weights. An agent then moves those by Kalman steps, and rebuilds Z at each refit."""

    covers_last_layer = True


class Spread(Full):
    """For the deviations of an ensemble's members. It is I after each training, so that the width is their spread.

    Until the members train again, new rows and a batch's picks narrow it as in an ensemble Kalman filter.
    """

    def init(self, example: Features) -> Self:
        return super().init(example).reset()

    def reset(self) -> Self:
        """Returns I."""
        identity = jnp.eye(self.root.shape[-1], dtype=self.root.dtype)[None]
        return self._with_root(identity, jnp.zeros_like(self.log_det))

    def faded(self, kept: Array) -> Self:
        return self

    def with_arms(self, change: ArmChange, like: Self, widening: Any = 1.0) -> Self:
        return self


def normal_equations(sums: tuple[Array, Array], vectors: Array, blocks: Array, weights: Array, targets: Array) -> Any:
    """Adds rows to each block's Σ w g gᵀ [blocks, n, n] and Σ g t [blocks, n], given their `vectors` g [rows, n]."""
    gram = add_outer_products(sums[0], blocks, weights[:, None] * vectors, vectors)
    return gram, sums[1] + block_sums(len(gram), blocks, targets, vectors)


def _by_cholesky(root: Array, middle: Array) -> tuple[Array, Array]:
    """Returns L⁻¹ root for the Cholesky factor L of `middle`, and that matrix's log det."""
    factor = cholesky(middle)
    return solve_lower(factor, root), 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))


def _by_series(root: Array, scaled: Array, lost: Array) -> tuple[Array, Array]:
    """Does the same by the Taylor series of (I − E)^(−1/2) and log(I − E), where the middle is I − E.

    That needs only matrix products. On a CPU a factorisation is LAPACK's, whose threads stall on a busy machine.
    """
    e = lost * jnp.eye(root.shape[-1], dtype=root.dtype) - scaled @ scaled.mT
    square = e @ e
    change = e / 2 + 3 / 8 * square + square @ (5 / 16 * e + 35 / 128 * square)
    shrinkage = -jnp.einsum("kii->", e) - jnp.sum(e * e / 2 + square * (e / 3 + square / 4))
    return root + change @ root, shrinkage
