"""What a value of a large category, such as a user's id, adds to each arm in the regression of `Auto`.

It is a linear mixed model. A value has one random effect that all arms share, and one for each arm. Their variances
follow from how well the value's earlier residuals predicted its later ones. So with ids that matter it does as well as
counting each user's rewards, and ids that say nothing have no effects at all.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.networks.inputs import SMALL_CATEGORY, table_length

STDERRS = 2.5  # a variance that is no further from 0 counts as 0
EVEN_ROWS = 10.0  # beyond so many earlier rows, a value's next one says no more about the variances


@saved_as(sums="sums", pairs="pairs", new="new")
class IdEffects(struct.PyTreeNode):
    """Everything is in the reward's units. `places` are always each category's rows in its table: [rows, 1]."""

    sums: tuple[
        Any, ...
    ]  # [values, heads, 2], the weights and the weighted residuals. None for a small category or a bag
    pairs: Array  # [categories, 3, 2], Σ product, Σ weight and Σ product², of rows with one arm and with two
    new: Array  # the newest rows of the replay buffer, which it has not seen

    @classmethod
    def create(cls, context: Structure, num_heads: int) -> Self | None:
        """Returns the state before any data, or None if no category needs it."""
        lengths = [table_length(field.vocabulary) * (math.prod(field.shape) == 1) for field in context.categories]
        sums = tuple(jnp.zeros((n, num_heads, 2), context.dtype) if n > SMALL_CATEGORY else None for n in lengths)
        pairs = jnp.zeros((len(sums), 3, 2), context.dtype)
        return cls(sums, pairs, jnp.int32(0)) if max(lengths, default=0) > SMALL_CATEGORY else None

    def posterior(self, places: Sequence[Array], noise: Array) -> tuple[Array, Array]:
        """Returns the means and the variances of the effects, given the noise's variance: [categories, rows, heads]."""
        means, variances = [], []
        for sums, pairs, at in zip(self.sums, self.pairs, places, strict=True):
            if sums is None:
                continue
            (same, other), errors = (x / jnp.maximum(pairs[1], sizes.LEAST_SCALE) for x in (pairs[0], pairs[2] ** 0.5))
            shared, own = _sure(other, errors[1]), _sure(same - other, jnp.hypot(*errors))
            counts, totals = jnp.moveaxis(sums[at[:, 0]], -1, 0)
            inverse = 1 / jnp.maximum(noise + counts * own, sizes.LEAST_SCALE)
            level = shared * jnp.sum(inverse * totals, 1) / (1 + shared * jnp.sum(inverse * counts, 1))
            means.append(level[:, None] + own * inverse * (totals - counts * level[:, None]))
            variances.append(own * (noise * inverse))
        return jnp.stack(means), jnp.stack(variances)

    def add(self, places: Sequence[Array], heads: Array, residuals: Array, weights: Array, noise: Array) -> Self:
        """Adds the residuals [rows] of the regression alone. Each category takes what the others' effects leave."""
        rows, tables, pairs = jnp.arange(len(heads)), list(self.sums), self.pairs
        effects = self.posterior(places, noise)[0][:, rows, heads]
        kept = [index for index, sums in enumerate(tables) if sums is not None]
        for index, errors in zip(kept, residuals - jnp.sum(effects, axis=0) + effects, strict=True):
            earlier = tables[index][at := places[index][:, 0]]
            same = earlier[rows, heads]
            counts, totals = jnp.moveaxis(jnp.stack([same, jnp.sum(earlier, axis=1) - same]), -1, 0)
            shares = weights / (counts + EVEN_ROWS * jnp.maximum(weights, 1))
            products = shares * errors * totals
            pairs = pairs.at[index].add(jnp.sum(jnp.stack([products, shares * counts, products**2]), axis=-1))
            tables[index] = tables[index].at[at, heads].add(jnp.stack([weights, weights * errors], axis=-1))
        return self.replace(sums=tuple(tables), pairs=jnp.nan_to_num(pairs))

    def faded(self, kept: Any) -> Self:
        """Applies a discount."""
        powers = jnp.array([1, 1, 2], self.pairs.dtype)[:, None]
        return self.replace(sums=optax.tree.scale(kept, self.sums), pairs=self.pairs * kept**powers)


def _sure(estimate: Array, error: Array) -> Array:
    """Shrinks a variance's estimate, to 0 where chance explains it."""
    return jnp.where(
        estimate > STDERRS * error, estimate - (STDERRS * error) ** 2 / jnp.where(estimate > 0, estimate, 1), 0
    )
