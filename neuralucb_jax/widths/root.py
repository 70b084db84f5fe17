"""The exact Z⁻¹, whole or in one block per arm, as a square root."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.features import Features
from neuralucb_jax._core.loops import batch_max, fori_loop, repeat, scan
from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import compensated_add
from neuralucb_jax._core.tracing import exact
from neuralucb_jax._core.trees import in_pieces, put, take
from neuralucb_jax.widths.picks import RootScratch, SlateScratch, contraction

T = TypeVar("T")
Z = TypeVar("Z", bound="RootCovariance")


class Gain(NamedTuple):
    """How one row entered Z, which is what recursive least squares needs."""

    row: Array
    block: Array
    vector: Array  # [n], g within its block
    gain: Array  # [n], Z⁻¹g just after g was added


@exact
@saved_as(root="root", residue="residue", regularization="regularization", log_det_sum="log_det")
class RootCovariance(struct.PyTreeNode):
    """Z⁻¹, held as a square root so that float32 rounding cannot make a variance negative.

    Potter's form of Sherman–Morrison: with v = R g, adding g gᵀ to Z turns R into (I − c v vᵀ/(1 + v·v)) R,
    with c from `contraction`.
    """

    root: Array  # [blocks, n, n], Z⁻¹ = RᵀR in each block
    residue: Array  # [blocks, n, n], what rounding took from the updates so far (Kahan's summation)
    regularization: Array
    log_det_sum: Array  # [2], log det and its residue

    @classmethod
    def in_blocks(cls, example: Features, regularization: Array, capacity: int) -> Self:
        """Returns λI with a block for each of those of `Features.in_blocks`."""
        return cls.create(example, regularization, capacity, blocks=example.num_blocks)

    @classmethod
    def create(cls, example: Features, regularization: Array, capacity: int = 0, *, blocks: int = 1) -> Self:
        """Returns λI. It holds any number of rows, whatever the `capacity`."""
        n, dtype = example.size // blocks, example.dtype
        check_fits(
            2 * blocks * n * n * dtype.itemsize,
            f"Z⁻¹ as a matrix needs {{size}} for {example.size:,} parameters",
            'For a network, use covariance="dual" (also exact) or "last_layer". For LinUCB, use fewer features.',
        )
        root = jnp.broadcast_to(jnp.eye(n, dtype=dtype) * lax.rsqrt(regularization), (blocks, n, n))
        return cls(root, jnp.zeros_like(root), regularization, jnp.zeros(2, dtype))

    @property
    def log_det(self) -> Array:
        return self.log_det_sum[..., 0]

    def prepare(self, features: Features) -> Features:
        """Finds v = R g. With a block per arm, `features` holds every arm in order, or else one for each row."""
        vectors = self.vectors(features)
        if vectors.shape[1] > 1 and len(self.root) > 1:
            return features.replace(whitened=jnp.einsum("ran,amn->ram", vectors, self.root))
        if len(self.root) == 1 and self.root.size <= sizes.CHEAP_TO_COPY:  # transposing many vectors would cost more
            return features.replace(whitened=vectors @ self.root[0].T)
        (rows, _, n), is_played = vectors.shape, features.shape[1] < len(self.root)
        if is_played and (rows == 1 or n < len(self.root)):  # each row's own block is then less to read than all
            whitened = jnp.einsum("rmn,ran->ram", self.root[features.blocks[:, 0]], vectors)
        else:
            whitened = (self.root.reshape(-1, n) @ vectors.reshape(-1, n).T).T.reshape(rows, -1, n)
            whitened = jnp.take_along_axis(whitened, features.blocks[..., None], axis=1) if is_played else whitened
        return features.replace(whitened=features.factors[0].left * whitened if is_played else whitened)

    def variance(self, features: Features) -> Array:
        return jnp.sum(features.whitened**2, axis=-1)

    def add(self, features: Features, valid: Array, kept: Array | float) -> Self:
        faded, features = self.faded(kept), features.where(valid)
        if len(valid) > 1:
            return _add_at_once(faded, features, is_prepared=faded is self)
        return faded.add_in_turn(features, faded is self, lambda gain, nothing: None, None)[0]

    def scratch(self, features: Features, num_picks: int) -> RootScratch | SlateScratch:
        whitened = features.whitened
        picks = RootScratch.create(whitened, jnp.arange(whitened.shape[1], dtype=jnp.int32) % len(self.root), num_picks)
        return SlateScratch(picks, self.variance(features)[0]) if len(whitened) == 1 else picks

    def headroom(self) -> None:
        return None

    def holds(self, ages: Array) -> bool:
        return True

    def with_arms(self, change: ArmChange, like: Self) -> Self:
        (blocks, n, _), width = like.root.shape, lax.rsqrt(self.regularization)
        if blocks != len(self.root):
            prior = width * jnp.eye(n, dtype=width.dtype)[..., None, None]
            root, residue = change.along(self.root, 0, blocks, prior), change.along(self.residue, 0, blocks, 0)
            return self.replace(root=root, residue=residue)
        # The columns that stay give the same Z⁻¹ among themselves, and a QR factorisation makes them square again.
        is_new = change.along(jnp.zeros_like(self.root[0, 0]), 0, n, 1)
        rows = jnp.concatenate([change.along(self.root[0], 1, n, 0), jnp.diag(width * is_new)])
        return self.with_root(jnp.linalg.qr(rows, mode="r")[None], self.log_det)

    def with_root(self, root: Array, log_det: Array) -> Self:
        """Returns a Z that was factored afresh."""
        return self.replace(root=root, residue=jnp.zeros_like(root), log_det_sum=jnp.pad(log_det[None], (0, 1)))

    def dot(self, weights: Array, features: Features) -> Array:
        """Returns wᵀg [rows, arms], for w [blocks, n]."""
        if features.shape[1] < len(self.root):
            weights = features.factors[0].left * weights[features.blocks]
        return jnp.sum(self.vectors(features) * weights, axis=-1)

    def solve(self, weights: Array) -> Array:
        """Returns Z⁻¹w, for w [blocks, n]."""
        return jnp.einsum("kmn,km->kn", self.root, jnp.einsum("kmn,kn->km", self.root, weights))

    def squared_length(self, weights: Array) -> Array:
        """Returns wᵀZw."""
        return jnp.sum(jnp.linalg.solve(self.root.mT, weights.reshape(len(self.root), -1, 1)) ** 2)

    def vectors(self, features: Features) -> Array:
        """Returns each g within its block: [rows, arms or 1, n]."""
        return features.flat() if len(self.root) == 1 else features.factors[0].right

    def add_in_turn(
        self, features: Features, is_prepared: bool, follow: Callable[[Gain, T], T], value: T
    ) -> tuple[Self, T]:
        """Adds each g gᵀ of `features` [rows, 1] to its own block, and lets `follow` update a `value` after each."""

        def step(i: Array, carry: Any, v: Array | None = None) -> Any:
            (whole, (root, residue), growth, value), (block, following, vector) = carry, take(rows, i)
            v = root @ vector if v is None else v
            variance = jnp.sum(v**2)
            gain = (v / (1 + variance)) @ root
            whole = put(whole, block, compensated_add(root, residue, -jnp.outer(contraction(variance) * v, gain)))
            value = follow(Gain(i, block, vector, gain), value)
            # Reading the next block here, after the write, lets the compiler write in place.
            return whole, take(whole, following), growth + jnp.log1p(variance), value

        blocks, vectors = _placed(self, features)
        whole, rows = (self.root, self.residue), (blocks, jnp.roll(blocks, -1), vectors)
        start = whole, take(whole, blocks[0]), jnp.zeros_like(self.log_det), value
        if len(blocks) == 1 and self.root.size <= sizes.CHEAP_TO_COPY:
            end = step(jnp.int32(0), start, features.whitened[0, 0] if is_prepared else None)
        else:  # a traced count keeps XLA from unrolling a loop of one iteration, which would copy every block
            count = batch_max(len(blocks) * jnp.any(vectors != 0).astype(jnp.int32))
            end = fori_loop(count, step, start, most=len(blocks))
        (root, residue), _, growth, value = end
        return self.replace(root=root, residue=residue, log_det_sum=_plus(self.log_det_sum, growth)), value

    def faded(self, kept: Array | float) -> Self:
        """Z ← k Z + (1 − k) λI, which is R⁻¹ (kI + (1 − k) λ R Rᵀ) R⁻ᵀ. The middle has eigenvalues in [k, 1]."""
        share = jnp.maximum(kept, sizes.LEAST_KEPT)

        def fade(is_slight: bool, _: Array, z: Self) -> Self:
            scaled = z.root * jnp.sqrt((1 - share) * z.regularization)
            middle = share * jnp.eye(z.root.shape[-1], dtype=z.root.dtype) + scaled @ scaled.mT
            root, shrinkage = _by_series(z.root, scaled, 1 - share) if is_slight else _by_cholesky(z.root, middle)
            return z.replace(root=root, log_det_sum=z.log_det_sum.at[0].set(jnp.maximum(z.log_det + shrinkage, 0)))

        if isinstance(kept, float) and kept == 1:
            return self
        is_slight = (1 - share) ** 4 < sizes.SERIES_ROUNDINGS * jnp.finfo(self.root.dtype).eps
        self = repeat((kept < 1) & is_slight, functools.partial(fade, True), self)
        return repeat(~is_slight, functools.partial(fade, False), self)


def _by_cholesky(root: Array, middle: Array) -> tuple[Array, Array]:
    """Returns the faded root, and the middle's log det."""
    factor = jnp.linalg.cholesky(middle)
    shrinkage = 2 * jnp.sum(jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)))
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


