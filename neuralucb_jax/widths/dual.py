"""The exact Z⁻¹ in kernel form, for vectors too long for a matrix.

By Woodbury's identity, gᵀZ⁻¹g = (g·g − |L⁻¹k|²)/λ, where k holds g's products with the t past vectors, and
L Lᵀ = K + λI for their Gram matrix K. L is stored in square tiles, and every loop stops at the last tile in use, so
that the cost follows t and not the capacity.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.tracing import batch_max
from neuralucb_jax.widths.base import faded
from neuralucb_jax.widths.features import Factor, Features

_REBUILD_ROWS = 64
_FEW_CANDIDATES = 256  # up to this many, all their products are taken at once
# g·g − |L⁻¹k|² is lost in rounding when λ is below about this many roundings of g·g. Such a row gets that much ridge.
_LEAST_RIDGE = 100


class DualCovariance(struct.PyTreeNode):
    """The past vectors, oldest first, and L. When full, it forgets the oldest quarter."""

    past: tuple[Factor, ...]  # [slots, 1, ·]
    rewards: Array  # [slots], for `regress`
    tiles: Array  # [tiles, τ, τ], L's lower triangle, row after row
    inverses: Array  # [slots, τ], the inverse of each tile on L's diagonal
    count: Array
    regularization: Array
    log_det: Array
    capacity: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, example: Features, regularization: Array, capacity: int) -> Self:
        """Returns λI, with room for `capacity` observations."""
        across = -(-capacity // (512 if capacity > 4096 else 256))  # wide tiles multiply faster, and waste more
        tile, dtype = -(-capacity // across), example.dtype
        tile += -tile % 16
        slots, num_tiles = across * tile, _first_tile(across)
        per_slot = sum(side.shape[-1] for side in jax.tree.leaves(example.factors))
        check_fits(
            (num_tiles * tile**2 + slots * (tile + per_slot)) * dtype.itemsize,
            f"The dual form needs {{size}} for buffer_size={capacity:,}",
            "Use a smaller buffer_size.",
        )
        past = jax.tree.map(lambda side: jnp.zeros((slots, 1, side.shape[-1]), dtype), example.factors)
        rewards, tiles, inverses, log_det = (
            jnp.zeros(shape, dtype) for shape in (slots, (num_tiles, tile, tile), (slots, tile), ())
        )
        return cls(past, rewards, tiles, inverses, jnp.int32(0), regularization, log_det, capacity)

    def prepare(self, features: Features) -> Features:
        return features.replace(whitened=self._whiten(features))

    def variance(self, features: Features) -> Array:
        return jnp.maximum(self._left_over(features), 0) / self.regularization

    def add(self, features: Features, valid: Array, discount: Array | None) -> Self:
        return self.regress(self.init_weights(), features, jnp.zeros(len(valid), features.dtype), valid, discount)[0]

    def scratch(self, features: Features, num_picks: int) -> "_Scratch":
        rows, arms = features.shape
        whitened = features.whitened.reshape(rows * arms, -1)
        explained = self._inner(whitened, whitened) if len(whitened) <= _FEW_CANDIDATES else None
        picks = jnp.zeros((num_picks, rows, arms), features.dtype)
        return _Scratch(self, features, explained, self._left_over(features), picks)

    def headroom(self) -> Array:
        return self.capacity - self.count

    def init_weights(self) -> Array:
        return jnp.zeros_like(self.rewards)

    def predict(self, weights: Array, features: Features) -> Array:
        return self._over_tiles(jnp.matmul, features.whitened, weights)

    def regress(
        self, weights: Array, features: Features, rewards: Array, valid: Array, discount: Array | None
    ) -> tuple[Self, Array]:
        """The weights are L⁻¹r, one for each past vector."""
        kept = jnp.ones((), features.dtype)
        if discount is not None:
            kept, features, factors = faded(features, valid, discount)
            rewards *= factors
        # Forgetting follows the count alone, so a batch leaves the same rows as its members would one by one.
        total = self.count + jnp.sum(valid, dtype=jnp.int32)
        quarter = -(-self.capacity // 4)
        forgotten = -(-jnp.maximum(total - self.capacity, 0) // quarter) * quarter
        valid &= self.count + jnp.cumsum(valid) > forgotten
        due = (forgotten > 0) | (kept < 1)
        self, weights = self._rebuild(weights, features, due, forgotten, kept)
        whitened = jnp.where(due, self._whiten(features, only_if=due), features.whitened)
        return self._append(weights, features.replace(whitened=whitened), rewards, valid)

    def _rebuild(self, weights: Array, like: Features, due: Array, first: Array, kept: Array) -> tuple[Self, Array]:
        """If `due`, starts again from the past vectors from `first` on, faded to the share `kept`."""
        remaining = jnp.where(due, self.count - first, 0)
        size = min(_REBUILD_ROWS, self.capacity)

        def again(chunk: Array, carry: tuple[Self, Array]) -> tuple[Self, Array]:
            # A chunk is read before it is written, and never lies below the slots written so far.
            z, weights = carry
            index = chunk * size + jnp.arange(size)
            factors, rewards = jax.tree.map(lambda x: x.at[first + index].get(mode="clip"), (z.past, z.rewards))
            features = z.prepare(Features(factors, kernel=like.kernel).scaled(jnp.sqrt(kept)))
            return z._append(weights, features, rewards * jnp.sqrt(kept), index < remaining)

        emptied = self.replace(count=jnp.where(due, 0, self.count), log_det=jnp.where(due, 0, self.log_det))
        return lax.fori_loop(0, batch_max(-(-remaining // size)), again, (emptied, jnp.where(due, 0, weights)))

    def _append(self, weights: Array, features: Features, rewards: Array, valid: Array) -> tuple[Self, Array]:
        """Gives L a row for each valid vector, by one step of a blocked Cholesky factorisation."""
        features, tile = features.where(valid), self.tiles.shape[-1]
        rows, slots = len(valid), len(self.rewards)
        whitened, prior = features.whitened[:, 0], features.squared_norm()[:, 0]
        schur = features.gram(features)[:, 0, :, 0] - self._inner(whitened, whitened)
        corner, variances = _cholesky(schur, prior, self.regularization)
        # Every pivot is positive. Asking makes the writes wait for all the reads, so that they can be in place.
        slot = jnp.where(valid & (jnp.diagonal(corner) != 0), self.count + jnp.cumsum(valid) - 1, slots)
        new_rows = whitened.at[:, slot].set(corner, mode="drop")
        errors = jnp.where(valid, rewards, 0) - self._over_tiles(jnp.matmul, whitened, weights)

        across = jnp.arange(slots // tile)
        within = valid[:, None] & (across <= (slot // tile)[:, None])
        tile_index = jnp.where(within, _first_tile(slot // tile)[:, None] + across, len(self.tiles))
        tiles = self.tiles.at[tile_index, (slot % tile)[:, None]].set(new_rows.reshape(rows, -1, tile), mode="drop")
        past, all_rewards = jax.tree.map(
            lambda old, new: old.at[slot].set(new, mode="drop"), (self.past, self.rewards), (features.factors, rewards)
        )
        grown = self.replace(
            past=past,
            rewards=all_rewards,
            tiles=tiles,
            inverses=self._inverses_with(new_rows, slot),
            count=self.count + jnp.sum(valid, dtype=jnp.int32),
            log_det=self.log_det + jnp.sum(jnp.log1p(variances)),
        )
        return grown, weights.at[slot].set(solve_triangular(corner, errors, lower=True), mode="drop")

    def _inverses_with(self, new_rows: Array, slot: Array) -> Array:
        """Extends the diagonal tiles' inverses by `new_rows` [rows, slots] of L. A slot past the end is skipped."""
        tile = self.tiles.shape[-1]

        def extend(inverses: Array, new: tuple[Array, Array]) -> tuple[Array, None]:
            (row, slot), (i, within) = new, jnp.divmod(new[1], tile)
            before = jnp.where(jnp.arange(tile) < within, self._part(row, i), 0) @ self._part(inverses, i, 0)
            return inverses.at[slot].set(((jnp.arange(tile) == within) - before) / row[slot], mode="drop"), None

        return lax.scan(extend, self.inverses, (new_rows, slot))[0]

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
        return lax.fori_loop(0, across, lambda i, total: total + term(i), jnp.zeros_like(jax.eval_shape(term, 0)))

    def _part(self, x: Array, i: Any, axis: int = -1) -> Array:
        return lax.dynamic_slice_in_dim(x, i * self.tiles.shape[-1], self.tiles.shape[-1], axis)

    def _whiten(self, features: Features, only_if: Array | bool = True) -> Array:
        """Returns L⁻¹k by forward substitution: [rows, arms, slots], and 0 in the unused slots."""
        (rows, arms), tile = features.shape, self.tiles.shape[-1]

        def fill(i: Array, solved: Array) -> Array:
            past = Features(jax.tree.map(lambda x: self._part(x, i, 0), self.past), kernel=features.kernel)
            k = past.gram(features).reshape(tile, rows * arms).T
            k = lax.fori_loop(0, i, lambda j, k: k - self._part(solved, j) @ self.tiles[_first_tile(i) + j].T, k)
            used = i * tile + jnp.arange(tile) < self.count
            k, inverse = jnp.where(used, k, 0), self._part(self.inverses, i, 0)
            # The inverse and one correction are as accurate as a triangular solve. On a CPU that is LAPACK's, whose
            # threads go on spinning and halve the speed of every product here.
            part = jnp.where(used, k @ inverse.T, 0)
            residual = jnp.where(used, k - part @ self.tiles[_first_tile(i) + i].T, 0)
            part += jnp.where(used, residual @ inverse.T, 0)
            return lax.dynamic_update_slice_in_dim(solved, part, i * tile, 1)

        across = batch_max(jnp.where(only_if, -(-self.count // tile), 0))
        solved = lax.fori_loop(0, across, fill, jnp.zeros((rows * arms, len(self.rewards)), features.dtype))
        return solved.reshape(rows, arms, -1)


def _first_tile(row: Any) -> Any:
    return row * (row + 1) // 2


def _pivot(left_over: Array, prior: Array, regularization: Array) -> Array:
    """Returns a new vector's diagonal entry in the Cholesky factor of K + λI, from g·g − |L⁻¹k|² and g·g."""
    ridge = jnp.maximum(regularization, _LEAST_RIDGE * jnp.finfo(prior.dtype).eps * prior)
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
        return lax.dynamic_update_index_in_dim(upper, row, i, 0), jnp.maximum(left_over[i], 0) / regularization

    upper, variances = lax.scan(step, jnp.zeros_like(schur), index)
    return upper.T, variances


class _Scratch(struct.PyTreeNode):
    """Extends L⁻¹k by one entry for each pick."""

    covariance: DualCovariance
    features: Features
    explained: Array | None  # [rows * arms, rows * arms], the products of the candidates' L⁻¹k
    left_over: Array  # [rows, arms]
    picks: Array  # [picks, rows, arms]

    def variance(self, row: Array) -> Array:
        return jnp.maximum(self.left_over[row], 0) / self.covariance.regularization

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:
        picked, shape = self.features.pick(row, arm), self.left_over.shape
        if self.explained is None:
            explained = self.covariance._over_tiles(jnp.matmul, self.features.whitened, picked.whitened[0, 0])
        else:
            explained = self.explained[row * shape[1] + arm].reshape(shape)
        explained += jnp.tensordot(self.picks[:, row, arm], self.picks, 1)
        pivot = _pivot(self.left_over[row, arm], picked.squared_norm()[0, 0], self.covariance.regularization)
        entry = jnp.where(valid, (picked.gram(self.features)[0, 0] - explained) / pivot, 0)
        picks = lax.dynamic_update_index_in_dim(self.picks, entry, slot, 0)
        return self.replace(left_over=self.left_over - entry**2, picks=picks)
