"""Adds rows to a square root R of Z⁻¹ = RᵀR, and moves a regression's weights with them.

With V for the whitened rows R g, the new Z is R⁻¹(I + VᵀV)R⁻ᵀ. One row takes Potter's form of the Sherman–Morrison
step. Many take one Cholesky factorisation: of I + V Vᵀ if the rows are fewer than the columns, or else of I + VᵀV.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.linalg import (
    add_outer_products,
    block_products,
    block_sums,
    cholesky,
    map_matrices,
    solve_lower,
    transposed_products,
)
from neuralucb_jax._core.loops import batch_max, scan_pieces, while_loop
from neuralucb_jax._core.sums import compensated_add
from neuralucb_jax._core.trees import put, take


class Root(NamedTuple):
    """R, and what the rows have added so far."""

    matrix: Array  # [blocks, n, n]
    residue: Any  # what rounding took from its updates (Kahan's summation), or None
    shift: Array  # [blocks, n], of the regression's weights
    growth: Array  # of log det Z


class Whitened(NamedTuple):
    """Rows to add. One that is all zeros changes nothing."""

    owners: Array  # [rows], the block of each
    vectors: Array  # [rows, n], g
    whitened: Array  # [rows, n], R g
    errors: Array  # [rows], of the regression before any of these rows


def add_one(root: Root, row: Whitened) -> Root:
    """R becomes (I − c v vᵀ/(1 + v·v)) R. The weights move by the error times the Kalman gain, the new Z⁻¹g."""
    block, v, whole = 0 if len(root.matrix) == 1 else row.owners[0], row.whitened, root[:2]
    (matrix, residue), variance = take(whole, block, keepdims=True), jnp.vdot(v, v)
    shrinking = lax.rsqrt(1 + variance)
    gain = jnp.einsum("km,kmn->kn", v, matrix) * shrinking**2
    step = -(v / (1 + shrinking))[:, :, None] * gain[:, None]
    matrix, residue = put(whole, block, _plus(matrix, residue, step))
    shift = jnp.where(jnp.arange(len(matrix))[:, None] == block, gain * row.errors, 0)
    return Root(matrix, residue, shift, jnp.log1p(variance))


def add_many(root: Root, rows: Whitened, is_exact: bool) -> Root:
    """Does what `add_one` would for each row in turn.

    Unless it `is_exact`, rows that say thousands of times more than Z knows count for only that much, which needs no
    loop of unknown length.
    """
    (blocks, n, _), count = root.matrix.shape, len(rows.owners)
    add = _add_exactly if is_exact else _add_roughly
    if 2 * count >= blocks * n and count > min(n, sizes.ROWS_FACTORED) // 2:
        return add(_by_columns, root, rows)

    def piece(root: Root, rows: Whitened) -> tuple[Root, None]:
        rows = rows if count <= sizes.ROWS_FACTORED else _anew(root, rows)
        if blocks <= 2 * len(rows.owners):
            return add(_by_rows, root, rows), None
        # Most blocks have no row, so only the others are read and written, each in the place of its first row.
        firsts = jnp.argmax(rows.owners[:, None] == rows.owners, axis=1).astype(jnp.int32)
        own = Root(*jax.tree.map(lambda x: x[rows.owners], root[:3]), root.growth)  # type: ignore[call-arg]
        own = add(_by_rows, own, rows._replace(owners=firsts))
        places = jnp.where(firsts == jnp.arange(len(firsts)), rows.owners, blocks)
        written = jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), root[:3], own[:3])
        return Root(*written, own.growth), None  # type: ignore[call-arg]

    return scan_pieces(piece, root, rows, sizes.ROWS_FACTORED)[0]


def _add_exactly(step: Any, root: Root, rows: Whitened) -> Root:
    """Adds the rows whole, unless their factorisation would cancel, as it does for large and collinear ones.

    Those enter in doses, which are shares of their weight. Each dose shrinks R, so the next can be many times as large.
    A few outliers enter whole and alone, since the rounding of their last doses would pass for more rows.
    """
    root, is_sound = step(root, rows, 2 * sizes.EXACT_DOSE)

    def add_dose(carry: tuple[Root, Array, Array]) -> tuple[Root, Array, Array]:
        root, left, count = carry
        now = _anew(root, rows)
        lengths = left * jnp.sum(now.whitened**2, axis=1)
        num_outliers = jnp.sum(lengths > sizes.LONGEST_DOSED)
        is_alone = (num_outliers > 0) & (num_outliers <= sizes.MOST_ALONE)
        whole = jnp.where(is_alone & (jnp.arange(len(left)) == jnp.argmax(lengths)), left, 0)
        one = add_one(root, take(_scaled(now, whole), jnp.argmax(lengths), keepdims=True))
        root = one._replace(shift=root.shift + one.shift, growth=root.growth + one.growth)
        dose = _dose(now, jnp.where(is_alone, 0, left), sizes.EXACT_DOSE)
        return step(root, _scaled(now, dose), jnp.inf)[0], left - dose - whole, count + 1

    def goes_on(carry: tuple[Root, Array, Array]) -> Array:
        return batch_max(jnp.any(carry[1] > 0) * (sizes.MOST_DOSES - carry[2])) > 0

    return while_loop(goes_on, add_dose, (root, jnp.full_like(rows.errors, ~is_sound), jnp.int32(0)))[0]


def _add_roughly(step: Any, root: Root, rows: Whitened) -> Root:
    return step(root, _scaled(rows, _dose(rows, jnp.ones_like(rows.errors), sizes.ROUGH_DOSE)), jnp.inf)[0]


def _anew(root: Root, rows: Whitened) -> Whitened:
    """Returns the rows as they stand after what has been added."""
    errors = rows.errors - jnp.sum(root.shift[rows.owners] * rows.vectors, axis=1)
    return rows._replace(whitened=block_products(root.matrix, rows.owners, rows.vectors), errors=errors)


def _dose(rows: Whitened, left: Array, most: float) -> Array:
    """Returns up to the share `left` of each row, so that no row or column of V has a squared length over `most`."""
    squares = rows.whitened**2
    dose = jnp.minimum(left, most / jnp.maximum(jnp.sum(squares, axis=1), most))
    return dose * (most / jnp.maximum(jnp.max(dose @ squares), most))


def _scaled(rows: Whitened, shares: Array) -> Whitened:
    """Returns the rows with these shares of their weights."""
    factor = jnp.sqrt(lax.stop_gradient(shares))
    return rows._replace(whitened=factor[:, None] * rows.whitened, errors=factor * rows.errors)


def _factored(gram: Array, limit: float) -> tuple[Array, Array, Array]:
    """Returns L with L Lᵀ = I + `gram`, its squared diagonal less 1, and whether no pivot shrank `limit` times."""
    factor = cholesky(gram + np.eye(len(gram), dtype=gram.dtype))
    excess = jnp.maximum(jnp.diagonal(gram) - jnp.sum(jnp.tril(factor, -1) ** 2, axis=1), 0)
    pivots = jnp.minimum(jnp.diagonal(factor) ** 2, sizes.LARGEST_PIVOT)
    return factor, excess, jnp.all(jnp.diagonal(gram) < limit * pivots)


def _by_rows(root: Root, rows: Whitened, limit: float) -> tuple[Root, Array]:
    """With L Lᵀ = I + V Vᵀ, the gains are L⁻¹V R, and R loses ((L + I)⁻¹V)ᵀ times those (Andrews, 1968)."""
    owners, _, v, errors = rows

    def inverses(gram: Array) -> tuple[Array, ...]:
        (factor, excess, is_sound), identity = _factored(gram, limit), np.eye(len(gram), dtype=gram.dtype)
        found = solve_lower(factor, identity), solve_lower(factor + identity, identity), jnp.sum(jnp.log1p(excess))
        return *(jnp.where(is_sound, x, 0) for x in found), is_sound

    gram = jnp.where(owners[:, None] == owners, v @ v.T, 0)
    right, left, growth, is_sound = (x[0] for x in map_matrices(inverses, gram[None]))
    gains = transposed_products(root.matrix, owners, right @ v)
    add_step = functools.partial(add_outer_products, owners=owners, left=-left @ v, right=gains)
    if root.residue is None:
        matrix, residue = add_step(root.matrix), None
    else:
        matrix, residue = compensated_add(root.matrix, root.residue, add_step(jnp.zeros_like(root.matrix)))
    shift = root.shift + block_sums(len(matrix), owners, right @ errors, gains)
    return Root(matrix, residue, shift, root.growth + growth), is_sound


def _by_columns(root: Root, rows: Whitened, limit: float) -> tuple[Root, Array]:
    """With L Lᵀ = I + VᵀV in each block, R becomes L⁻¹R."""
    owners, _, v, errors = rows
    identity = np.eye(v.shape[1], dtype=v.dtype)

    def invert(gram: Array) -> tuple[Array, ...]:
        factor, excess, is_sound = _factored(gram, limit)
        return solve_lower(factor, identity), excess, is_sound

    inverse, excess, are_sound = map_matrices(invert, add_outer_products(jnp.zeros_like(root.matrix), owners, v, v))
    is_sound = jnp.all(are_sound)
    inverse, excess = jnp.where(is_sound, inverse, identity), jnp.where(is_sound, excess, 0)[..., None]
    # A row of R that hardly changes gets its change added, which keeps the digits that 1/pivot would round away.
    is_slight, pivots = excess < 1, jnp.sqrt(1 + excess)
    step = jnp.where(is_slight & (identity > 0), -excess / (pivots * (pivots + 1)), inverse) @ root.matrix
    matrix, residue = jax.tree.map(lambda x: jnp.where(is_slight, x, 0), root[:2])
    matrix, residue = _plus(matrix, residue, step)
    moments = jnp.where(is_sound, block_sums(len(matrix), owners, errors, v), 0)
    shift = root.shift + jnp.sum(matrix * jnp.sum(inverse * moments[:, None], axis=2, keepdims=True), axis=1)
    return Root(matrix, residue, shift, root.growth + jnp.sum(jnp.log1p(excess))), is_sound


def _plus(matrix: Array, residue: Any, step: Array) -> tuple[Array, Any]:
    return (matrix + step, None) if residue is None else compensated_add(matrix, residue, step)
