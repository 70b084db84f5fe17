"""The steps of a round, which the public methods and `rollout` share. `contexts` is checked, and has a batch of 1."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import map_drawing, scan
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax._core.trees import take
from neuralucb_jax.agents.state import Decision, Prediction, State
from neuralucb_jax.contexts.structure import are_sound
from neuralucb_jax.rules.rules import sampler_for
from neuralucb_jax.rules.samplers import Estimates, Sampler
from neuralucb_jax.training.replay import Rows


def sampler_of(agent: Any) -> Sampler:
    """Returns what applies the agent's rule."""
    return sampler_for(agent.rule, agent._loss.in_reward_units)


def predict(agent: Any, state: State, contexts: Any) -> Prediction:
    """Predicts every arm. One whose context is bad gets the mean NaN, and so is never played."""
    prediction = agent._layout.over_arms(lambda rows, heads: agent._predict(state, rows, heads), contexts)
    return prediction._replace(mean=jnp.where(agent._layout.are_sound(contexts), prediction.mean, jnp.nan))


def estimates(state: State, prediction: Prediction, mask: Array) -> Estimates:
    """Returns what the rule sees."""
    return Estimates(prediction.mean[0], prediction.width[0], state.num_observations, mask, state._monitor.reward_scale)


def decide(agent: Any, noise: Any, seen: Estimates) -> Decision:
    """Applies the rule, given the `noise` that its sampler drew."""
    action, propensity = sampler_of(agent).choose(noise, seen)
    mean, bonus = agent._loss.in_reward_units(seen.mean, seen.width)
    return Decision(action, mean, bonus, propensity.astype(mean.dtype))


def draw_noise(agent: Any, keys: Array, num_arms: int) -> Any:
    """Draws the noise of a decision for each key."""
    return map_drawing(keys, lambda key: sampler_of(agent).draw(key, num_arms), keys)


def pick(agent: Any, noise: Any, state: State, contexts: Any, mask: Array) -> tuple[State, Decision]:
    """Decides, and counts the pick into Z, so that it lowers the uncertainty that later picks see."""
    prediction = predict(agent, state, contexts)
    decision = decide(agent, noise, estimates(state, prediction, mask))
    row, is_sound = _played(agent, contexts, decision.action, jnp.zeros_like(state.gamma))
    played = _of_arm(prediction, row.arms[0])
    return agent._add_to_z(state, row, played, is_sound & _is_moderate(played)), decision


def observe(
    agent: Any, state: State, contexts: Any, action: Array, reward: Array, valid: Array, known: Prediction | None = None
) -> State:
    """Learns from one reward if it is `valid`, or counts it as rejected. `known` is `predict` under this state."""
    row, is_sound = _played(agent, contexts, action, reward)
    faded = agent._fade(state, (valid & is_sound).astype(jnp.int32))
    played = _of_arm(known, row.arms[0]) if known is not None and faded is state else None
    return _record(agent, faded, row, valid, is_sound, 0, played)


def observe_batch(agent: Any, state: State, contexts: Any, actions: Array, rewards: Array, valid: Array) -> State:
    """Does `observe` for each row in turn, except that a discount fades the earlier rows only once."""
    rows, are_sound = each_played(agent, contexts, actions, rewards)
    counts = jnp.cumsum(valid & are_sound, dtype=jnp.int32)
    each = rows, valid, are_sound, counts[-1] - counts
    return scan(lambda state, row: (_record(agent, state, *row), None), agent._fade(state, counts[-1]), each)[0]


def each_played(agent: Any, contexts: Any, actions: Array, rewards: Array) -> tuple[Rows, Array]:
    """Returns each round's played row, as a batch of 1, and whether it can be learned from."""
    return jax.vmap(lambda c, *rest: _played(agent, as_batch(c), *rest))(contexts, actions, rewards)


def as_batch(context: Any) -> Any:
    """Gives one round's context a batch axis."""
    return jax.tree.map(lambda x: x[None], context)


def _played(agent: Any, contexts: Any, action: Array, reward: Array) -> tuple[Rows, Array]:
    """Returns the played arm's row, and whether it can be learned from."""
    in_range = (action >= 0) & (action < agent._layout.num_arms(contexts))
    arms = jnp.where(in_range, action, 0)[None]
    row = Rows(agent._layout.played(contexts, arms), arms, reward[None])
    return row, in_range & are_sound(row.contexts, 1)[0] & agent._accepts(reward)


def _record(
    agent: Any, state: State, row: Rows, valid: Array, is_sound: Array, later: Any, played: Prediction | None = None
) -> State:
    if played is None:
        played = agent._predict(state, row.contexts, row.heads(agent._layout.num_heads))
    taken, expected = valid & is_sound & _is_moderate(played), agent._loss.expected(played.mean[0, 0])
    state = state.replace(
        num_observations=saturating_add(state.num_observations, taken),
        num_rejected=saturating_add(state.num_rejected, valid & ~taken),
        _monitor=state._monitor.add(row.arms[0], row.rewards[0], expected, played.uncertainty[0, 0], taken),
    )
    return agent._learn(state, row, played, taken, later)


def _of_arm(prediction: Prediction, arm: Array) -> Prediction:
    return jax.tree.map(lambda x: take(x, arm, axis=1, keepdims=True) if x.shape[1] > 1 else x, prediction)


def _is_moderate(played: Prediction) -> Array:
    """Says whether gᵀZ⁻¹g is far from overflowing."""
    return played.uncertainty[0, 0] ** 2 <= jnp.finfo(played.mean.dtype).max / sizes.OVERFLOW_MARGIN
