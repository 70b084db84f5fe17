"""Small operations on arrays and on pytrees of them."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes

T = TypeVar("T")


def tree_where(condition: Array, new: T, old: T) -> T:
    """Picks one of two pytrees of the same structure. An array that both hold is passed on, and not copied."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def zeroed(tree: T, unless: Array) -> T:
    """Sets the rows of every leaf to 0, whatever they held, unless they are marked [rows]."""
    return jax.tree.map(lambda x: jnp.where(unless.reshape(-1, *[1] * (x.ndim - 1)), x, 0), tree)


def all_finite(tree: Any) -> Array:
    """Says whether no leaf holds a NaN or an infinity. Leaves of one shape are added first, which takes few kernels."""
    sums: dict[Any, Array] = {}
    for leaf in (leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)):
        sums[leaf.shape] = sums.get(leaf.shape, 0) + 0 * leaf
    return jnp.isfinite(sum(jnp.sum(x) for x in sums.values()))


def is_moderate(values: Array, ndim: int) -> Array:
    """Marks, along the first `ndim` axes, the entries that are finite and far from overflowing when squared."""
    squares = jnp.sum(values.reshape(*values.shape[:ndim], -1) ** 2, axis=-1)
    return squares <= jnp.finfo(values.dtype).max / sizes.OVERFLOW_MARGIN


def cast_floats(tree: T, dtype: Any) -> T:
    """Gives every floating leaf one dtype, and takes the weak type off it."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else x, tree)


def take(tree: T, index: Any, axis: int = 0, keepdims: bool = False) -> T:
    """Returns one entry of every leaf. The index must not be negative, which saves the operation that would mend it."""
    read = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda x: read(x, index, axis, keepdims), tree)


def of_arms(tree: T, arms: Array) -> T:
    """Returns one arm's entry [rows, 1, ...] in each row of every leaf [rows, arms or 1, ...]."""

    def pick(x: Array) -> Array:
        if x.shape[1] == 1:
            return x
        return take(x, arms[0], axis=1, keepdims=True) if len(arms) == 1 else x[jnp.arange(len(arms)), arms][:, None]

    return jax.tree.map(pick, tree)


def put(tree: T, index: Any, entry: T) -> T:
    """Replaces one entry along the first axis of every leaf. The index must not be negative."""
    write = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda x, new: write(x, new, index, 0), tree, entry)


def num_bytes(tree: Any) -> int:
    """Adds up the sizes of a pytree of arrays or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def vector(*scalars: Any) -> Array:
    """Stacks a few scalars in a way that the compiler fuses with the work before and after it."""
    result: Any = 0
    for place, scalar in enumerate(scalars):
        result = jnp.where(np.arange(len(scalars)) == place, scalar, result)
    return result
