"""What each kind of network takes in place of a context that is a pytree."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.machine import check_fits
from neuralucb_jax.contexts.nodes import Category, is_category
from neuralucb_jax.contexts.structure import Structure, categories_of, parts_of, values_of
from neuralucb_jax.contexts.vectors import joined

TABLES = "embeddings"  # where the default network's variables hold them, beside "params"
SMALL_CATEGORY = 64  # up to this size a category is one-hot, and needs no table
ONE_HOT_SCALE = 2.0  # about what standardising makes of a column of 0 and 1
EMBEDDING_WIDTH = 16


def with_indices(context: Any) -> Any:
    """Replaces each category by its index, which is what a user's network takes."""
    return jax.tree.map(values_of, context, is_leaf=is_category)


def as_vectors(context: Any, dtype: Any) -> tuple[Array, ...]:
    """Returns a vector for each part of one row, which is what a built-in network takes."""
    return tuple(joined(part, dtype)[0] for part in parts_of(jax.tree.map(lambda x: x[None], context)))


def table_length(size: int) -> int:
    """Returns how many values of a category are told apart. Any beyond share their rows."""
    return min(size, sizes.LONGEST_TABLE)


def empty_tables(context: Structure) -> tuple[Array | None, ...]:
    """Returns the embeddings [values, 2, width] of each category, or None for a small one.

    `training.embeddings` says why a value has two.
    """
    lengths, shape = [table_length(field.vocabulary) for field in context.categories], (2, EMBEDDING_WIDTH)
    size = sum(lengths) * math.prod(shape) * context.dtype.itemsize
    check_fits(size, "The embeddings of the categories need {size}", "Give them smaller sizes.")
    return tuple(jnp.zeros((n, *shape), context.dtype) if n > SMALL_CATEGORY else None for n in lengths)


def places_of(category: Category) -> Array:
    """Returns its rows in a table: [rows, draws]."""
    return category.index.reshape(len(category.index), -1) % table_length(category.size)


def looked_up(tables: tuple[Array | None, ...], rows: Any, dtype: Any, folds: Any = None) -> list[Array]:
    """Returns the embeddings [rows, draws, width] of each category: those of `folds` [rows or 1], or their mean."""

    def one(table: Array | None, category: Category) -> Array:
        at = places_of(category)
        if table is None:
            return ONE_HOT_SCALE * jax.nn.one_hot(at, category.size, dtype=dtype)
        return jnp.mean(table[at], axis=2) if folds is None else table[at, jnp.reshape(folds, (-1, 1))]

    return [one(*pair) for pair in zip(tables, categories_of(rows), strict=True)]


def with_embeddings(rows: Any, embeddings: list[Array]) -> Any:
    """Replaces each category by the sum of its embeddings, over the root of their number."""
    pooled = (jnp.sum(vectors, axis=1) / vectors.shape[1] ** 0.5 for vectors in embeddings)
    return jax.tree.map(lambda node: next(pooled) if is_category(node) else node, rows, is_leaf=is_category)
