"""What a context's categories add to a round, a training and a refit of `NeuralUCB`. See `training.embeddings`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.loops import repeat
from neuralucb_jax.agents.state import State
from neuralucb_jax.networks.inputs import TABLES
from neuralucb_jax.networks.mlp import first_kernel
from neuralucb_jax.training.embeddings import IdCounts


def width(agent: Any, state: State, contexts: Any, heads: Array, mean: Array) -> Array:
    """Returns what rarely seen values add to √(gᵀZ⁻¹g): [rows, arms]."""
    own, stretch = state._own, agent._loss.curvature(mean) ** -0.5
    noise = stretch * (1 if own.errors is None else own.errors.noise)
    return stretch * agent._tuning.embedding.width(
        own.ids, agent._model(state), contexts, heads, noise, not agent.num_arms
    )


def fit_tables(agent: Any, before: State, state: State) -> State:
    """Lets the tables see each new row. They count as part of the first layer, and stand still whenever it has."""
    if not jax.tree.leaves(state.params[TABLES]):
        return state
    own, part, scale = state._own, agent._tuning.embedding, state._own.scales.rewards
    new = jnp.minimum(own.ids.new, jnp.minimum(own.replay.stored, own.replay.recent))

    def step(index: Array, tables: Any) -> Any:
        ages, weights = part.rows_of_step(own.replay, new, index, state.num_observations, agent.discount)
        rows = agent._inputs(state, own.replay.take(ages), in_folds=False)

        def slopes(f: Array) -> tuple[Array, Any]:
            mean = scale.origin + scale.unit * f
            return (agent._loss.expected(mean) - rows.rewards) / scale.unit, agent._loss.curvature(mean)

        params = {**state.params, TABLES: tables}
        return part.step(own.ids, agent._model(state), params, rows, weights, state.covariance.regularization, slopes)

    has_moved = jnp.any(first_kernel(state.params) != first_kernel(before.params))
    tables = repeat(has_moved * jnp.maximum(-(-new // sizes.NEW_ID_ROWS), 1), step, state.params[TABLES])
    counts = own.ids.replace(new=jnp.where(has_moved, 0, own.ids.new))
    return state.replace(params={**state.params, TABLES: tables}, _own=own.replace(ids=counts))


def refit(agent: Any, state: State, inputs: Any) -> IdCounts:
    """Measures each category's effect on some standardised rows, and lets a discount fade the counts."""
    counts = state._own.ids.measured(agent._model(state), state.params, inputs)
    return counts.replace(counts=optax.tree.scale(discount.weight(agent.discount, state._own.unfitted), counts.counts))
