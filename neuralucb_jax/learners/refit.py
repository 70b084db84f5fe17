"""The refit: a pure function of the replay buffer that computes the scales, the penalty and the last layer's Z anew.

Nothing has to track them in between, Z agrees with today's features, and a discount is only a weight for each row.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax.covariances.full import LastLayer, normal_equations
from neuralucb_jax.learners.online import Online, OnlineLearner, OnlineState
from neuralucb_jax.training import level
from neuralucb_jax.training.replay import Rows


def refit(learner: OnlineLearner, recipe: Online, state: OnlineState) -> OnlineState:
    """Returns the state after a refit. A Z over all of θ stays as it is."""
    own, tuning, rate, model = state.learner, recipe.tuning, learner.discount, learner.model(state)
    own = own.replace(replay=tuning.memory.make_room(own.replay, functools.partial(targets, learner, state), rate))
    spread_out = jnp.asarray(np.arange(sizes.ROWS_JUDGED) / sizes.ROWS_JUDGED, jnp.float32)
    inputs = own.scales.features(own.replay.take(own.replay.draw(spread_out, rate)).contexts)
    if learner.normalize or recipe.calibrates:
        scales = tuning.scaling.fit(own.replay, rate, learner.loss, own.level, _chosen_columns(learner, state))
        scales = scales if learner.normalize else scales.only_measured()
        # θ cannot follow new scales while a long log holds it. That log says nothing about features far from its own.
        descent = own.trainer.tree
        descent = descent.replace(evidence=jnp.where(scales.has_left(own.scales), 0, descent.evidence))
        scales = scales.in_units_of(own.scales, only_if=jnp.any(descent.evidence > 0))
        own = own.replace(scales=scales, trainer=own.trainer.holding(descent))
    if recipe.calibrates:
        old = state.learner.scales.rewards
        means = learner.loss.expected(
            jnp.maximum(old.origin + old.unit * model.outputs(state.params, inputs), old.floor)
        )
        own = own.replace(errors=tuning.calibration.refit(own.errors, old, own.scales.rewards, means))
    kept = discount.weight(rate, own.unfitted)
    own = own.replace(flags=optax.tree.scale(kept, own.flags))
    if model.has_tables:
        ids = own.ids.measured(model, state.params, inputs)
        own = own.replace(ids=ids.replace(counts=optax.tree.scale(kept, ids.counts)))
    state = state.replace(learner=own.replace(unfitted=jnp.zeros_like(own.unfitted)))
    return _with_last_layer(learner, recipe, state) if isinstance(state.covariance, LastLayer) else state


def targets(learner: OnlineLearner, state: OnlineState, rows: Rows) -> Array:
    """Returns the rows' rewards in standard units, less their levels."""
    scale = state.learner.scales.rewards
    rewards = level.clipped(rows, state.learner.level, learner.loss, scale)
    return (rewards - level.in_reward_units(rows.offsets, learner.loss, scale) - scale.center) / scale.spread


def _chosen_columns(learner: OnlineLearner, state: OnlineState) -> np.ndarray:
    """Marks the context's numbers that describe an arm."""
    each = [[not field.is_shared] * math.prod(field.shape) for field in state.row.fields if not field.vocabulary]
    return np.concatenate([[], *each]).astype(bool) & (learner.network.num_arms is None)


def _with_last_layer(learner: OnlineLearner, recipe: Online, state: OnlineState) -> OnlineState:
    """Sums Z over the buffer. One Newton step then takes the last layer to its best weights under the new scales."""
    own, model, z, tuning = state.learner, learner.model(state), state.covariance, recipe.tuning
    theta, descent, penalty = model.theta(state.params), own.trainer.tree, recipe.penalty(learner, state)

    def add(sums: Any, rows: Rows, weights: Array) -> Any:
        rows, heads = learner.standardised(state, rows), rows.heads(model.num_outputs)
        means, g = learner.means(state, model, theta, rows), learner.features(state, rows.contexts, heads)
        errors = learner.loss.residual(means, rows.rewards, own.scales.rewards) / own.scales.rewards.unit
        vectors = g.factors[0].right[:, 0]
        return normal_equations(sums, vectors, heads[:, 0], weights * learner.loss.curvature(means), weights * errors)

    gram, slope = own.replay.reduce(add, (jnp.zeros_like(z.root), jnp.zeros_like(z.root[:, 0])), learner.discount)
    held = tuning.stiffness * descent.evidence * model.heads_of(descent.fisher)
    gram += np.eye(gram.shape[-1], dtype=gram.dtype) * held[:, None]
    z = z.rebuilt(gram, penalty * (tuning.calibration.narrowing if recipe.calibrates else 1), bool(recipe.radius))
    if own.correction is not None:
        step = z.solve(slope - (penalty + held) * model.heads_of(optax.tree.sub(theta, descent.anchor)))
        own = own.replace(correction=own.correction + tuning.newton * (step - own.correction))
    return state.replace(covariance=z, learner=own)
