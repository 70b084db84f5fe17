"""Turns rows into plain vectors, for the models that take nothing else. A category becomes one-hot columns."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax.contexts.nodes import Candidates, is_category
from neuralucb_jax.contexts.structure import Structure, fields_of, num_rows, parts_of


def columns_of(node: Any, dtype: Any) -> Array:
    """Returns a field as [rows, n]. A category with several indices, such as tags, gives the sum of their one-hots."""
    if not is_category(node):
        return node.reshape(len(node), -1)
    return jnp.sum(jax.nn.one_hot(node.index.reshape(len(node.index), -1), node.size, dtype=dtype), axis=1)


def joined(rows: Any, dtype: Any) -> Array:
    """Returns the fields side by side: [rows, n]."""
    _check_narrow(rows, _width(rows))
    return jnp.concatenate([columns_of(node, dtype) for node in fields_of(rows)], axis=1)


def crossed(rows: Any, dtype: Any) -> Array:
    """Returns arms ⊗ (1, shared) for `Candidates`. Appended shared features would shift every arm's score alike."""
    if not isinstance(rows, Candidates) or len(parts_of(rows)) == 1:
        return joined(rows, dtype)
    _check_narrow(rows, _width(rows.arms) * (1 + _width(rows.shared)))
    return outer(joined(rows.arms, dtype), after_one(joined(rows.shared, dtype)))


def after_one(vectors: Array) -> Array:
    """Puts a column of ones before `vectors` [rows, n]."""
    return jnp.pad(vectors, ((0, 0), (1, 0)), constant_values=1)


def outer(left: Array, right: Array) -> Array:
    """Returns left ⊗ right for each row."""
    return (left[:, :, None] * right[:, None, :]).reshape(num_rows(left), -1)


def _width(rows: Any) -> int:
    return sum(field.vocabulary or math.prod(field.shape) for field in Structure.of(rows).fields)


def _check_narrow(rows: Any, width: int) -> None:
    categories = Structure.of(rows).categories
    if categories and width > sizes.WIDEST_ONE_HOT:
        widest = max(categories, key=lambda field: field.vocabulary)
        raise ValueError(
            f"This agent takes categories as one-hot columns, and with the {widest.vocabulary:,} values of "
            f"{widest.name or 'the context'} it would have {width:,}, over its limit of {sizes.WIDEST_ONE_HOT:,}. "
            "Use Auto, or NeuralUCB with its default network, which embed them."
        )
