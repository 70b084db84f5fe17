"""Finds the highest bound in a box of actions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import scan
from neuralucb_jax.agents import inputs
from neuralucb_jax.agents.decisions import Point
from neuralucb_jax.agents.derivatives import differentiable
from neuralucb_jax.agents.rounds import Player
from neuralucb_jax.contexts.nodes import Candidates
from neuralucb_jax.covariances.base import chooses_by_rows
from neuralucb_jax.learners.state import State
from neuralucb_jax.rules.samplers import EpsilonSampler


def select(player: Player, key: Array, state: State, shared: Any, low: Any, high: Any) -> Point:
    """Does `Agent.select_continuous`."""
    if not isinstance(sampler := player.sampler, EpsilonSampler):
        raise ValueError(
            f"select_continuous needs the rule UCB or EpsilonGreedy, but the rule is {type(player.rule).__name__}. "
            "For another rule, pass a grid of actions to select."
        )
    shape, is_plain = _action_shape(state, shared, bool(player.layout.arm_axes))
    low, high = _box(low, high, shape, state.gamma.dtype)
    shared = None if is_plain else inputs.as_arrays("shared", shared, batched=False)

    def actions(units: Array) -> Array:
        return jnp.clip(low + (high - low) * units.reshape(-1, *shape), low, high)

    def estimates(fixed: tuple[Player, State, Any], points: Array) -> tuple[Array, Array]:
        player, state, shared = fixed
        contexts = player.contexts(state, points if is_plain else Candidates(shared, points), batched=False)
        prediction = player.predict(state, player.offer(state, contexts))
        return prediction.mean[0], prediction.width[0]

    def score(fixed: Any, point: Array) -> Array:
        return sampler.score(*estimates(fixed, point))[0]

    fixed, (coin, uniform_key, search_key) = (player, state, shared), jax.random.split(key, 3)
    keeps_rows = chooses_by_rows(state)
    best = highest(
        search_key,
        lambda units: sampler.score(*estimates(fixed, actions(units))),
        lambda units: differentiable(score, fixed, low + (high - low) * units.reshape(1, *shape), keeps_rows),
        low.size,
        low.dtype,
    )
    uniform = jax.random.uniform(uniform_key, best.shape, best.dtype)
    point = actions(jnp.where(jax.random.bernoulli(coin, sampler.epsilon), uniform, best))
    mean, bonus = player.learner.likelihood.in_reward_units(*estimates(fixed, point))
    return Point(jnp.where(low <= high, point[0], jnp.nan), mean[0], bonus[0])


def check_order(low: Any, high: Any) -> None:
    """Refuses ends that are known to make no box. Under `jit` they give the action NaN, which `update` rejects."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((low, high))):
        return
    low, high = np.asarray(low, float), np.asarray(high, float)
    if (low.size == high.size or 1 in (low.size, high.size)) and not np.all(np.isfinite(high - low) & (low <= high)):
        raise ValueError(f"low must not be above high, and both must be finite, but they are {low} and {high}.")


def highest(
    key: Array, of_many: Callable[[Array], Array], of_one: Callable[[Array], Array], size: int, dtype: Any
) -> Array:
    """Maximises a function over [0, 1]^size, given it for a batch of points and differentiably for one.

    The best of many random points climb by the signs of their gradients (Rprop), which no choice of units can upset.
    """
    # Bounds are often highest at the edges, so a share of the coordinates start there.
    margin, shape = sizes.BOX_MARGIN, (sizes.BOX_POINTS, size)
    points = jax.random.uniform(key, shape, dtype, -margin, 1 + margin).clip(0, 1)
    best = lax.top_k(jnp.nan_to_num(of_many(points), nan=-jnp.inf), sizes.BOX_CLIMBERS)[1]

    def climb(carry: Any, _: Any) -> tuple[Any, tuple[Array, Array]]:
        points, steps, before = carry
        values, slopes = jax.vmap(jax.value_and_grad(of_one))(points)
        signs = jnp.sign(jnp.nan_to_num(slopes))
        steps *= jnp.where(signs * before < 0, sizes.BOX_SHRINKING, sizes.BOX_GROWTH)
        return (jnp.clip(points + steps * signs, 0, 1), steps, signs), (points, values)

    starts = points[best]
    steps = jnp.full_like(starts, sizes.BOX_POINTS ** (-1 / size) / 4)  # a quarter of the random points' spacing
    visited, found = scan(climb, (starts, steps, jnp.zeros_like(starts)), jnp.arange(sizes.BOX_STEPS))[1]
    return visited.reshape(-1, size)[jnp.argmax(jnp.nan_to_num(found, nan=-jnp.inf))]


def _action_shape(state: State, shared: Any, has_row_per_arm: bool) -> tuple[tuple[int, ...], bool]:
    """Returns the shape of one action, and whether it is the whole context."""
    context = state.signature.context
    own = [field for field in context.fields if not field.is_shared]
    example = jax.tree.unflatten(context.tree, context.fields)
    is_offer = isinstance(example, Candidates) and example.arms is own[0] and not own[0].vocabulary
    if not has_row_per_arm or not (is_offer or (context.is_array and shared is None)):
        raise ValueError(
            "select_continuous needs an agent without num_arms, whose state was made with "
            "init(key, Candidates(shared, jnp.zeros((1, dimensions))))."
        )
    return own[0].shape, not is_offer


def _box(low: Any, high: Any, shape: tuple[int, ...], dtype: Any) -> tuple[Array, Array]:
    low, high = jnp.asarray(low, dtype), jnp.asarray(high, dtype)
    if not {low.shape, high.shape} <= {(), shape}:
        raise ValueError(f"low and high have the shapes {low.shape} and {high.shape}, but each must be () or {shape}.")
    return jnp.broadcast_to(low, shape), jnp.broadcast_to(high, shape)
