"""The exact Z⁻¹, whole or in one block per arm, as a square root."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import compensated_add
from neuralucb_jax._core.tracing import exact
from neuralucb_jax._core.trees import put, take, vector
from neuralucb_jax.covariances.base import Covariance
from neuralucb_jax.covariances.features import Features


@saved_as(root="root", residue="residue", regularization="regularization", log_det_sum="log_det")
class Full(Covariance):
    """The exact Z⁻¹, held as a square root so that float32 rounding cannot make a variance negative."""

    # With several blocks, the methods take the vectors of one round: every arm's in order, or the played one's.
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
        if blocks == 1:
            whitened = vectors @ self.root[0].T
        elif features.shape[1] == 1:
            whitened = take(self.root, features.blocks[0, 0]) @ vectors[0, 0]
        elif vectors.shape[1] == 1:
            whitened = self.root.reshape(-1, n) @ vectors[0, 0]
        else:
            whitened = jnp.einsum("amn,an->am", self.root, vectors[0])
        return features.replace(whitened=whitened.reshape(*features.shape, n))

    def variance(self, features: Features) -> Array:
        return jnp.einsum("ran,ran->ra", features.whitened, features.whitened)

    def add(self, features: Features) -> Self:
        return self.add_if(features, jnp.bool(True))

    def add_if(self, features: Features, valid: Array) -> Self:
        return self.add_with_gain(features, valid)[0]

    def add_with_gain(self, features: Features, valid: Array, keeps_log_det: bool = True) -> tuple[Self, Array]:
        """Does `add` by Sherman–Morrison, in Potter's form: R becomes (I − c v vᵀ/(1 + v·v)) R.

        Also returns the Kalman gain [blocks, n], which is the new Z⁻¹g. Weights that move by it times their error stay
        the ridge regression's. Only a `radius` needs it to keep log det up to date.
        """
        block = 0 if len(self.root) == 1 else features.blocks[0, 0]
        v, whole = jnp.where(valid, features.whitened[0], 0), (self.root, self.residue)
        (root, residue), variance = take(whole, block, keepdims=True), jnp.vdot(v, v)
        shrinking = lax.rsqrt(1 + variance)
        gain = jnp.einsum("km,kmn->kn", v, root) * shrinking**2
        step = -(v / (1 + shrinking))[:, :, None] * gain[:, None]
        root, residue = put(
            whole, block, (root + step, None) if residue is None else compensated_add(root, residue, step)
        )
        log_det = self.log_det_sum
        if keeps_log_det:
            log_det = vector(*compensated_add(log_det[0], log_det[1], jnp.log1p(variance)))
        gains = jnp.where(jnp.arange(len(root))[:, None] == block, gain, 0)
        return self.replace(root=root, residue=residue, log_det_sum=log_det), gains

    def faded(self, kept: Array) -> Self:
        """Z ← k Z + (1 − k) λI, which is R⁻¹ (kI + (1 − k) λ R Rᵀ) R⁻ᵀ. The middle has eigenvalues in [k, 1]."""
        share = jnp.maximum(kept, sizes.LEAST_KEPT)

        def fade(is_slight: bool, _: Array, z: Self) -> Self:
            scaled = z.root * jnp.sqrt((1 - share) * z.regularization)
            middle = share * jnp.eye(z.root.shape[-1], dtype=z.root.dtype) + scaled @ scaled.mT
            root, shrinkage = _by_series(z.root, scaled, 1 - share) if is_slight else _by_cholesky(z.root, middle)
            return z.replace(root=root, log_det_sum=z.log_det_sum.at[0].set(jnp.maximum(z.log_det + shrinkage, 0)))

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

        # Batched LAPACK calls side by side can deadlock jaxlib 0.10.2, so a CPU takes one matrix at a time.
        in_turn = functools.partial(lax.map, jax.custom_batching.sequential_vmap(inverse_root))
        root, log_dets = lax.platform_dependent(gram + identity * ridge, cpu=in_turn, default=jax.vmap(inverse_root))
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
        own = weights[features.blocks] if features.shape[1] < len(self.root) else weights
        vectors = self._vectors(features)
        return vectors[:, 0] @ own.reshape(-1, own.shape[-1]).T if vectors.shape[1] == 1 else jnp.sum(vectors * own, -1)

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


class LastLayer(Full):
    """`Full` for each head's own weights. An agent then moves those by Kalman steps, and rebuilds Z at each refit."""

    covers_last_layer = True


@exact
def normal_equations(sums: tuple[Array, Array], vectors: Array, blocks: Array, weights: Array, targets: Array) -> Any:
    """Adds rows to each block's Σ w g gᵀ [blocks, n, n] and Σ g t [blocks, n], given their `vectors` g [rows, n]."""
    (gram, moments), weighted = sums, weights[:, None] * vectors
    owners = jax.nn.one_hot(blocks, len(gram), dtype=gram.dtype, axis=0)
    if len(gram) > sizes.FEW_BLOCKS:
        gram = gram.at[blocks].add(weighted[:, :, None] * vectors[:, None])
    else:
        gram += ((owners[:, None] * weighted.T).reshape(-1, len(vectors)) @ vectors).reshape(gram.shape)
    return gram, moments + (owners * targets) @ vectors


def _by_cholesky(root: Array, middle: Array) -> tuple[Array, Array]:
    """Returns L⁻¹ root for the Cholesky factor L of `middle`, and that matrix's log det."""
    factor = lax.linalg.cholesky(middle, symmetrize_input=False)
    shrinkage = 2 * jnp.sum(jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)))
    return jax.scipy.linalg.solve_triangular(factor, root, lower=True), shrinkage


def _by_series(root: Array, scaled: Array, lost: Array) -> tuple[Array, Array]:
    """Does the same by the Taylor series of (I − E)^(−1/2) and log(I − E), where the middle is I − E.

    That needs only matrix products. On a CPU a factorisation is LAPACK's, whose threads stall on a busy machine.
    """
    e = lost * jnp.eye(root.shape[-1], dtype=root.dtype) - scaled @ scaled.mT
    square = e @ e
    change = e / 2 + 3 / 8 * square + square @ (5 / 16 * e + 35 / 128 * square)
    shrinkage = -jnp.einsum("kii->", e) - jnp.sum(e * e / 2 + square * (e / 3 + square / 4))
    return root + change @ root, shrinkage
