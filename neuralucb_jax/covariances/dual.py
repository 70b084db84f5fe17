"""The exact Z⁻¹ in kernel form, for vectors too long for a matrix.

By Woodbury's identity, gᵀZ⁻¹g = (g·g − |L⁻¹k|²)/λ, where k holds g's products with the t past vectors, and
L Lᵀ = K + λI for their Gram matrix K. L is stored in square tiles, and every loop stops at the last tile in use, so
that the cost follows t and not the capacity.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.linalg import map_matrices, solve_lower
from neuralucb_jax._core.loops import batch_max, fori_loop, scan, scan_pieces
from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.settings import check_count
from neuralucb_jax._core.trees import put
from neuralucb_jax.covariances.base import Covariance
from neuralucb_jax.covariances.features import Features

FORGOTTEN_PART = 4  # a full buffer drops 1 in this many rows, so that L is rebuilt rarely


class KernelFit(NamedTuple):
    """A kernel regression on the past vectors."""

    rewards: Array  # [slots], r
    whitened: Array  # [slots], L⁻¹r


@saved_as(
    past="past", tiles="tiles", inverses="inverses", count="count", regularization="regularization", log_det="log_det"
)
class Dual(Covariance):
    """The exact Z⁻¹ in kernel form, for networks too large for a matrix.

    Args:
        capacity: the past vectors that it keeps. When it is full, it forgets the oldest quarter.
    """

    holds_rows = True

    capacity: int = struct.field(pytree_node=False, default=10_000)
    past: Any = None  # the factors [slots, 1, ·] of the past vectors, oldest first
    tiles: Any = None  # [tiles, τ, τ], L's lower triangle, row after row
    inverses: Any = None  # [slots, τ], the inverse of each tile on L's diagonal
    count: Any = None
    log_det: Any = None

    def init(self, example: Features) -> Self:
        capacity = check_count("capacity", self.capacity)
        across = -(-capacity // (sizes.WIDE_TILE if capacity > sizes.WIDE_TILES_FROM else sizes.NARROW_TILE))
        tile, dtype = -(-capacity // across), example.dtype
        tile += -tile % sizes.TILE_MULTIPLE
        slots, num_tiles = across * tile, _first_tile(across)
        example = jax.eval_shape(Features.expanded, example)
        per_slot = sum(side.shape[-1] for side in jax.tree.leaves(example.factors))
        check_fits(
            (num_tiles * tile**2 + slots * (tile + per_slot)) * dtype.itemsize,
            f"The dual form needs {{size}} for buffer_size={capacity:,}",
            "Use a smaller buffer_size.",
        )
        past = jax.tree.map(lambda side: jnp.zeros((slots, 1, side.shape[-1]), dtype), example.factors)
        tiles, inverses, log_det = (jnp.zeros(shape, dtype) for shape in ((num_tiles, tile, tile), (slots, tile), ()))
        return self.replace(past=past, tiles=tiles, inverses=inverses, count=jnp.int32(0), log_det=log_det)

    @property
    def num_slots(self) -> int:
        """The capacity, rounded up to whole tiles."""
        return len(self.inverses)

    def prepare(self, features: Features) -> Features:
        return features.expanded().replace(whitened=self._whiten(features))

    def variance(self, features: Features) -> Array:
        return jnp.maximum(self._left_over(features), 0) / self.regularization

    def inner_products(self, features: Features) -> Array:
        """Returns gᵀZ⁻¹g′ for every pair of prepared vectors: [rows · arms, rows · arms]."""
        whitened = features.whitened.reshape(-1, self.num_slots)
        prior = jnp.broadcast_to(features.gram(features), features.shape * 2).reshape(len(whitened), -1)
        return (prior - self._inner(whitened, whitened)) / self.regularization

    def add(self, features: Features) -> Self:
        return self.add_if(features, jnp.bool(True))

    def add_if(self, features: Features, valid: Array) -> Self:
        return self.add_rows(features, valid[None])

    def add_rows(self, features: Features, valid: Array) -> Self:
        return self.regress(features, valid, None, None)[0]

    def regress(self, features: Features, valid: Array, rewards: Any, fit: Any) -> tuple[Self, Any]:
        """Does `add_rows`, and extends a `KernelFit` by the rows' `rewards`, unless both are None."""
        most = min(sizes.ROWS_ADDED, max(self.capacity // FORGOTTEN_PART, 1))  # so that it forgets only older rows

        def piece(carry: tuple[Self, Any], rows: tuple[Features, Array, Any]) -> tuple[tuple[Self, Any], None]:
            return carry[0].regress_few(*rows, carry[1], is_prepared=len(valid) <= most), None

        return scan_pieces(piece, (self, fit), (features, valid, rewards), most)[0]

    def regress_few(
        self, features: Features, valid: Array, rewards: Any, fit: Any, is_prepared: bool
    ) -> tuple[Self, Any]:
        """Does `regress` for rows that enter in one step. Unless this Z has prepared them, it does so anew."""
        is_full = self.count + jnp.sum(valid, dtype=jnp.int32) > self.capacity
        forgotten, is_outdated = is_full * jnp.int32(-(-self.capacity // FORGOTTEN_PART)), is_full | (not is_prepared)
        self = self._rebuild(features.kernel, is_full, forgotten, 1.0)
        whitened = jnp.where(is_outdated, self._whiten(features, only_if=is_outdated), features.whitened)
        grown, corner, slots = self._append(features := features.replace(whitened=whitened), valid)
        if fit is None:
            return grown, None
        past = fit.rewards.at[jnp.arange(self.num_slots) + forgotten].get(mode="clip")
        old = jnp.where(is_full, self.whiten_rewards(past, only_if=is_full), fit.whitened)
        errors = jnp.where(valid, rewards - self.dot(old, features)[:, 0], 0)
        new = errors / corner[0] if len(errors) == 1 else map_matrices(solve_lower, corner[None], errors[None])[0]
        return grown, KernelFit(past.at[slots].set(rewards, mode="drop"), old.at[slots].set(new, mode="drop"))

    def faded(self, kept: Array, kernel: Any = None) -> Self:
        return self._rebuild(kernel, kept < 1, 0, kept)

    def with_arms(self, change: ArmChange, like: Self) -> Self:
        return change.resized(self, like, 0)

    def dot(self, weights: Array, features: Features) -> Array:
        """Returns the kernel regression's mean (L⁻¹k)·(L⁻¹r) [rows, arms], given L⁻¹r."""
        return self._over_tiles(jnp.matmul, features.whitened, weights)

    def whiten_rewards(self, rewards: Array, only_if: Array) -> Array:
        """Returns L⁻¹r [slots]."""
        return self._solve(lambda i: self._part(rewards, i)[None], 1, only_if)[0]

    def _solve(self, right: Callable[[Array], Array], size: int, only_if: Array | bool = True) -> Array:
        """Returns L⁻¹k [size, slots] by forward substitution, and 0 in the unused slots.

        `right(i)` gives the part [size, τ] of the vectors k that lies in the i-th tile.
        """
        tile = self.tiles.shape[-1]

        def fill(i: Array, solved: Array) -> Array:
            k = fori_loop(i, lambda j, k: k - self._part(solved, j) @ self.tiles[_first_tile(i) + j].T, right(i))
            used = i * tile + jnp.arange(tile) < self.count
            k, inverse = jnp.where(used, k, 0), self._part(self.inverses, i, 0)
            # The inverse and one correction are as accurate as a triangular solve. On a CPU that is LAPACK's, whose
            # threads go on spinning and halve the speed of every product here.
            part = jnp.where(used, k @ inverse.T, 0)
            residual = jnp.where(used, k - part @ self.tiles[_first_tile(i) + i].T, 0)
            part += jnp.where(used, residual @ inverse.T, 0)
            return lax.dynamic_update_slice_in_dim(solved, part, i * tile, 1)

        across = batch_max(jnp.where(only_if, -(-self.count // tile), 0))
        return fori_loop(across, fill, jnp.zeros((size, self.num_slots), self.tiles.dtype))

    def _rebuild(self, kernel: Any, due: Array, first: Array | int, kept: Array | float) -> Self:
        """If `due`, starts again from the past vectors from `first` on, faded to the share `kept`."""
        remaining = jnp.where(due, self.count - first, 0)
        size = min(sizes.ROWS_ADDED, self.capacity)

        def again(chunk: Array, self: Self) -> Self:
            # A chunk is read before it is written, and never lies below the slots written so far.
            index = chunk * size + jnp.arange(size)
            factors = jax.tree.map(lambda x: x.at[first + index].get(mode="clip"), self.past)
            features = self.prepare(Features(factors, kernel=kernel).scaled(kept**0.5))
            return self._append(features, index < remaining)[0]

        emptied = self.replace(count=jnp.where(due, 0, self.count), log_det=jnp.where(due, 0, self.log_det))
        return fori_loop(batch_max(-(-remaining // size)), again, emptied)

    def _append(self, features: Features, valid: Array) -> tuple[Self, Array, Array]:
        """Gives L a row for each `valid` [rows] vector, by one step of a blocked Cholesky factorisation.

        Also returns the corner [rows, rows] of L that they have among themselves, and their slots.
        """
        features, tile = features.where(valid), self.tiles.shape[-1]
        rows, slots = len(valid), self.num_slots
        whitened, prior = features.whitened[:, 0], features.squared_norm()[:, 0]
        schur = features.gram(features)[:, 0, :, 0] - self._inner(whitened, whitened)
        corner, variances = _cholesky(schur, prior, self.regularization)
        # The test of the diagonal is always true. It orders the writes after the reads, so XLA can write in place.
        slot = jnp.where(valid & (jnp.diagonal(corner) != 0), self.count + jnp.cumsum(valid) - 1, slots)
        new_rows = whitened.at[:, slot].set(corner, mode="drop")

        across = jnp.arange(slots // tile)
        within = valid[:, None] & (across <= (slot // tile)[:, None])
        tile_index = jnp.where(within, _first_tile(slot // tile)[:, None] + across, len(self.tiles))
        tiles = self.tiles.at[tile_index, (slot % tile)[:, None]].set(new_rows.reshape(rows, -1, tile), mode="drop")
        grown = self.replace(
            past=jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), self.past, features.factors),
            tiles=tiles,
            inverses=self._inverses_with(new_rows, slot),
            count=self.count + jnp.sum(valid, dtype=jnp.int32),
            log_det=self.log_det + jnp.sum(jnp.log1p(variances)),
        )
        return grown, corner, slot

    def _inverses_with(self, new_rows: Array, slot: Array) -> Array:
        """Extends the diagonal tiles' inverses by `new_rows` [rows, slots] of L. A slot past the end is skipped."""
        tile = self.tiles.shape[-1]

        def extend(inverses: Array, new: tuple[Array, Array]) -> tuple[Array, None]:
            (row, slot), (i, within) = new, jnp.divmod(new[1], tile)
            before = jnp.where(jnp.arange(tile) < within, self._part(row, i), 0) @ self._part(inverses, i, 0)
            return inverses.at[slot].set(((jnp.arange(tile) == within) - before) / row[slot], mode="drop"), None

        return scan(extend, self.inverses, (new_rows, slot))[0]

    def _left_over(self, features: Features) -> Array:
        """Returns g·g − |L⁻¹k|²: [rows, arms]."""
        return features.squared_norm() - self._over_tiles(lambda v: jnp.sum(v**2, axis=-1), features.whitened)

    def _inner(self, a: Array, b: Array) -> Array:
        return self._over_tiles(lambda a, b: a @ b.T, a, b)

    def _over_tiles(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Sums `function` of each tile's part of the arrays [..., slots], over the tiles in use."""

        def term(i: Any) -> Array:
            return function(*(self._part(x, i) for x in arrays))

        across = batch_max(-(-self.count // self.tiles.shape[-1]))
        return fori_loop(across, lambda i, total: total + term(i), jnp.zeros_like(jax.eval_shape(term, 0)))

    def _part(self, x: Array, i: Any, axis: int = -1) -> Array:
        """Returns the slots of x that lie in the i-th tile."""
        return lax.dynamic_slice_in_dim(x, i * self.tiles.shape[-1], self.tiles.shape[-1], axis)

    def _whiten(self, features: Features, only_if: Array | bool = True) -> Array:
        """Returns L⁻¹k: [rows, arms, slots]."""
        rows, arms = features.shape

        def products(i: Array) -> Array:
            past = Features(jax.tree.map(lambda x: self._part(x, i, 0), self.past), kernel=features.kernel)
            return past.gram(features).reshape(-1, rows * arms).T

        return self._solve(products, rows * arms, only_if).reshape(rows, arms, -1)


def _first_tile(row: Any) -> Any:
    return row * (row + 1) // 2


def _pivot(left_over: Array, prior: Array, regularization: Array) -> Array:
    """Returns a new vector's diagonal entry in the Cholesky factor of K + λI, from g·g − |L⁻¹k|² and g·g."""
    ridge = jnp.maximum(regularization, sizes.LEAST_RIDGE_ROUNDINGS * jnp.finfo(prior.dtype).eps * prior)
    return jnp.sqrt(jnp.abs(left_over) + ridge)


def _cholesky(schur: Array, prior: Array, regularization: Array) -> tuple[Array, Array]:
    """Returns the factor of `schur` + λI, and each row's gᵀZ⁻¹g given those before it.

    A library's Cholesky gives NaN where rounding leaves a pivot negative. This one goes on.
    """
    index = jnp.arange(len(schur))

    def step(upper: Array, i: Array) -> tuple[Array, Array]:
        left_over = schur[i] - upper[:, i] @ upper
        pivot = _pivot(left_over[i], prior[i], regularization)
        row = jnp.where(index > i, left_over / pivot, jnp.where(index == i, pivot, 0))
        return put(upper, i, row), jnp.maximum(left_over[i], 0) / regularization

    upper, variances = scan(step, jnp.zeros_like(schur), index)
    return upper.T, variances
