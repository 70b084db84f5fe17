"""Plays rounds whose rewards are already drawn, as a scan over the steps of `select` and `update`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import fori_loop, repeat, scan
from neuralucb_jax._core.trees import take
from neuralucb_jax.agents import inputs, rounds
from neuralucb_jax.agents.base import is_built_in, overrides
from neuralucb_jax.agents.state import Decision, State


class Block(NamedTuple):
    """Rounds in order, along the first axis of each field."""

    keys: Array
    contexts: Any
    rewards: Array  # [rounds, arms]
    masks: Any  # [rounds, arms]


def has_own_methods(agent: Any) -> bool:
    """Says whether an agent is a user's, or overrides a step of the round."""
    return not is_built_in(agent) or overrides(agent, "select", "observe", "train", "update")


def observed(agent: Any, state: State, context: Any, action: Array, reward: Array) -> tuple[State, Any]:
    """Does `observe` within the caller's trace, where an unchanged array stays itself. Says if a training is due."""
    new = agent._observe(state, context, action, reward)
    return new, bool(agent._train_every) and agent._clock(new) % agent._train_every == 0


def block_size(agent: Any, most: int) -> int:
    """Returns how many rounds to draw at once, up to `most`: if possible, a whole number of trainings."""
    size, every = min(sizes.ROUNDS_DRAWN, most), 1 if has_own_methods(agent) else max(agent._train_every, 1)
    return size // every * every or size


def play_block(agent: Any, state: Any, block: Block, limit: Array, records: bool) -> tuple[Any, Decision, Array]:
    """Plays up to `limit` of the rounds. Returns the state, the decisions, and how many rounds were played."""
    size = len(block.rewards)
    if has_own_methods(agent):
        return _through_methods(agent, state, block, limit, records)
    agent = inputs.checked(agent, state)
    as_contexts = functools.partial(inputs.as_contexts, state=state, layout=agent._layout, batched=False, learns=True)
    contexts = jax.vmap(as_contexts, axis_size=size)(block.contexts)
    if (arms := agent._layout.num_arms(take(contexts, 0))) != block.rewards.shape[1]:
        raise ValueError(f"The context is for {arms} arms, but there are {block.rewards.shape[1]} rewards.")
    drawn = rounds.draw_noise(agent, block.keys, arms), contexts, block.rewards.astype(state.gamma.dtype), block.masks

    def one_round(state: State, t: Array, valid: Array) -> tuple[State, Decision]:
        noise, context, rewards, mask = take(drawn, t)
        prediction = rounds.predict(agent, state, context)
        decision = rounds.decide(agent, noise, rounds.estimates(state, prediction, mask))
        reward = take(rewards, jnp.maximum(decision.action, 0))
        return rounds.observe(agent, state, context, decision.action, reward, valid, prediction), decision

    if not (every := agent._train_every):
        return *scan(lambda state, t: one_round(state, t, t < limit), state, jnp.arange(size)), limit

    def turn(carry: tuple[State, Array], _: None) -> tuple[tuple[State, Array], tuple[Decision, Array]]:
        """Plays until a training is due, and trains. After a rejected reward, the next turn has rounds to spare."""
        (state, done), clock = carry, agent._clock(carry[0])
        count = jnp.minimum(limit - done, every - clock % every)
        steps = jnp.arange(min(every, size), dtype=jnp.int32)
        state, decisions = scan(lambda state, i: one_round(state, done + i, i < count), state, steps)
        is_due = agent._clock(state) - clock >= every - clock % every
        if every <= size:  # a training is then due nearly always, so it needs no test
            state = agent._train(state, is_due)
        else:
            state = repeat(is_due, lambda _, state: agent._train(state, is_due), state)
        count = jnp.minimum(count, len(steps))
        return (state, done + count), (decisions, jnp.where(steps < count, done + steps, size))

    (state, done), (decisions, times) = scan(turn, (state, jnp.int32(0)), jnp.arange(-(-size // every)))
    order = jnp.zeros(size, jnp.int32).at[times.ravel()].set(jnp.arange(size, dtype=jnp.int32), mode="drop")
    return state, jax.tree.map(lambda x: x.reshape(size, *x.shape[2:])[order], decisions), done


def _through_methods(agent: Any, state: Any, block: Block, limit: Array, records: bool) -> tuple[Any, Decision, Array]:
    def one_round(t: Array, carry: tuple[Any, Decision]) -> tuple[Any, Decision]:
        key, context, rewards, mask = take(block, t)
        decision = agent.select(key, carry[0], context, mask)
        state = agent.update(carry[0], context, decision.action, rewards[decision.action])
        fields = zip(Decision._fields, carry[1], strict=True)
        return state, Decision(*(x if x is None else x.at[t].set(getattr(decision, name)) for name, x in fields))

    kept = jnp.zeros_like(block.rewards) if records else None
    blank = Decision(jnp.zeros(len(block.rewards), jnp.int32), kept, kept, None)  # type: ignore[arg-type]
    return *fori_loop(limit, one_round, (state, blank)), limit
