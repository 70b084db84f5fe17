"""The steps of a round, written once for every agent: predict, pick, observe, and train if that is due."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import map_drawing, repeat, scan
from neuralucb_jax._core.sums import add_up, saturating_add
from neuralucb_jax._core.trees import in_pieces, take, zeroed
from neuralucb_jax.agents.monitor import moments_with, scale_of
from neuralucb_jax.agents.posterior import Posterior
from neuralucb_jax.agents.state import Decision, State, monitor_of, with_monitor
from neuralucb_jax.contexts.layouts import Layout
from neuralucb_jax.contexts.structure import are_sound
from neuralucb_jax.means.base import Prediction, Rows
from neuralucb_jax.rules.samplers import Estimates, Sampler


class Parts(NamedTuple):
    """An agent, as the functions here see it. `contexts` is always [batch, ...], checked and in the state's dtype."""

    layout: Layout
    posterior: Posterior
    sampler: Sampler
    train: Callable[[State], State]  # one scheduled training


def keeps_rows(parts: Parts, state: State) -> bool:
    """Says whether any Z is made of the past rows themselves, as the dual form is."""
    return any(member.state.covariance.headroom() is not None for member in parts.posterior.models(state))


def predict(parts: Parts, state: State, contexts: Any) -> Prediction:
    """Predicts every arm. One whose context is bad gets the mean NaN, and so is never played."""
    prediction = parts.layout.over_arms(lambda rows, heads: parts.posterior.predict(state, rows, heads), contexts)
    return prediction._replace(mean=jnp.where(parts.layout.are_sound(contexts), prediction.mean, jnp.nan))


def estimate(parts: Parts, state: State, prediction: Prediction, mask: Array) -> Estimates:
    """Returns what the rule sees of a single context."""
    width = parts.posterior.width(state, prediction, parts.posterior.scratch(state, prediction, 1), 0)
    return Estimates(prediction.mean[0], width, state.num_observations, mask, scale_of(monitor_of(state).moments))


def uncertainty(parts: Parts, state: State, contexts: Any) -> Array:
    """Returns √(gᵀZ⁻¹g) for the arms of a single context. A blend mixes its members' as it mixes their means."""
    members = parts.posterior.models(state, predict(parts, state, contexts))
    terms = [weight * model.uncertainty(own, model.scratch(state, own, 1), 0) for model, state, own, weight in members]
    return jnp.where(parts.layout.are_sound(contexts)[0], add_up(terms), jnp.nan)


def decide(parts: Parts, noise: Any, estimates: Estimates) -> Decision:
    """Applies the rule."""
    action, propensity = parts.sampler.choose(noise, estimates)
    mean, bonus = parts.posterior.in_reward_units(estimates.mean, estimates.width)
    return Decision(action, mean, bonus, propensity.astype(mean.dtype))


def draw_noise(parts: Parts, keys: Array, num_arms: int) -> Any:
    """Draws the noise of a decision for each key."""
    return map_drawing(keys, lambda key: parts.sampler.draw(key, num_arms), keys)


def pick(
    parts: Parts, noise: Any, state: State, prediction: Prediction, masks: Array, rewards: Array | None = None
) -> Decision:
    """Makes a pick for each entry of `noise`: one from each context, or all from a single context, without repeats.

    Each pick is counted into a scratch Z before the next. Given the `rewards` [batch, arms] that the picks will earn,
    it decides as if each were observed at once.
    """
    (batch, arms), num_picks = prediction.mean.shape, len(jax.tree.leaves(noise)[0])
    if num_picks == 1:
        decision = decide(parts, jax.tree.map(lambda x: x[0], noise), estimate(parts, state, prediction, masks[0]))
        return jax.tree.map(lambda x: x[None], decision)
    accepted, is_slate = parts.posterior.accepts(state, prediction, rewards), batch < num_picks

    def turn(carry: Any, inputs: tuple[Array, Any]) -> tuple[Any, Decision]:
        (scratch, count, moments, free), (slot, noise) = carry, inputs
        row = jnp.zeros_like(slot) if is_slate else slot
        width = parts.posterior.width(state, prediction, scratch, row)
        decision = decide(
            parts, noise, Estimates(prediction.mean[row], width, count, masks[row] & free, scale_of(moments))
        )
        arm = jnp.maximum(decision.action, 0).astype(jnp.uint32)  # an unsigned index needs no test of its sign
        counted = (decision.action >= 0) & accepted[row, arm]
        if is_slate:
            free &= jnp.arange(arms) != decision.action
        if rewards is not None:
            count, moments = saturating_add(count, counted), moments_with(moments, rewards[row, arm], counted[None])
        return (scratch.count(slot, row, arm, counted), count, moments, free), decision

    scratch = parts.posterior.scratch(state, prediction, num_picks)
    start = scratch, state.num_observations, monitor_of(state).moments, jnp.ones(arms, bool)
    return scan(turn, start, (jnp.arange(num_picks, dtype=jnp.uint32), noise))[1]


