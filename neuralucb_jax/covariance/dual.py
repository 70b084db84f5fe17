"""The exact Z⁻¹ in kernel form, for vectors too long for a matrix.

By Woodbury's identity, gᵀZ⁻¹g = (g·g − |W k|²)/λ, where k holds g's products with the t past vectors, and the lower
triangular W has WᵀW = (K + λI)⁻¹ for their Gram matrix K. W is stored in square tiles, and every loop stops at the
last tile in use, so that the cost follows t and not the capacity.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.tracing import batch_max
from neuralucb_jax.covariance.base import fading
from neuralucb_jax.covariance.features import Factor, Features

_TILE = 256
_REBUILD_ROWS = 64
# g·g − |W k|² is lost in rounding when λ is below about this many roundings of g·g. Such a row gets that much ridge.
_LEAST_RIDGE = 100


class DualCovariance(struct.PyTreeNode):
    """The past vectors, oldest first, and W. When full, it forgets the oldest quarter."""

    past: tuple[Factor, ...]  # [slots, 1, ·]
    rewards: Array  # [slots], for `regress`
    tiles: Array  # [tiles, τ, τ], W's lower triangle, row after row
    count: Array
    regularization: Array
    log_det: Array
    capacity: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, example: Features, regularization: Array, capacity: int) -> Self:
        """Returns λI, with room for `capacity` observations."""
        across = -(-capacity // _TILE)
        tile, dtype = -(-capacity // across), example.dtype
        tile += -tile % 16
        slots, num_tiles = across * tile, _first_tile(across)
        per_slot = sum(side.shape[-1] for side in jax.tree.leaves(example))
        check_fits(
            (num_tiles * tile**2 + slots * per_slot) * dtype.itemsize,
            f"The dual form needs {{size}} for buffer_size={capacity:,}",
            "Use a smaller buffer_size.",
        )
        past = jax.tree.map(lambda side: jnp.zeros((slots, 1, side.shape[-1]), dtype), example.factors)
        tiles = jnp.zeros((num_tiles, tile, tile), dtype)
        return cls(past, jnp.zeros(slots, dtype), tiles, jnp.int32(0), regularization, jnp.zeros((), dtype), capacity)

    def variance(self, features: Features) -> Array:
        explained = jnp.sum(self._whiten(features) ** 2, axis=0).reshape(features.shape)
        return jnp.maximum(features.squared_norm() - explained, 0) / self.regularization

    def add(self, features: Features, valid: Array, discount: Array | None) -> Self:
        return self.regress(self.init_weights(), features, jnp.zeros(len(valid), features.dtype), valid, discount)[0]

    def scratch(self, features: Features, num_picks: int) -> "_Scratch":
        rows, arms = features.shape
        whitened = self._whiten(features)
        left_over = features.squared_norm() - jnp.sum(whitened**2, axis=0).reshape(rows, arms)
        picks = jnp.zeros((num_picks, rows, arms), features.dtype)
        return _Scratch(features, whitened, left_over, picks, self.regularization)

    def headroom(self) -> Array:
        return self.capacity - self.count

    def init_weights(self) -> Array:
        return jnp.zeros_like(self.rewards)

    def predict(self, weights: Array, features: Features) -> Array:
        return (weights @ self._products(features).reshape(len(weights), -1)).reshape(features.shape)

    def regress(
        self, weights: Array, features: Features, rewards: Array, valid: Array, discount: Array | None
    ) -> tuple[Self, Array]:
        """The weights are (K + λI)⁻¹ r, one for each past vector."""
        kept = jnp.ones((), features.dtype)
        if discount is not None:
            kept, shares = fading(valid, discount)
            features, rewards = features.scaled(jnp.sqrt(shares)), rewards * jnp.sqrt(shares)
        # Forgetting follows the count alone, so a batch leaves the same rows as its members would one by one.
        total = self.count + jnp.sum(valid, dtype=jnp.int32)
        quarter = -(-self.capacity // 4)
        forgotten = -(-jnp.maximum(total - self.capacity, 0) // quarter) * quarter
        valid &= self.count + jnp.cumsum(valid) > forgotten
        self, weights = self._rebuild(weights, features, (forgotten > 0) | (kept < 1), forgotten, kept)
        return self._append(weights, features, rewards, valid)

    def _rebuild(self, weights: Array, like: Features, due: Array, first: Array, kept: Array) -> tuple[Self, Array]:
        """If `due`, starts again from the past vectors from `first` on, faded to the share `kept`."""
        remaining = jnp.where(due, self.count - first, 0)
        size = min(_REBUILD_ROWS, self.capacity)

        def again(chunk: Array, carry: tuple[Self, Array]) -> tuple[Self, Array]:
            # A chunk is read before it is written, and never lies below the slots written so far.
            z, weights = carry
            index = chunk * size + jnp.arange(size)
            factors, rewards = jax.tree.map(lambda x: x.at[first + index].get(mode="clip"), (z.past, z.rewards))
            features = like.replace(factors=factors).scaled(jnp.sqrt(kept))
            return z._append(weights, features, rewards * jnp.sqrt(kept), index < remaining)

        emptied = self.replace(count=jnp.where(due, 0, self.count), log_det=jnp.where(due, 0, self.log_det))
        return lax.fori_loop(0, batch_max(-(-remaining // size)), again, (emptied, jnp.where(due, 0, weights)))

    def _append(self, weights: Array, features: Features, rewards: Array, valid: Array) -> tuple[Self, Array]:
        """Gives W a row for each valid vector, by one step of a blocked Cholesky factorisation."""
        features, tile = features.where(valid), self.tiles.shape[-1]
        rows, slots = len(valid), len(self.rewards)
        slot = jnp.where(valid, self.count + jnp.cumsum(valid) - 1, slots)
        whitened = self._whiten(features)
        prior = features.squared_norm()[:, 0]
        schur = features.gram(features)[:, 0, :, 0] - whitened.T @ whitened
        inverse, variances = _inverse_cholesky(schur, prior, self.regularization)
        new_rows = inverse @ (-self._times_w(whitened.T)).at[jnp.arange(rows), slot].set(1, mode="drop")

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
            count=self.count + jnp.sum(valid, dtype=jnp.int32),
            log_det=self.log_det + jnp.sum(jnp.log1p(variances)),
        )
        return grown, weights + (new_rows @ all_rewards) @ new_rows

    def _in_use(self) -> tuple[Array, Array]:
        """Returns how many rows of tiles hold observations, and which slots do: [tiles across, τ, 1]."""
        tile = self.tiles.shape[-1]
        return batch_max(-(-self.count // tile)), (jnp.arange(len(self.rewards)) < self.count).reshape(-1, tile, 1)

    def _products(self, features: Features) -> Array:
        """Returns k for each row and arm: [tiles across, τ, rows * arms]."""
        across, used = self._in_use()
        tile = used.shape[1]

        def fill(i: Array, products: Array) -> Array:
            past = features.replace(
                factors=jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * tile, tile), self.past)
            )
            block = jnp.where(used[i], past.gram(features).reshape(tile, -1), 0)
            return lax.dynamic_update_index_in_dim(products, block, i, 0)

        rows, arms = features.shape
        return lax.fori_loop(0, across, fill, jnp.zeros((len(used), tile, rows * arms), features.dtype))

    def _whiten(self, features: Features) -> Array:
        """Returns W k: [slots, rows * arms]."""
        across, used = self._in_use()

        def fill(step: Array, k: Array) -> Array:
            i = across - 1 - step  # from the bottom up, since a row needs only the products above it
            total = lax.fori_loop(
                0, i + 1, lambda j, s: s + self.tiles[_first_tile(i) + j] @ k[j], jnp.zeros_like(k[0])
            )
            return lax.dynamic_update_index_in_dim(k, jnp.where(used[i], total, 0), i, 0)

        return lax.fori_loop(0, across, fill, self._products(features)).reshape(len(self.rewards), -1)

    def _times_w(self, rows: Array) -> Array:
        """Returns `rows` [n, slots], which are zero in the unused slots, times W."""
        across, used = self._in_use()

        def fill(j: Array, x: Array) -> Array:
            total = lax.fori_loop(
                j, across, lambda i, s: s + x[i] @ self.tiles[_first_tile(i) + j], jnp.zeros_like(x[0])
            )
            return lax.dynamic_update_index_in_dim(x, total, j, 0)

        tiled = rows.reshape(len(rows), len(used), -1).swapaxes(0, 1)
        return lax.fori_loop(0, across, fill, tiled).swapaxes(0, 1).reshape(rows.shape)


def _first_tile(row: Any) -> Any:
    return row * (row + 1) // 2


def _pivot(left_over: Array, prior: Array, regularization: Array) -> Array:
    """Returns a new vector's diagonal entry in the Cholesky factor of K + λI, from g·g − |W k|² and g·g."""
    ridge = jnp.maximum(regularization, _LEAST_RIDGE * jnp.finfo(prior.dtype).eps * prior)
    return jnp.sqrt(jnp.abs(left_over) + ridge)


