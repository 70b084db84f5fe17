"""Learns the default network's embeddings of categories, at a cost that does not grow with their sizes.

An embedding can memorise the few rewards of a rare value, and a network that was trained on those same rewards would
trust it blindly. So the tables are cross-fitted. Each observation falls at random into one of two folds, and each value
has an embedding for each fold, which is fitted to that fold's rows. The dense layers are trained on a row with the
other fold's embeddings, and so learn how far to trust them. A prediction uses the mean of the two.

A small category needs no table. It is one-hot, so its embeddings are rows of the first layer's kernel.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.contexts.nodes import Candidates, Category
from neuralucb_jax.contexts.structure import categories_of, num_rows
from neuralucb_jax.means.base import Batch, Rows
from neuralucb_jax.means.replay import uniform_hash
from neuralucb_jax.means.training import Objective
from neuralucb_jax.networks.inputs import TABLES, looked_up, places_of, table_length, with_embeddings
from neuralucb_jax.networks.model import Model
from neuralucb_jax.widths.ids import Ids


@saved_as(counts="counts", effects="effects", new="new", newest="newest")
class EmbeddingState(struct.PyTreeNode):
    """What is known of the categories, beside their tables."""

    counts: tuple[Array, ...]  # [values, 2] for each, the rows in each fold
    effects: Array  # [categories], the root mean square of what each one's embeddings add to a prediction
    new: Array  # the rows since the last step
    newest: Array  # how many came in the last time that any did


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """Keeps the counts, and fits the tables of a `model` that has some."""

    model: Model
    discount: AnyDiscount
    has_arm_rows: bool  # each arm has a row of its own, so a category may tell the arms apart

    def init(self) -> EmbeddingState:
        """Returns the state before any data."""
        dtype, categories = self.model.context.dtype, self.model.context.categories
        counts = tuple(jnp.zeros((table_length(field.vocabulary), 2), dtype) for field in categories)
        return EmbeddingState(counts, jnp.zeros(len(counts), dtype), jnp.int32(0), jnp.int32(0))

    def add(self, state: EmbeddingState, batch: Batch) -> EmbeddingState:
        """Counts the values in a batch."""
        folds, weights = batch.rows.folds[:, None], (batch.valid * batch.factors**2)[:, None]
        counts = tuple(
            (batch.kept * counts).at[places_of(category), folds].add(weights.astype(counts.dtype))
            for counts, category in zip(state.counts, categories_of(batch.rows.contexts), strict=True)
        )
        return state.replace(counts=counts, new=state.new + jnp.sum(batch.valid, dtype=jnp.int32))

    def ids(self, state: EmbeddingState, contexts: Any, unit: Array, exploration: float) -> tuple[Ids, ...]:
        """Returns what sets each category's width, given the `unit` [rows, arms or 1] of √(gᵀZ⁻¹g) in a prediction.

        `exploration` is the loss's default, which suits widths that are far larger than a count's.
        """
        found = []
        each = zip(self.model.context.categories, categories_of(contexts), state.counts, state.effects, strict=True)
        for field, category, counts, effect in each:
            # Only a category of the arms can be explored. A shared one just says how little is known.
            is_explored = self.has_arm_rows and not (isinstance(contexts, Candidates) and field.is_shared)
            signal = jnp.minimum(effect / jnp.maximum(unit, sizes.LEAST_SCALE), sizes.LARGEST_ERROR) ** 2
            variance = signal + (tuning.ARM_ID_PRIOR if is_explored else tuning.SHARED_ID_PRIOR)
            prior = jnp.sqrt(variance) * (tuning.ARM_ID_OPTIMISM / exploration if is_explored else 1)
            at = places_of(category)[:, None]
            found.append(Ids(at, jnp.sum(counts[at], axis=-1), prior, variance / (1 + tuning.ID_MISFIT * signal)))
        return tuple(found)

    def out_of_fold(self, objective: Objective) -> Objective:
        """Returns the objective in which each category is the embedding that has not learned from its row."""

        def standardise(rows: Rows) -> Rows:
            rows = objective.standardise(rows)
            embeddings = looked_up(objective.params[TABLES], rows.contexts, rows.rewards.dtype, 1 - rows.folds)
            return rows._replace(contexts=with_embeddings(rows.contexts, embeddings))

        return objective._replace(standardise=standardise)

    def step(self, key: Array, state: EmbeddingState, params: Any, objective: Objective) -> tuple[EmbeddingState, Any]:
        """Takes a Gauss–Newton step on the newest rows and on a few others, given the `params` just trained.

        A value with k rows in a fold has the summed loss + c|e|²/2. A row with the gradient J = ∂f/∂e moves e by its
        share of that objective's slope, over k|J|² + c. For a new row, that is nearly a Kalman filter's update.
        The tables count as part of the first layer, so they stand still if its training was frozen or undone.
        """
        state = state.replace(new=jnp.zeros_like(state.new), newest=jnp.where(state.new > 0, state.new, state.newest))
        if not jax.tree.leaves(params[TABLES]):
            return state, params
        ages, weights = self._sample(key, state, objective)
        weights *= jnp.any(params["params"]["Dense_0"]["kernel"] != objective.params["params"]["Dense_0"]["kernel"])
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
            k = jnp.clip(counts[at], 1, tuning.LONGEST_ID_RECORD)[..., None]
            # In proportion to |J|, so that the embeddings keep their size while the layer above has no use for them.
            c = tuning.ID_RIDGE * objective.regularization * jnp.sqrt(jnp.mean(jnp.sum(j**2, axis=(1, 2))))
            change = -(j * errors + c / k * e) / (k * curvature + c) * weights[:, None, None]
            return table.at[at].add(jnp.where(jnp.isfinite(change), change, 0))

        each = zip(tables, state.counts, categories, embeddings, gradients, strict=True)
        return state, {**params, TABLES: tuple(None if table is None else moved(table, *rest) for table, *rest in each)}

    def measured(self, state: EmbeddingState, params: Any, inputs: Any, means: Callable[[Array], Array]) -> Any:
        """Measures the effects on the rows `inputs`, given the `means` that the network's outputs stand for."""
        embeddings = looked_up(params[TABLES], inputs, self.model.context.dtype)

        def without(left_out: Array) -> Array:
            kept = [jnp.where(index == left_out, 0, e) for index, e in enumerate(embeddings)]
            return means(self.model.outputs(params, with_embeddings(inputs, kept))).reshape(num_rows(inputs), -1)

        predictions = jax.vmap(without)(jnp.arange(len(embeddings) + 1))
        effects = jnp.sqrt(jnp.mean((predictions[:-1] - predictions[-1]) ** 2, axis=(1, 2)))
        return state.replace(effects=jnp.nan_to_num(effects))

    def _sample(self, key: Array, state: EmbeddingState, objective: Objective) -> tuple[Array, Array]:
        """Returns the ages of distinct recent rows, and their weights."""
        replay, dtype, phase = objective.replay, self.model.context.dtype, uniform_hash(key[0])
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
