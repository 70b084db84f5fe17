"""Learns the default network's embeddings of categories, at a cost that does not grow with their sizes.

An embedding can memorise the few rewards of a rare value, and a network that was trained on those same rewards would
trust it blindly. So the tables are cross-fitted. Each observation falls at random into one of two folds, and each value
has an embedding for each fold, which is fitted to that fold's rows. The dense layers are trained on a row with the
other fold's embeddings, and so learn how far to trust them. A prediction is the mean of those with each.

A small category needs no table. It is one-hot, so its embeddings are rows of the first layer's kernel.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.machine import check_fits
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.contexts.nodes import Category
from neuralucb_jax.contexts.structure import categories_of, num_rows
from neuralucb_jax.means.base import Batch, Rows
from neuralucb_jax.means.replay import uniform_hash
from neuralucb_jax.means.training import Objective
from neuralucb_jax.networks.inputs import TABLES, looked_up, places_of, table_length, with_embeddings
from neuralucb_jax.networks.mlp import first_kernel
from neuralucb_jax.networks.model import Model
from neuralucb_jax.widths.ids import Ids


@saved_as(counts="counts", effects="effects", new="new", newest="newest")
class EmbeddingState(struct.PyTreeNode):
    """What is known of the categories, beside their tables."""

    counts: tuple[Array, ...]  # [values, heads] for each, the rows so far
    effects: Array  # [categories], the root mean square of what each one's embeddings add to a prediction
    new: Array  # the rows since the last step
    newest: Array  # how many came in the last time that any did


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """Keeps the counts, and fits the tables of a `model` that has some."""

    model: Model
    discount: AnyDiscount
    has_arm_rows: bool  # each arm has a row of its own, so a category may tell the arms apart
    exploration: float  # the loss's default, which suits the widths of Z and is too small for an item's

    def init(self) -> EmbeddingState:
        """Returns the state before any data."""
        dtype, categories = self.model.context.dtype, self.model.context.categories
        shapes = [(table_length(field.vocabulary), self.model.num_outputs) for field in categories]
        problem = "Counting each category's values for each arm needs {size}"
        check_fits(sum(map(math.prod, shapes)) * dtype.itemsize, problem, "Use smaller sizes, or Candidates.")
        counts = tuple(jnp.zeros(shape, dtype) for shape in shapes)
        return EmbeddingState(counts, jnp.zeros(len(counts), dtype), jnp.int32(0), jnp.int32(0))

    def add(self, state: EmbeddingState, batch: Batch) -> EmbeddingState:
        """Counts the values in a batch."""
        heads, weights = batch.rows.heads(self.model.num_outputs), (batch.valid * batch.factors**2)[:, None]
        counts = tuple(
            (batch.kept * counts).at[places_of(category), heads].add(weights.astype(counts.dtype))
            for counts, category in zip(state.counts, categories_of(batch.rows.contexts), strict=True)
        )
        return state.replace(counts=counts, new=state.new + jnp.sum(batch.valid, dtype=jnp.int32))

    def ids(
        self, state: EmbeddingState, contexts: Any, heads: Array, gamma: Any, weights: Array, usual_weight: Any
    ) -> tuple[Ids, ...]:
        """Returns what sets each category's width, given the `weights` [rows, arms or 1] that rows would have in Z."""
        found = []
        each = zip(self.model.context.categories, categories_of(contexts), state.counts, state.effects, strict=True)
        for field, category, counts, effect in each:
            # An item is worth trying even if ids have said nothing so far. Trying each arm on each user is not.
            is_item = self.has_arm_rows and not field.is_shared
            least = tuning.ITEM_PRIOR if is_item else tuning.SHARED_ID_PRIOR
            signal = weights * jnp.minimum(effect / jnp.maximum(gamma, sizes.LEAST_SCALE), sizes.LARGEST_ERROR) ** 2
            variance = signal + least * weights / usual_weight
            prior = jnp.sqrt(variance) * (tuning.ITEM_OPTIMISM / self.exploration if is_item else 1)
            at = places_of(category)[:, None] * counts.shape[1] + heads[..., None]
            found.append(Ids(at, counts.reshape(-1)[at], prior, variance / (1 + tuning.ID_MISFIT * signal)))
        return tuple(found)

    def out_of_fold(self, objective: Objective) -> Objective:
        """Returns the objective in which each category is the embedding that has not learned from its row."""

        def standardise(rows: Rows) -> Rows:
            rows = objective.standardise(rows)
            embeddings = looked_up(objective.params[TABLES], rows.contexts, rows.rewards.dtype, 1 - rows.folds)
            return rows._replace(contexts=with_embeddings(rows.contexts, embeddings))

        return objective._replace(standardise=standardise)

    def fit(self, key: Array, state: EmbeddingState, params: Any, objective: Objective) -> tuple[EmbeddingState, Any]:
        """Takes enough steps to see each new row, and at least one, given the `params` that were just trained.

        The tables count as part of the first layer, so they stand still if its training was frozen or undone.
        """
        count = jnp.maximum(-(-jnp.minimum(state.new, objective.replay.recent) // tuning.ID_NEW_ROWS), 1)
        state = state.replace(new=jnp.zeros_like(state.new), newest=jnp.where(state.new > 0, state.new, state.newest))
        if not jax.tree.leaves(params[TABLES]):
            return state, params

        def step(index: Array, tables: Any) -> Any:
            sample = self._sample(state, objective, (index + uniform_hash(key[0])) / count)
            return self._step(state, {**params, TABLES: tables}, objective, *sample)

        has_moved = jnp.any(first_kernel(params) != first_kernel(objective.params))
        return state, {**params, TABLES: repeat(has_moved * count, step, params[TABLES])}

    def _step(self, state: EmbeddingState, params: Any, objective: Objective, ages: Array, weights: Array) -> Any:
        """Returns the tables after a Gauss–Newton step on the rows of these `ages`.

        A value with about k rows in a fold has the summed loss + c|e|²/2. A row with the gradient J = ∂f/∂e moves e by
        its share of that objective's slope, over k|J|² + c. For a new row, that is nearly a Kalman filter's update.
        """
        rows, tables = objective.standardise(objective.replay.take(ages)), params[TABLES]
        categories, heads = categories_of(rows.contexts), rows.heads(self.model.num_outputs)

        def outputs(embeddings: list[Array]) -> Array:
            inputs = with_embeddings(rows.contexts, embeddings)
            return self.model.predict(params, inputs, heads)[:, 0] + objective.offset

        embeddings = looked_up(tables, rows.contexts, rows.rewards.dtype, rows.folds)
        f, backward = jax.vjp(outputs, embeddings)
        (gradients,), loss = backward(jnp.ones_like(f)), objective.loss
        errors = jax.grad(lambda f: jnp.sum(loss.function(f, rows.rewards)))(f)[:, None, None]
        squares = (jnp.sum(j**2, axis=(1, 2)) for j, table in zip(gradients, tables, strict=True) if table is not None)
        curvature = sum(squares) * (loss.curvature(f) if loss.curvature else 1)
        curvature = jnp.maximum(curvature, jnp.mean(curvature))[:, None, None]

        def moved(table: Array, counts: Array, category: Category, e: Array, j: Array) -> Array:
            at = places_of(category), rows.folds[:, None]
            k = jnp.clip((jnp.sum(counts[at[0]], axis=-1) + 1) / 2, 1, tuning.LONGEST_ID_RECORD)[..., None]
            # In proportion to |J|, so that the embeddings keep their size while the layer above has no use for them.
            c = tuning.ID_RIDGE * objective.regularization * jnp.sqrt(jnp.mean(jnp.sum(j**2, axis=(1, 2))))
            change = -(j * errors + c / k * e) / (k * curvature + c) * weights[:, None, None]
            return table.at[at].add(jnp.where(jnp.isfinite(change), change, 0))

        each: Any = zip(tables, state.counts, categories, embeddings, gradients, strict=True)
        return tuple(None if table is None else moved(table, *rest) for table, *rest in each)

    def measured(self, state: EmbeddingState, params: Any, inputs: Any, means: Callable[[Array], Array]) -> Any:
        """Measures the effects on the rows `inputs`, given the `means` that the network's outputs stand for."""
        embeddings = looked_up(params[TABLES], inputs, self.model.context.dtype)

        def without(left_out: Array) -> Array:
            kept = [jnp.where(index == left_out, 0, e) for index, e in enumerate(embeddings)]
            return means(self.model.outputs(params, with_embeddings(inputs, kept))).reshape(num_rows(inputs), -1)

        predictions = jax.vmap(without)(jnp.arange(len(embeddings) + 1))
        effects = jnp.sqrt(jnp.mean((predictions[:-1] - predictions[-1]) ** 2, axis=(1, 2)))
        return state.replace(effects=jnp.nan_to_num(effects))

    def _sample(self, state: EmbeddingState, objective: Objective, phase: Array) -> tuple[Array, Array]:
        """Returns the ages of evenly spaced recent rows, and their weights. A `phase` from 0 to 1 shifts them."""
        replay, dtype = objective.replay, self.model.context.dtype
        recent = jnp.minimum(replay.stored, replay.recent)
        newest = jnp.minimum(jnp.maximum(state.newest, tuning.NEWEST_ROWS), recent)

        def spread(first: Array | int, end: Array, size: int) -> tuple[Array, Array]:
            stride = jnp.maximum((end - first) / size, 1)
            ages = first + ((jnp.arange(size) + phase) * stride).astype(jnp.int32)
            return ages, (ages < end).astype(dtype)

        new, old = spread(0, newest, tuning.ID_NEW_ROWS), spread(newest, recent, tuning.ID_OLD_ROWS)
        # A table remembers rows that have left the buffer, so those still in it must not count many times over.
        share = jnp.minimum(recent / self.discount.total(objective.num_observations.astype(dtype)), 1)
        ages = jnp.concatenate([new[0], old[0]])
        return ages, jnp.concatenate([new[1], share * old[1] * self.discount.weight(old[0])])
