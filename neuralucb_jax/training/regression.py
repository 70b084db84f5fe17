"""The ridge regression in `Auto`: its inputs, and a λ for each of them that the data set."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import fori_loop
from neuralucb_jax._core.settings import Settings
from neuralucb_jax.contexts.nodes import is_category
from neuralucb_jax.contexts.structure import fields_of, num_rows, parts_of
from neuralucb_jax.contexts.vectors import after_one, columns_of, outer
from neuralucb_jax.covariances.full import Full
from neuralucb_jax.networks.inputs import ONE_HOT_SCALE, SMALL_CATEGORY


def regressors(contexts: Any, num_heads: int, dtype: Any) -> Array:
    """Returns the inputs [rows, n] for standardised contexts: (1, features), or (1, shared) ⊗ (1, arm).

    Large categories are left to the network, and so are the last columns of the widest fields, beyond a limit.
    """
    sides = [after_one(_columns(part, dtype)) for part in parts_of(contexts)]
    kept = kept_widths([side.shape[1] for side in sides], num_heads)
    return functools.reduce(outer, (side[:, :width] for side, width in zip(sides, kept, strict=True)))


def kept_widths(widths: list[int], num_heads: int) -> list[int]:
    """Returns how many columns of each side stay, counting its 1. The limit keeps the cost near the network's."""
    (*shared, own), most = widths, 256 if 1 < num_heads <= 4 else 128 if num_heads <= 16 else 64
    own = min(own, most // min(math.prod(shared), sizes.FEWEST_SHARED))
    return [*(min(width, most // own) for width in shared), own]


def _columns(part: Any, dtype: Any) -> Array:
    kept = (node for node in fields_of(part) if not is_category(node) or node.size <= SMALL_CATEGORY)
    columns = [columns_of(node, dtype) * (ONE_HOT_SCALE if is_category(node) else 1) for node in kept]
    return jnp.concatenate([jnp.zeros((num_rows(part), 0), dtype), *sorted(columns, key=lambda x: x.shape[1])], axis=1)


class Regression(Settings):
    """A Bayesian linear model for each arm, whose λ and noise maximise the evidence by MacKay's updates.

    Each input has its own λ, which grows if it says nothing. If none does, what is left is each arm's average.

    Args:
        exploration: the bonus, in posterior standard deviations.
        pooling: an input's λ counts this many imagined slopes of the usual size, so that chance moves it little.
        intercept_variance: of the arms' standardised averages, in one imagined arm.
        slope_ridge: times the rows, the λ of one imagined slope, so that slopes fade where the context says nothing.
        prior_rows: in the blend's weights, each model's noise counts as the errors of this many more rows.
        doubt: with a context per arm, the bound takes the most hopeful share within this many posterior deviations.
    """

    exploration: float = 1.5
    pooling: float = 4.0
    intercept_variance: float = 0.02
    slope_ridge: float = 0.5
    prior_rows: float = 3.0
    doubt: float = 3.0

    def fit(
        self, z: Full, ridge: Array, gram: Array, moments: Array, squares: Array, keeps_log_det: bool
    ) -> tuple[Full, Array, Array, Array]:
        """Returns Z, the weights, the next λ [n] and the noise, given the last λ, Σ u uᵀ, Σ u y and Σ y²."""
        rows = jnp.sum(gram[:, 0, 0])

        def step(_: Array, last: tuple[Any, ...]) -> tuple[Any, ...]:
            ridge = z.regularization * last[2]
            solved = z.rebuilt(gram, ridge, keeps_log_det)
            weights = solved.solve(moments)
            used = jnp.maximum(jnp.sum(1 - ridge * jnp.sum(solved.root**2, axis=1), axis=0), 0)  # fixed by the data
            size = jnp.sum(weights**2, axis=0)
            residual = jnp.maximum(squares - jnp.sum(weights * moments) - jnp.sum(ridge * size), 0)
            variance = (residual + 1) / jnp.maximum(rows + 1 - jnp.sum(used), 1)
            usual = (jnp.sum(size[1:]) + variance / (self.slope_ridge * (rows + 1))) / (jnp.sum(used[1:]) + 1)
            prior = (size + self.pooling * usual) / (used + self.pooling)
            prior = prior.at[0].set((size[0] + self.intercept_variance) / (used[0] + 1))
            return solved, weights, jnp.clip(variance / prior, 1e-2, 1e7), jnp.sqrt(variance)

        return fori_loop(sizes.EVIDENCE_STEPS, step, (z, moments, ridge, squares))