def pick_batch(parts: Parts, noise: Any, state: State, contexts: Any, masks: Array) -> Decision:
    """Does `pick` for each of the contexts. A long batch goes a piece at a time, so that its cost is linear.

    The dual form could drop old rows if picks were added to it, so it handles the batch in one piece.
    """
    size = len(masks)
    if size <= 2 * sizes.ROWS_PICKED or keeps_rows(parts, state):
        return pick(parts, noise, state, predict(parts, state, contexts), masks)

    def piece(state: State, places: Array) -> tuple[State, Decision]:
        own_noise, own, own_masks = jax.tree.map(lambda x: x[places], (noise, contexts, masks))
        prediction = predict(parts, state, own)
        decisions = pick(parts, own_noise, state, prediction, own_masks)
        arms = jnp.maximum(decisions.action, 0)
        played = jax.tree.map(lambda x: _of_arms(x, arms), prediction)
        counted = (decisions.action >= 0) & parts.posterior.accepts(state, played, None)[:, 0]
        rows = Rows(parts.layout.played(own, arms), arms, jnp.zeros_like(played.mean[:, 0]))
        return parts.posterior.with_picks(state, *zeroed((rows, played), unless=counted), counted), decisions

    decisions = scan(piece, state, in_pieces(jnp.arange(size), -(-size // sizes.ROWS_PICKED)))[1]
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:size], decisions)


def observe(
    parts: Parts,
    state: State,
    contexts: Any,
    actions: Array,
    rewards: Array,
    valid: Array,
    known: Prediction | None = None,
) -> tuple[State, Array]:
    """Learns from the `valid` rows, and counts those that are refused. Also returns which rows [batch] it took.

    `known` is the prediction of every arm, if a pick under this same state has just made it, and so has passed over
    any arm whose context is bad.
    """
    sound = (actions >= 0) & (actions < parts.layout.num_arms(contexts))
    arms = jnp.where(sound, actions, 0)
    rows = Rows(parts.layout.played(contexts, arms), arms, rewards)
    if known is None:
        played = parts.posterior.predict(state, rows.contexts, rows.heads(parts.layout.num_heads))
        sound &= are_sound(rows.contexts, 1)
    else:
        played = jax.tree.map(lambda x: _of_arms(x, arms), known)
    taken = valid & sound & parts.posterior.accepts(state, played, rewards[:, None])[:, 0]
    rows, played = zeroed((rows, played), unless=taken)
    state = state.replace(
        num_observations=saturating_add(state.num_observations, taken),
        num_rejected=saturating_add(state.num_rejected, valid & ~taken),
    )
    trained = [member for member in parts.posterior.models(state, played) if member.model.is_trained]
    forecasts = tuple(jnp.nan_to_num(model.mean.loss.expected(own.mean[:, 0])) for model, _, own, _ in trained)
    state = with_monitor(state, monitor_of(state).add(rows, forecasts, taken))
    return parts.posterior.learn(state, rows, played, taken), taken


def _of_arms(x: Array, arms: Array) -> Array:
    """Takes one of the `arms` [rows] from each row of x [rows, arms or 1, ...]."""
    if x.shape[1] == 1:
        return x
    return take(x, arms[0], axis=1, keepdims=True) if len(x) == 1 else x[jnp.arange(len(x)), arms, None]


def train_if_due(parts: Parts, before: State, state: State, most: int) -> State:
    """Runs the trainings that fell due since `before`, up to `most` of them."""
    if not parts.posterior.is_trained:
        return state
    due = jnp.minimum(parts.posterior.trainings_due(before, state), most)
    return repeat(due, lambda _, state: parts.train(state), state, most)


def play(
    parts: Parts, noise: Any, state: State, contexts: Any, rewards: Array, masks: Array, valid: Array
) -> tuple[State, Decision, Array]:
    """Plays the `valid` rounds, whose `rewards` [rounds, arms] are already drawn.

    Returns the state, the decisions, and which rounds were learned from. The result is that of `select` and `update`,
    as long as nothing but Z would change before the last round.
    """
    prediction = predict(parts, state, contexts)
    in_order = parts.posterior.in_order(state, prediction, jnp.cumsum(jnp.any(masks, axis=1), dtype=jnp.int32))
    decisions = pick(parts, noise, state, in_order, masks, rewards)
    paid = _of_arms(rewards, jnp.maximum(decisions.action, 0))[:, 0]
    observed, taken = observe(parts, state, contexts, decisions.action, paid, valid, prediction)
    return train_if_due(parts, state, observed, 1), decisions, taken
