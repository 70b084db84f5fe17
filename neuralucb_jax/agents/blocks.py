"""Plays a block of rounds whose rewards are already drawn, with the result that `select` and `update` would have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import fori_loop
from neuralucb_jax._core.trees import put, take
from neuralucb_jax.agents import rounds
from neuralucb_jax.agents.base import assemble, overrides
from neuralucb_jax.agents.designs import checked, is_built_in
from neuralucb_jax.agents.inputs import as_arrays, as_contexts
from neuralucb_jax.agents.state import Decision


class Block(NamedTuple):
    """Rounds in order, along the first axis of each field."""

    keys: Array
    contexts: Any
    rewards: Array  # [rounds, arms]
    masks: Any  # [rounds, arms]


def may_discount(agent: Any) -> bool:
    """Says whether an agent, or a stack of them, may have a discount below 1 anywhere. If not, less is compiled."""
    leaves = jax.tree_util.tree_leaves_with_path(agent)
    rates = [leaf for path, leaf in leaves if jax.tree_util.keystr(path).endswith(".discount")]
    return _plays_its_own_way(agent) or any(isinstance(x, jax.core.Tracer) or np.any(np.asarray(x) < 1) for x in rates)


def block_size(agent: Any, discounts: bool) -> int:
    """Returns how many rounds to draw for a block."""
    if _plays_its_own_way(agent):
        return sizes.ROUNDS_DRAWN_FOR_USERS
    steady = assemble(agent, discounts).posterior.steady_rounds
    pieces = -(-steady // sizes.ROUNDS_AT_FIXED_PARAMS)
    return -(-steady // pieces) if steady > 1 else sizes.ROUNDS_DRAWN


def play_block(
    agent: Any, discounts: bool, state: Any, block: Block, limit: Array, records: bool
) -> tuple[Any, tuple[Array, ...], Array]:
    """Plays up to `limit` rounds. Returns the state, what was decided, and how many rounds were played.

    What was decided is the actions [rounds], and if it `records`, the means and the bonuses [rounds, arms].
    """
    blank = jnp.zeros(len(block.rewards), jnp.int32), *[jnp.zeros_like(block.rewards)] * (2 * records)

    def kept(state: Any, decision: Any) -> tuple[Any, tuple[Array, ...]]:
        fields = zip(Decision._fields, blank, strict=False)
        return state, tuple(jnp.asarray(getattr(decision, name), like.dtype) for name, like in fields)

    if _plays_its_own_way(agent):
        return _one_by_one(lambda state, row: kept(*_public_round(agent, state, row)), state, block, limit, blank)
    parts = assemble(checked(agent, state), discounts)
    contexts = as_contexts(_as_batch(block.contexts), state, parts.layout, batched=True)
    if (arms := parts.layout.num_arms(contexts)) != block.rewards.shape[1]:
        raise ValueError(f"The context is for {arms} arms, but there are {block.rewards.shape[1]} rewards.")
    rows = rounds.draw_noise(parts, block.keys, arms), contexts, block.rewards.astype(state.gamma.dtype), block.masks

    def at_once(state: Any, rows: tuple[Any, ...], count: Array | int) -> tuple[Any, tuple[Array, ...]]:
        noise, contexts, rewards, masks = rows
        return kept(*rounds.play(parts, noise, state, contexts, rewards, masks, jnp.arange(len(masks)) < count))

    if parts.posterior.steady_rounds == 1:
        return _one_by_one(lambda state, row: at_once(state, row, 1), state, rows, limit, blank)
    count = jnp.minimum(limit, parts.posterior.steady_rounds_left(state))
    return *at_once(state, rows, count), count


def _as_batch(contexts: Any) -> Any:
    """Reads each round as `select` would, since a tuple of stacked leaves is not a tuple of rounds."""
    return jax.vmap(lambda context: as_arrays("context", context, batched=False))(contexts)


def _plays_its_own_way(agent: Any) -> bool:
    return not is_built_in(agent) or overrides(agent, "select", "observe", "train", "update")


def _one_by_one(play: Callable[[Any, Any], Any], state: Any, rows: Any, limit: Array, blank: Any) -> Any:
    """Calls `play` with the state and each of `rows` in turn, as a block of one round, and fills in `blank`."""

    def step(i: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, decided = play(carry[0], take(rows, i, keepdims=True))
        return state, put(carry[1], i, decided)

    return *fori_loop(limit, step, (state, blank)), limit


def _public_round(agent: Any, state: Any, row: Block) -> tuple[Any, Any]:
    """The fallback for a user's agent, and for a subclass that overrides a step of the round."""
    key, context, rewards, mask = jax.tree.map(lambda x: x[0], row)
    decision = agent.select(key, state, context, mask)
    return agent.update(state, context, decision.action, rewards[decision.action]), decision
