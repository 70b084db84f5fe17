"""Plays a block of rounds whose rewards are already drawn. Every path gives what `select` and `update` would."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from neuralucb_jax.agents.base import Agent
from neuralucb_jax.rules.choice import choose, draw_luck

_ROUNDS_AT_ONCE = 256


class Block(NamedTuple):
    """Rounds in order, along the first axis of each field."""

    keys: Array
    contexts: Any
    rewards: Array  # [rounds, arms]
    masks: Any  # [rounds, arms]


def block_size(agent: Any) -> int | None:
    """Returns the rounds in a block, or None for an agent that must be driven through its public methods."""
    if not isinstance(agent, Agent):
        return None
    users = (kind for kind in type(agent).__mro__ if not kind.__module__.startswith("neuralucb_jax."))
    if any(name in vars(kind) for kind in users for name in ("select", "observe", "train", "update")):
        return None
    return agent._rounds_at_fixed_params() if _can_batch(agent) else _ROUNDS_AT_ONCE


def play(agent: Any, state: Any, block: Block, limit: Array) -> tuple[Any, Array, Array]:
    """Plays up to `limit` rounds. Returns the state, the actions [rounds] and how many were played."""
    if block_size(agent) is None:
        return _one_by_one(_public_round(agent, block), state, block, limit)
    agent, contexts = agent._prepare(state, block.contexts, batched=True)
    block = block._replace(contexts=contexts, rewards=block.rewards.astype(contexts.dtype))
    if agent._arms_in(contexts) != block.rewards.shape[1]:
        raise ValueError(
            f"The context is for {agent._arms_in(contexts)} arms, but there are {block.rewards.shape[1]} rewards."
        )
    if _can_batch(agent):
        return _at_once(agent, state, block, limit)
    return _one_by_one(_own_round(agent, block), state, block, limit)


def _can_batch(agent: Agent) -> bool:
    """Between trainings only Z moves, unless a discount fades it or a radius follows it."""
    return bool(agent._rounds_at_fixed_params()) and agent.discount is None and agent.radius is None


def _one_by_one(play_round: Any, state: Any, block: Block, limit: Array) -> tuple[Any, Array, Array]:
    def step(i: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        state, action = play_round(i, carry[0])
        return state, lax.dynamic_update_index_in_dim(carry[1], jnp.asarray(action, jnp.int32), i, 0)

    state, actions = lax.fori_loop(jnp.int32(0), limit, step, (state, jnp.zeros(len(block.rewards), jnp.int32)))
    return state, actions, limit


def _public_round(agent: Any, block: Block) -> Any:
    def play_round(i: Array, state: Any) -> tuple[Any, Array]:
        key, context, rewards, mask = jax.tree.map(lambda x: x[i], block)
        action = agent.select(key, state, context, mask).action
        return agent.update(state, context, action, rewards[action]), action

    return play_round


def _own_round(agent: Agent, block: Block) -> Any:
    """The same, with the block's random numbers drawn beforehand."""
    lucks = jax.vmap(lambda key: draw_luck(agent.rule, key, block.rewards.shape[1]))(block.keys)

    def play_round(i: Array, state: Any) -> tuple[Any, Array]:
        luck, context, rewards, mask = jax.tree.map(lambda x: x[i], (lucks, *block[1:]))
        predicted = agent._predict_all(state, context[None])
        action = choose(agent.rule, luck, agent._outlook(state, predicted, mask))
        observed = agent._observe(
            state, context[None], action[None], rewards[action][None], jnp.ones(1, bool), predicted[1]
        )
        return agent._catch_up(state, observed, 1), action

    return play_round


def _at_once(agent: Agent, state: Any, block: Block, limit: Array) -> tuple[Any, Array, Array]:
    """Evaluates the network on the whole block, and stops where a training is due or Z is about to forget."""
    played = jnp.minimum(limit, agent._rounds_until_training(state))
    if (headroom := state.covariance.headroom()) is not None:
        played = jnp.minimum(played, headroom + 1)
    predicted = agent._predict_all(state, block.contexts)
    actions = agent._pick_in_turn(block.keys, state, predicted, block.masks, block.rewards).action
    rewards = jnp.take_along_axis(block.rewards, jnp.maximum(actions, 0)[:, None], axis=1)[:, 0]
    observed = agent._observe(state, block.contexts, actions, rewards, jnp.arange(len(actions)) < played, predicted[1])
    return agent._catch_up(state, observed, 1), actions, played
