"""The refit: a pure function of the replay buffer that computes the scales, the penalty and the last layer's Z anew.

Nothing has to track them in between, Z agrees with today's features, and a discount is only a weight for each row.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax.agents import ids
from neuralucb_jax.agents.state import State
from neuralucb_jax.covariances.full import normal_equations
from neuralucb_jax.training.replay import Rows


def is_due(agent: Any, state: State) -> Array:
    """Says whether the rows have grown by a share since the last refit, or the rewards have differed at last."""
    own = state._own
    recent = jnp.minimum(own.replay.num_rows(agent.discount), own.replay.recent)
    has_woken = own.errors is not None and ~own.scales.rewards.has_varied & (own.errors.sums[0] > 0)
    return (own.unfitted >= agent._tuning.refit_share * recent) | has_woken


def refit(agent: Any, state: State) -> State:
    """Refits the state of a `NeuralUCB`. A Z over all of θ stays as it is."""
    own, tuning = state._own, agent._tuning
    own = own.replace(replay=tuning.memory.make_room(own.replay, own.scales.rewards.standard, agent.discount))
    spread_out = np.arange(sizes.ROWS_JUDGED, dtype=np.float32) / sizes.ROWS_JUDGED
    inputs = own.scales.features(own.replay.take(own.replay.draw(spread_out, agent.discount)).contexts)
    if agent.normalize or agent._calibrates:
        scales = agent._in_use(tuning.scaling.fit(own.replay, agent.discount, agent._loss))
        if agent._trains_by_epochs:  # θ cannot follow new scales while it is held
            scales = scales.in_units_of(own.scales, only_if=own.trainer.tree.evidence > 0)
        own = own.replace(scales=scales)
    if agent._calibrates:
        old = state._own.scales.rewards
        means = jnp.maximum(old.origin + old.unit * agent._model(state).outputs(state.params, inputs), old.floor)
        own = own.replace(
            errors=tuning.calibration.refit(own.errors, old, own.scales.rewards, agent._loss.expected(means))
        )
    own = own.replace(ids=own.ids and ids.refit(agent, state, inputs), unfitted=jnp.zeros_like(own.unfitted))
    state = state.replace(_own=own)
    return _with_last_layer(agent, state) if own.unfaded is None else state


def _with_last_layer(agent: Any, state: State) -> State:
    """Sums Z over the buffer. One Newton step then takes the last layer to its best weights under the new scales."""
    own, model, z, scale = state._own, agent._model(state), state.covariance, state._own.scales.rewards

    def add(sums: Any, rows: Rows, weights: Array) -> Any:
        rows, heads = agent._inputs(state, rows), rows.heads(model.num_outputs)
        mean = scale.origin + scale.unit * model.predict(state.params, rows.contexts, heads)[:, 0]
        g = agent._gradients(state, rows.contexts, heads).factors[0].right[:, 0]
        errors = (rows.rewards - agent._loss.expected(mean)) / scale.unit
        return normal_equations(sums, g, heads[:, 0], weights * agent._loss.curvature(mean), weights * errors)

    gram, slope = own.replay.reduce(add, (jnp.zeros_like(z.root), jnp.zeros_like(z.root[:, 0])), agent.discount)
    penalty = agent._penalty(state)
    ridge = penalty * (agent._tuning.calibration.narrowing if agent._calibrates else 1)
    trainer = own.trainer.tree
    held = agent._tuning.stiffness * trainer.evidence * model.heads_of(trainer.fisher) if agent._trains_by_epochs else 0
    gram += np.eye(gram.shape[-1], dtype=gram.dtype) * jnp.atleast_2d(held)[:, None]
    z = z.rebuilt(gram, ridge, bool(agent.radius))
    if own.correction is not None:
        gaps = model.heads_of(optax.tree.sub(model.theta(state.params), trainer.anchor))
        step = z.solve(slope - (penalty + held) * gaps)
        own = own.replace(correction=own.correction + agent._tuning.newton * (step - own.correction))
    return state.replace(covariance=z, _own=own)
