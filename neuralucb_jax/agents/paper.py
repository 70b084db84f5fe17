"""The training of Zhou, Li and Gu: J steps from θ₀ on Σ loss + mλ‖θ − θ₀‖²/2."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import fori_loop
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.agents.state import State
from neuralucb_jax.networks.model import Model
from neuralucb_jax.rules.radius import optimization_error, stable_learning_rate
from neuralucb_jax.training import optimizers
from neuralucb_jax.training.replay import Rows


@saved_as(start="start", key="key")
class PaperState(struct.PyTreeNode):
    """What each training starts from."""

    start: Any  # θ₀
    key: Array  # raw Threefry key data, which every serialiser takes. Each training adds 1 to its first word


def retrain(agent: Any, old: State, num_steps: Any) -> State:
    """Trains from θ₀. A training that diverges is undone and counted."""
    own, model, trainer = old._own, agent._model(old), old._own.trainer.tree
    scales = agent._tuning.scaling.fit(own.replay, agent.discount, agent._loss) if agent.normalize else own.scales
    state, replay, n = old.replace(_own=own.replace(scales=scales)), own.replay, own.replay.num_rows(agent.discount)
    rate, scale = _step_size(agent, n, state.covariance.regularization)
    optimizer = optimizers.build(agent.optimizer, rate)

    def summed_loss(theta: Any, rows: Rows, weights: Any) -> Array:
        return jnp.sum(weights * _losses(agent, state, model, theta, rows))

    def slope_at(theta: Any, index: Array) -> Any:
        if agent.batch_size:
            rows = replay.take(replay.draw(_uniform(agent, trainer.key, index, num_steps), agent.discount))
            return jax.grad(summed_loss)(theta, rows, n / agent.batch_size)

        def add(total: Any, rows: Rows, weights: Array) -> Any:
            return optax.tree.add(total, jax.grad(summed_loss)(theta, rows, weights))

        return replay.reduce(add, optax.tree.zeros_like(theta), agent.discount, replay.stored)

    def step(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        theta, optimizer_state = carry
        slope = optax.tree.add_scale(
            slope_at(theta, index), agent._penalty(state), optax.tree.sub(theta, trainer.start)
        )
        updates, optimizer_state = optimizers.update(optimizer, optax.tree.scale(scale, slope), optimizer_state, theta)
        return optax.apply_updates(theta, updates), optimizer_state

    theta = fori_loop(num_steps, step, (trainer.start, optimizer.init(trainer.start)))[0]
    judged = replay.take(replay.draw(jnp.arange(sizes.ROWS_JUDGED) / sizes.ROWS_JUDGED, agent.discount))
    before, after = (jnp.mean(_losses(agent, state, model, x, judged)) for x in (model.theta(old.params), theta))
    diverged = ~all_finite((theta, after)) | (after > sizes.DIVERGENCE * (1 + before))
    state = tree_where(diverged, old, state.replace(params=model.with_theta(old.params, theta)))
    own = state._own.replace(trainer=own.trainer.holding(trainer.replace(key=trainer.key + jnp.uint32([1, 0]))))
    return agent._with_gamma(state.replace(num_diverged=saturating_add(state.num_diverged, diverged), _own=own))


def _losses(agent: Any, state: State, model: Model, theta: Any, rows: Rows) -> Array:
    rows, scale = agent._inputs(state, rows), state._own.scales.rewards
    f = model.predict(model.with_theta(state.params, theta), rows.contexts, rows.heads(model.num_outputs))[:, 0]
    return agent._loss.function(scale.origin + scale.unit * f, rows.rewards, scale.unit)


def _uniform(agent: Any, key: Array, index: Array, num_steps: Any) -> Array:
    """Returns the uniform numbers of one step's minibatch."""
    burst = min(sizes.STEPS_DRAWN, max(num_steps, 1)) if isinstance(num_steps, int) else sizes.STEPS_DRAWN
    key = jax.random.wrap_key_data(key + jnp.uint32([0, 1]) * jnp.uint32(index // burst), impl="threefry2x32")
    return jax.random.uniform(key, (burst, agent.batch_size), jnp.float32)[index % burst]


def error(agent: Any, state: State) -> Array:
    """Returns what the J steps leave of γ."""
    regularization = state.covariance.regularization
    t, steps = state.num_observations.astype(state.gamma.dtype), steps_at(agent, state.num_observations)
    rate, scale = _step_size(agent, jnp.maximum(t, 1), regularization)
    terms = (
        agent.network.depth,
        regularization,
        rate * scale * agent._penalty(state),
        steps,
        agent.optimization_constant,
    )
    return optimization_error(t, *terms)


def _step_size(agent: Any, t: Array, regularization: Array) -> tuple[Any, Any]:
    """Returns η, and what the loss is multiplied by."""
    if agent.learning_rate is None:
        return stable_learning_rate(t, agent.network.width, agent.network.depth, regularization), 1.0
    return agent.learning_rate, 1 / t if agent.mean_loss else 1.0


def steps_at(agent: Any, count: Array) -> Any:
    """Returns J after `count` observations."""
    return count if agent.train_steps is None else agent.train_steps