def _inverse_cholesky(schur: Array, prior: Array, regularization: Array) -> tuple[Array, Array]:
    """Returns L⁻¹ for L Lᵀ = `schur` + λI, and each row's gᵀZ⁻¹g given those before it.

    A library's Cholesky gives NaN where rounding leaves a pivot negative. This one goes on.
    """
    size = len(schur)

    def step(inverse: Array, i: Array) -> tuple[Array, Array]:
        w = inverse @ schur[i]
        left_over = schur[i, i] - jnp.sum(w**2)
        row = (jax.nn.one_hot(i, size, dtype=w.dtype) - w @ inverse) / _pivot(left_over, prior[i], regularization)
        return lax.dynamic_update_index_in_dim(inverse, row, i, 0), jnp.maximum(left_over, 0) / regularization

    return lax.scan(step, jnp.zeros_like(schur), jnp.arange(size))


class _Scratch(struct.PyTreeNode):
    """Extends W k by one entry for each pick."""

    features: Features
    whitened: Array  # [slots, rows * arms]
    left_over: Array  # [rows, arms], g·g − |W k|²
    picks: Array  # [picks, rows, arms]
    regularization: Array

    def variance(self, row: Array) -> Array:
        return jnp.maximum(self.left_over[row], 0) / self.regularization

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:
        picked, shape = self.features.pick(row, arm), self.left_over.shape
        explained = (self.whitened[:, row * shape[1] + arm] @ self.whitened).reshape(shape)
        explained += jnp.tensordot(self.picks[:, row, arm], self.picks, 1)
        pivot = _pivot(self.left_over[row, arm], picked.squared_norm()[0, 0], self.regularization)
        entry = jnp.where(valid, (picked.gram(self.features)[0, 0] - explained) / pivot, 0)
        picks = lax.dynamic_update_index_in_dim(self.picks, entry, slot, 0)
        return self.replace(left_over=self.left_over - entry**2, picks=picks)
