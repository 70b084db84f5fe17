"""Learns the default network's embeddings of categories, at a cost that does not grow with their sizes.

An embedding can memorise the few rewards of a rare value, and a network that was trained on those same rewards would
trust it blindly. So the tables are cross-fitted. Each observation falls at random into one of two folds, and each value
has an embedding for each fold, which is fitted to that fold's rows. The dense layers are trained on a row with the
other fold's embeddings, and so learn how far to trust them. A prediction is the mean of those with each.

A small category needs no table. It is one-hot, so its embeddings are rows of the first layer's kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.settings import Settings
from neuralucb_jax.contexts.nodes import Category
from neuralucb_jax.contexts.structure import categories_of
from neuralucb_jax.networks.inputs import TABLES, looked_up, places_of, table_length, with_embeddings
from neuralucb_jax.networks.model import Model
from neuralucb_jax.training.replay import Replay, Rows, uniform_hash


@saved_as(counts="counts", effects="effects", new="new")
class IdCounts(struct.PyTreeNode):
    """What is known of the categories, beside their tables."""

    counts: tuple[Array, ...]  # [values, heads] for each, the rows so far
    effects: Array  # [categories], the root mean square of what each one adds to the network's outputs
    new: Array  # the newest rows, which the tables have not seen

    @classmethod
    def create(cls, model: Model) -> "IdCounts":
        """Returns the state before any data."""
        dtype, categories = model.context.dtype, model.context.categories
        shapes = [(table_length(field.vocabulary), model.num_outputs) for field in categories]
        problem = "Counting each category's values for each arm needs {size}"
        check_fits(sum(map(math.prod, shapes)) * dtype.itemsize, problem, "Use smaller sizes, or Candidates.")
        counts = tuple(jnp.zeros(shape, dtype) for shape in shapes)
        return cls(counts, jnp.zeros(len(counts), dtype), jnp.int32(0))

    def add(self, rows: Rows, weights: Array, count: Array) -> "IdCounts":
        """Counts the values in some rows by their `weights`. `count` of them are new in the replay buffer."""
        counts = tuple(
            counts.at[places_of(category), rows.heads(counts.shape[1])].add(weights[:, None].astype(counts.dtype))
            for counts, category in zip(self.counts, categories_of(rows.contexts), strict=True)
        )
        return self.replace(counts=counts, new=jnp.minimum(self.new, 2**30) + count)

    def measured(self, model: Model, params: Any, inputs: Any) -> "IdCounts":
        """Measures the effects on some standardised rows."""
        embeddings = looked_up(params[TABLES], inputs, model.context.dtype)

        def without(left_out: Array) -> Array:
            kept = [jnp.where(index == left_out, 0, e) for index, e in enumerate(embeddings)]
            return model.outputs(params, with_embeddings(inputs, kept))

        outputs = jax.lax.map(without, jnp.arange(len(embeddings) + 1))
        return self.replace(effects=jnp.nan_to_num(jnp.sqrt(jnp.mean((outputs[:-1] - outputs[-1]) ** 2, axis=(1, 2)))))


class Embedding(Settings):
    """Fits the tables, and gives a rarely seen value a wide bonus. A table is far too large for Z.

    Args:
        ridge: times λ and the typical ‖∂f/∂e‖, the penalty on an embedding e.
        longest_record: a value's rows from which its steps stop shrinking, so that it can follow the dense layers.
        item_optimism: multiplies the width of a category that tells the arms apart, so that a new item is tried.
        item_prior: the least variance of such an item's effect, over the noise's.
        shared_prior: the same for a category that the arms share. It is small, or each user would try each arm.
    """

    ridge: float = 0.4
    longest_record: float = 1000.0
    item_optimism: float = 2.0
    item_prior: float = 1 / 8
    shared_prior: float = 1 / 400

    def width(self, ids: IdCounts, model: Model, places: Any, heads: Array, noise: Any, has_arm_rows: bool) -> Any:
        """Returns the sum over the categories of each value's posterior deviation, over the `noise`: [rows, arms].

        `places` holds each category's rows in its table: [rows, arms or 1, draws].
        """
        total: Any = 0.0
        each = zip(model.context.categories, places, ids.counts, ids.effects, strict=True)
        for field, at, counts, effect in each:
            is_item = has_arm_rows and not field.is_shared
            prior = jnp.minimum((effect / noise) ** 2, sizes.LARGEST_ERROR)
            prior += self.item_prior if is_item else self.shared_prior
            seen = counts[at, heads[..., None]]
            variance = jnp.mean(1 / (1 / prior[..., None] + seen), axis=-1)
            total += (self.item_optimism if is_item else 1) * jnp.sqrt(variance)
        return total

    def rows_of_step(self, replay: Replay, new: Array, index: Array, count: Array, rate: Any) -> tuple[Array, Array]:
        """Returns the ages and the weights of the `index`-th piece of the `new` rows, and of other recent ones."""
        recent, dtype = jnp.minimum(replay.stored, replay.recent), replay.rows.rewards.dtype
        fresh = index * sizes.NEW_ID_ROWS + jnp.arange(sizes.NEW_ID_ROWS, dtype=jnp.int32)
        phase = uniform_hash(replay.count + index)
        old = ((jnp.arange(sizes.OLD_ID_ROWS) + phase) * jnp.maximum(recent / sizes.OLD_ID_ROWS, 1)).astype(jnp.int32)
        # A table remembers rows that have left the buffer, so those still in it must not count many times over.
        share = jnp.minimum(recent / discount.total(rate, jnp.maximum(count, 1).astype(dtype)), 1)
        weights = jnp.where(old < recent, share * discount.weight(rate, old), 0)
        ages = jnp.concatenate([fresh, old])
        return ages, jnp.concatenate([fresh < new, weights]).astype(dtype) * replay.importance(ages)

    def step(
        self,
        ids: IdCounts,
        model: Model,
        params: Any,
        rows: Rows,
        weights: Array,
        mean_weight: Array,
        regularization: Array,
        slopes: Callable[[Array], tuple[Array, Any]],
    ) -> Any:
        """Returns the tables after a Gauss–Newton step on standardised `rows`.

        A value with about k rows in a fold has the summed loss + c‖e‖²/2. A row with the gradient J = ∂f/∂e moves e by
        its share of that objective's slope, over k‖J‖² + c. For a new row, that is nearly a Kalman filter's update.
        `slopes` gives the loss's first and second derivative at the network's outputs.
        """
        tables, categories, heads = params[TABLES], categories_of(rows.contexts), rows.heads(model.num_outputs)
        embeddings = looked_up(tables, rows.contexts, rows.rewards.dtype, rows.folds)
        f, backward = jax.vjp(
            lambda e: model.predict(params, with_embeddings(rows.contexts, e), heads)[:, 0], embeddings
        )
        (gradients,), (errors, curvature) = backward(jnp.ones_like(f)), slopes(f)
        squares = (jnp.sum(j**2, axis=(1, 2)) for j, table in zip(gradients, tables, strict=True) if table is not None)
        curvature = sum(squares) * curvature
        curvature = jnp.maximum(curvature, jnp.mean(curvature))[:, None, None]

        def moved(table: Array, counts: Array, category: Category, e: Array, j: Array) -> Array:
            at = places_of(category), rows.folds[:, None]
            longest = self.longest_record * jnp.maximum(mean_weight, 1)
            k = jnp.clip((jnp.sum(counts[at[0]], axis=-1) + 1) / 2, 1, longest)[..., None]
            # In proportion to ‖J‖, so that the embeddings keep their size while the layer above has no use for them.
            c = self.ridge * regularization * jnp.sqrt(jnp.mean(jnp.sum(j**2, axis=(1, 2))))
            change = (
                -(j * errors[:, None, None] + c / k * e) / (k * curvature + c) * jnp.minimum(weights[:, None, None], k)
            )
            return table.at[at].add(jnp.where(jnp.isfinite(change), change, 0))

        each: Any = zip(tables, ids.counts, categories, embeddings, gradients, strict=True)
        return tuple(None if table is None else moved(table, *rest) for table, *rest in each)


def out_of_fold(params: Any, rows: Rows) -> Any:
    """Returns the contexts with each category as the embedding that has not learned from its row."""
    return with_embeddings(rows.contexts, looked_up(params[TABLES], rows.contexts, rows.rewards.dtype, 1 - rows.folds))
