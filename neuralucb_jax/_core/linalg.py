"""Factorisations that are safe under `vmap`, and sums and products over rows that each belong to one block."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.tracing import exact

T = TypeVar("T")


def map_matrices(function: Callable[..., T], *stacks: Array) -> T:
    """Maps a function that calls LAPACK over the first axis.

    Batched LAPACK calls side by side can deadlock jaxlib 0.10.2, so a CPU takes one matrix at a time.
    """
    single = jax.custom_batching.sequential_vmap(function)

    def in_turn(*stacks: Array) -> T:
        if len(stacks[0]) == 1:
            return jax.tree.map(lambda x: x[None], single(*(x[0] for x in stacks)))
        return lax.map(lambda matrices: single(*matrices), stacks)

    return lax.platform_dependent(*stacks, cpu=in_turn, default=jax.vmap(function))


def cholesky(matrix: Array) -> Array:
    """Returns the lower triangular L with L Lᵀ = `matrix`, of which only the lower triangle is read."""
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


solve_lower = functools.partial(jax.scipy.linalg.solve_triangular, lower=True)


@exact
def block_products(matrices: Array, owners: Array, vectors: Array) -> Array:
    """Multiplies each of `vectors` [rows, j] by the one of `matrices` [blocks, i, j] that owns it: [rows, i]."""
    (blocks, i, j), rows = matrices.shape, len(vectors)
    if blocks == 1:
        return (matrices[0] @ vectors.T).T
    if _is_few(matrices, rows):
        products = (vectors @ matrices.reshape(-1, j).T).reshape(rows, blocks, i)
        return jnp.take_along_axis(products, owners[:, None, None], axis=1, mode="promise_in_bounds")[:, 0]
    places, tile_owners, (tiles,) = _tiled(owners, blocks, vectors)
    return (tiles @ matrices[tile_owners].mT).reshape(-1, i)[places]


@exact
def transposed_products(matrices: Array, owners: Array, vectors: Array) -> Array:
    """Does `block_products` with the matrices' transposes, which for few blocks need not be formed."""
    if not _is_few(matrices, len(owners)) and len(matrices) > 1:
        return block_products(matrices.mT, owners, vectors)
    spread = jnp.where(owners[:, None, None] == np.arange(len(matrices))[:, None], vectors[:, None], 0)
    return spread.reshape(len(owners), -1) @ matrices.reshape(-1, matrices.shape[-1])


@exact
def add_outer_products(totals: Array, owners: Array, left: Array, right: Array) -> Array:
    """Adds each row's `left` [rows, i] times its `right` [rows, j] to its owner among `totals` [blocks, i, j]."""
    if len(totals) == 1:
        return totals + left.T @ right
    if _is_few(totals, len(owners)):
        spread = jnp.where(np.arange(len(totals))[:, None, None] == owners, left.T, 0)
        return totals + (spread.reshape(-1, len(right)) @ right).reshape(totals.shape)
    _, tile_owners, (lefts, rights) = _tiled(owners, len(totals), left, right)
    return totals.at[tile_owners].add(lefts.mT @ rights)


@exact
def block_sums(num_blocks: int, owners: Array, weights: Array, vectors: Array) -> Array:
    """Returns each block's weighted sum [blocks, n] of the `vectors` [rows, n] that it owns."""
    return jnp.where(np.arange(num_blocks)[:, None] == owners, weights, 0) @ vectors


def _is_few(matrices: Array, rows: int) -> bool:
    """Says whether to multiply every row with every block, which for few small blocks beats sorting the rows."""
    blocks, i, j = matrices.shape
    fills_tiles = rows >= sizes.FULL_TILE * blocks and (blocks - 2) * i * j > sizes.FEW_BLOCKS_SIZE // 4
    return matrices.size <= sizes.FEW_BLOCKS_SIZE and not fills_tiles


def _tiled(owners: Array, num_blocks: int, *columns: Array) -> tuple[Array, Array, Any]:
    """Sorts rows into tiles of one size that each have one owner, so that a batched product can take them.

    Returns each row's place among all tiles, each tile's owner, and the columns as [tiles, size, ·], padded with zeros.
    """
    rows = len(owners)
    if (size := rows // num_blocks) < 2:
        return jnp.arange(rows), owners, [x[:, None] for x in columns]
    num_tiles = (rows + num_blocks * (size - 1)) // size
    is_own = owners[:, None] == np.arange(num_blocks)
    ranks = jnp.cumsum(is_own, axis=0, dtype=jnp.int32)
    taken = lax.div(ranks[-1] + (size - 1), jnp.int32(size)) * size
    places = jnp.sum(
        jnp.where(is_own, ranks - 1 + jnp.cumsum(taken, dtype=jnp.int32) - taken, 0), axis=1, dtype=jnp.int32
    )
    sources = jnp.full(num_tiles * size, rows, jnp.int32).at[places].set(np.arange(rows, dtype=np.int32))
    sources = sources.reshape(num_tiles, size)
    tiles = [x.at[sources].get(mode="fill", fill_value=0) for x in columns]
    return places, owners.at[sources[:, 0]].get(mode="clip"), tiles
