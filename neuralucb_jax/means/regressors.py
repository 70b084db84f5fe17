"""The inputs u of the ridge regression in `evidence`: a 1 and the standardised features.

Under `Candidates` they are (1, shared) ⊗ (1, arm). What would make them too many is left out.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax.contexts.nodes import Candidates, is_category
from neuralucb_jax.contexts.structure import fields_of, num_rows, numbers_by_part, parts_of
from neuralucb_jax.contexts.vectors import after_one, columns_of, outer
from neuralucb_jax.means.scaling import Scaler


def narrowed(contexts: Any, dtype: Any) -> Any:
    """Returns the raw features that it keeps: an array [rows, ...], or `Candidates` of two.

    Large categories go first, and then the last columns of the widest fields.
    """
    if isinstance(contexts, jax.Array) and math.prod(contexts.shape[1:]) <= sizes.MOST_REGRESSORS:
        return contexts
    parts = [_columns(part, dtype) for part in parts_of(contexts)]
    if len(parts) == 1:
        return parts[-1][:, : sizes.MOST_REGRESSORS]
    shared, arms = parts
    arms = arms[:, : max(sizes.MOST_PRODUCTS // (1 + shared.shape[1]), sizes.MOST_PRODUCTS // sizes.FEWEST_SHARED) - 1]
    return Candidates(shared[:, : sizes.MOST_PRODUCTS // (1 + arms.shape[1]) - 1], arms)


def regressors(scaler: Scaler, features: Any) -> Array:
    """Returns u [rows, n] for `narrowed` features."""
    standard = numbers_by_part(scaler.fitted_features(features))
    return functools.reduce(outer, (after_one(numbers) for numbers, _ in standard))


def rescaled(gram: Array, features: Any, old: Scaler, new: Scaler) -> Array:
    """Moves sums of outer products of (u, reward) from one scaler's units to another's. `features` is an example."""
    slope, shift = jnp.where(old.slopes > 0, new.slopes / old.slopes, 0), (old.center - new.center) * new.slopes
    parts = [columns for _, columns in numbers_by_part(features)]

    def on_the_right(gram: Array) -> Array:
        u = gram[..., :-1].reshape(*gram.shape[:2], *(1 + columns.stop - columns.start for columns in parts))
        for columns in reversed(parts):  # each part in turn is the last axis
            u = u * jnp.pad(slope[columns], (1, 0), constant_values=1) + u[..., :1] * jnp.pad(shift[columns], (1, 0))
            u = jnp.moveaxis(u, -1, 2)
        rewards = gram[..., -1:] * slope[-1] + gram[..., :1] * shift[-1]
        return jnp.concatenate([u.reshape(*gram.shape[:2], -1), rewards], axis=-1)

    return on_the_right(on_the_right(gram).mT)


def _columns(part: Any, dtype: Any) -> Array:
    kept = [node for node in fields_of(part) if not is_category(node) or node.size <= tuning.SMALL_CATEGORY]
    columns = sorted((columns_of(node, dtype) for node in kept), key=lambda x: x.shape[1])
    return jnp.concatenate(columns or [jnp.zeros((num_rows(part), 1), dtype)], axis=1)
