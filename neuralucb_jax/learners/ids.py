"""What a context's categories add to a round and to a training of the default learner. See `training.embeddings`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import repeat
from neuralucb_jax.learners.neural import Neural
from neuralucb_jax.learners.state import State
from neuralucb_jax.networks.inputs import TABLES
from neuralucb_jax.networks.mlp import first_kernel
from neuralucb_jax.training.embeddings import Embedding


def width(learner: Neural, part: Embedding, state: State[Any], places: Any, heads: Array, f: Array) -> Array:
    """Returns what rarely seen values add to √(gᵀZ⁻¹g), given the network's outputs f: [rows, arms]."""
    own, scale = state.learner, state.learner.scales.rewards
    stretch = learner.loss.curvature(scale.origin + scale.unit * f) ** -0.5
    noise = stretch * (1 if own.errors is None else own.errors.noise)
    return stretch * part.width(own.ids, learner.model(state), places, heads, noise, not learner.network.num_arms)


def fit_tables(learner: Neural, part: Embedding, before: State[Any], state: State[Any]) -> State[Any]:
    """Lets the tables see each new row. They count as part of the first layer, and stand still whenever it has."""
    if not jax.tree.leaves(state.params[TABLES]):
        return state
    own, scale, replay = state.learner, state.learner.scales.rewards, state.learner.replay
    new = jnp.minimum(own.ids.new, jnp.minimum(replay.stored, replay.recent))

    def step(index: Array, tables: Any) -> Any:
        ages, weights = part.rows_of_step(replay, new, index, state.num_observations, learner.discount)
        rows = replay.take(ages)
        rows = learner.standardised(state, rows._replace(folds=None))._replace(folds=rows.folds)

        def slopes(f: Array) -> tuple[Array, Any]:
            mean = scale.origin + scale.unit * f + rows.offsets
            return -learner.loss.residual(mean, rows.rewards, scale) / scale.unit, learner.loss.curvature(mean)

        params, regularization = {**state.params, TABLES: tables}, state.covariance.regularization
        return part.step(
            own.ids, learner.model(state), params, rows, weights, replay.mean_weight, regularization, slopes
        )

    has_moved = jnp.any(first_kernel(state.params) != first_kernel(before.params))
    tables = repeat(has_moved * jnp.maximum(-(-new // sizes.NEW_ID_ROWS), 1), step, state.params[TABLES])
    counts = own.ids.replace(new=jnp.where(has_moved, 0, own.ids.new))
    return state.replace(params={**state.params, TABLES: tables}, learner=own.replace(ids=counts))