def _placed(covariance: RootCovariance, features: Features) -> tuple[Array, Array]:
    """Returns the block [rows] and the vector within it [rows, n] of each observation."""
    vectors = covariance.vectors(features)[:, 0]
    if len(covariance.root) == 1:
        return jnp.zeros(len(vectors), jnp.int32), vectors
    return features.blocks[:, 0].astype(jnp.int32), features.factors[0].left[:, 0] * vectors


def _add_at_once(covariance: Z, features: Features, is_prepared: bool) -> Z:
    """Adds many g gᵀ with matrix products, which pass over a block once for all of its rows."""
    is_by_block = len(covariance.root) > 1 and covariance.root.size > sizes.CHEAP_TO_COPY
    num_pieces = -(-features.shape[0] // (sizes.ROWS_ADDED_BY_BLOCK if is_by_block else sizes.ROWS_ADDED))

    def piece(z: Z, rows: Features) -> tuple[Z, None]:
        blocks = _placed(z, rows)[0]
        whitened = (rows if is_prepared and num_pieces == 1 else z.prepare(rows)).whitened

        def count(scratch: RootScratch, row: Array) -> tuple[RootScratch, Array]:
            scratch = scratch.replace(blocks=blocks[row][None])
            return scratch.count(row, row, jnp.uint32(0), jnp.bool(True)), scratch.variance(row)

        start, order = RootScratch.create(whitened, blocks[:1], len(blocks)), jnp.arange(len(blocks), dtype=jnp.uint32)
        picks, variances = scan(count, start, order)
        root, residue = (_contracted_by_block if is_by_block else _contracted)(z.root, z.residue, picks)
        log_det_sum = _plus(z.log_det_sum, jnp.sum(jnp.log1p(variances)))
        return z.replace(root=root, residue=residue, log_det_sum=log_det_sum), None

    return scan(piece, covariance, in_pieces(features, num_pieces))[0]


def _contracted(root: Array, residue: Array, picks: RootScratch) -> tuple[Array, Array]:
    """Returns (I − leftᵀ right) R and its residue, in one pass over every block."""
    own = (picks.picked_blocks[:, None] == jnp.arange(len(root)))[:, :, None]
    left, right = (jnp.where(own, side[:, None], 0).reshape(len(side), -1) for side in (picks.left, picks.right))
    return compensated_add(root, residue, -(left.T @ (right @ root.reshape(-1, root.shape[-1]))).reshape(root.shape))


def _contracted_by_block(root: Array, residue: Array, picks: RootScratch) -> tuple[Array, Array]:
    """Does the same for one block after another, and leaves out those that no pick touched."""
    blocks, most = picks.picked_blocks, min(len(root), len(picks.left))
    is_first = ~jnp.any(jnp.tril(blocks[:, None] == blocks, -1), axis=1)
    # For each pick, the iteration that updates its block.
    turns = jnp.sum(jnp.where(blocks[:, None] == blocks, is_first * jnp.cumsum(is_first), 0), axis=1) - 1

    def block_at(turn: Array) -> Array:
        return jnp.max(blocks, where=turns == turn, initial=0)

    def step(turn: Array, carry: Any) -> Any:
        whole, (root, residue) = carry
        change = jnp.where(turns == turn, -picks.left.T, 0) @ (picks.right @ root)
        whole = put(whole, block_at(turn), compensated_add(root, residue, change))
        return whole, take(whole, block_at(turn + 1))  # as in `add_in_turn`

    start = (root, residue), take((root, residue), blocks[0])
    return fori_loop(batch_max(jnp.sum(is_first, dtype=jnp.int32)), step, start, most)[0]


def _plus(pair: Array, step: Array) -> Array:
    """Adds to a sum that is kept with its residue: [2]."""
    return jnp.where(jnp.arange(2) == 0, *compensated_add(pair[0], pair[1], step))
