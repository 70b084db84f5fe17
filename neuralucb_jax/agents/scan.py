"""Plays rounds whose rewards are already drawn, as a scan over the steps of `select` and `update`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import fori_loop, scan
from neuralucb_jax._core.protocols import overrides
from neuralucb_jax._core.trees import num_bytes, of_arms, take
from neuralucb_jax.agents.base import has_own_methods, learns_by_rounds, update_in_turn
from neuralucb_jax.agents.decisions import Decision
from neuralucb_jax.agents.rounds import Offer, Player, as_batch
from neuralucb_jax.covariances.base import covariances_in
from neuralucb_jax.covariances.deferred import Deferred, are_current
from neuralucb_jax.learners.state import State


class Block(NamedTuple):
    """Rounds in order, along the first axis of each field."""

    keys: Any
    contexts: Any
    rewards: Array  # [rounds, arms]
    masks: Any  # [rounds, arms]


class Options(NamedTuple):
    """What decides which program plays a run."""

    discounts: bool  # from `may_discount`
    records: bool = False  # the predictions are kept
    batch: int = 1
    is_fresh: bool = True  # the run made its own first state


def block_size(agent: Any, most: int, batch: int) -> int:
    """Returns how many rounds to draw at once, about up to `most`: a whole number of batches, or of trainings."""
    size = min(sizes.ROUNDS_DRAWN, most)
    if batch > 1:
        return max(size // batch, 1) * batch
    every = 1 if has_own_methods(agent) else max(agent.assemble().period, 1)
    return size // every * every or size


def play_block(agent: Any, state: Any, block: Block, limit: Array, options: Options) -> tuple[Any, Decision, Array]:
    """Plays up to `limit` of the rounds. Returns the state, the decisions, and how many rounds were played."""
    if options.batch > 1 or has_own_methods(agent):
        return *_through_methods(agent, state, block, limit, options), limit
    player, (size, num_arms) = agent.player(state), block.rewards.shape
    as_rows = functools.partial(player.contexts, state, batched=False, learns=True)
    contexts = jax.vmap(lambda context: take(as_rows(context), 0), axis_size=size)(block.contexts)
    if (arms := player.layout.num_arms(contexts)) != num_arms:
        raise ValueError(f"The context is for {arms} arms, but there are {num_arms} rewards.")
    block = Block(player.draw_noise(block.keys, arms), contexts, block.rewards.astype(state.gamma.dtype), block.masks)
    last, *results = _in_turns(player, player.learner.simplified(state) if options.is_fresh else state, block, limit)
    return jax.tree.map(
        lambda new, old: old if new is None else new, last, state, is_leaf=lambda x: x is None
    ), *results


def _in_turns(player: Player, state: State[Any], block: Block, limit: Array) -> Any:
    """A turn is some rounds in which θ stands still, and any training after them."""
    learner, size, period = player.learner, len(block.rewards), player.learner.period
    length = _turn_length(player, state, block)
    places = np.arange(-(-size // length) * length, dtype=np.int32)
    block = block if len(places) == size else jax.tree.map(lambda x: x[np.minimum(places, size - 1)], block)

    def turn(carry: tuple[State[Any], Array], _: Array) -> tuple[tuple[State[Any], Array], Any]:
        """After a rejected reward, the next turn has rounds to spare."""
        before, done = carry
        count = jnp.minimum(limit - done, period - learner.clock(before) % period if period else length)
        rounds = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, done, length, allow_negative_indices=False), block)
        state, offer = before, player.offer(before, rounds.contexts)
        if length > 1:
            state, encoding = learner.defer(state, offer.encoding)
            offer = offer._replace(encoding=encoding)

        def one_round(state: State[Any], drawn: tuple[Array, Offer, Block]) -> tuple[State[Any], Any]:
            is_asked = (drawn[0] < count) & are_current(state.covariance)
            state, decision = _round(player, state, *as_batch((*drawn[1:], is_asked)))
            return state, (take(decision, 0), is_asked)

        state, (decisions, asked) = scan(one_round, state, (places[:length], offer, rounds._replace(contexts=None)))
        state, played = learner.settle(state), jnp.sum(asked, dtype=jnp.int32)
        if period:
            state = player.train_if(state, player.due(before, state, length, has_all=True))
        return (state, done + played), (decisions, jnp.where(places[:length] < played, done + places[:length], size))

    (state, done), (decisions, times) = scan(turn, (state, jnp.int32(0)), places[::length])
    order = jnp.zeros(size, jnp.int32).at[times.ravel()].set(places, mode="drop")
    return state, jax.tree.map(lambda x: x.reshape(len(places), *x.shape[2:])[order], decisions), done


def _turn_length(player: Player, state: State[Any], block: Block) -> int:
    """Returns as many rounds as may be encoded at once, so that a whole number of turns lie between two trainings."""
    first = jax.tree.map(lambda x: x[:1], block.contexts)
    encoding, deferred = jax.eval_shape(
        lambda: (x := player.offer(state, first).encoding, player.learner.defer(state, x))
    )
    most = min(sizes.BYTES_DRAWN // num_bytes(encoding), len(block.rewards))
    if any(isinstance(z, Deferred) for z in covariances_in(deferred[0].covariance)):
        most = min(sizes.ROUNDS_DEFERRED, sizes.VECTORS_DEFERRED // block.rewards.shape[1], len(block.rewards))
    whole = min(player.learner.period or len(block.rewards), len(block.rewards))
    return -(-whole // -(-whole // max(most, 1)))


def _round(player: Player, state: State[Any], offer: Offer, drawn: Block, asked: Array) -> tuple[State[Any], Decision]:
    """Chooses and learns from one prediction, unless a discount has changed that in between."""
    decision = player.decide_rows(state, drawn.keys, prediction := player.predict(state, offer), drawn.masks)
    reward = of_arms(drawn.rewards, jnp.maximum(decision.action, 0))[:, 0]
    feedback = player.feedback(offer.contexts, decision.action, reward)
    faded, arms = player.learner.fade(state, (asked & feedback.valid)[0].astype(jnp.int32)), feedback.rows.arms
    seen = of_arms(prediction, arms) if faded is state else player.learner.predict(faded, of_arms(offer.encoding, arms))
    return player.learn(faded, feedback, asked, seen), decision


def _through_methods(agent: Any, state: Any, block: Block, limit: Array, options: Options) -> tuple[Any, Decision]:
    """Calls the agent's batch methods, or else those for one round, which may be all that it has or has overridden."""
    size = options.batch
    batches = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), block)

    def select(state: Any, batch: Block) -> Decision:
        if size > 1 and not overrides(agent, "select", unless="select_batch"):
            return agent.select_batch(batch.keys[0], state, batch.contexts, batch.masks)

        def one(row: Block) -> Decision:
            decision = agent.select(row.keys, state, row.contexts, row.masks)
            return Decision(*(getattr(decision, name) for name in Decision._fields[: 1 + 2 * options.records]), *blanks)

        return lax.map(one, batch) if size > 1 else as_batch(jax.tree.map(jnp.asarray, one(take(batch, 0))))

    def update(state: Any, rows: tuple[Any, Array, Array], valid: Array) -> Any:
        if size == 1:
            return agent.update(state, *take(rows, 0))
        if learns_by_rounds(agent):
            return update_in_turn(agent, state, rows, valid)
        return agent.update_batch(state, *rows, valid)

    def play(index: Array, carry: tuple[Any, Decision]) -> tuple[Any, Decision]:
        batch, valid = take(batches, index), index * size + jnp.arange(size) < limit
        decision = select(carry[0], batch._replace(masks=batch.masks & valid[:, None]))
        state = update(
            carry[0], (batch.contexts, decision.action, batch.rewards[np.arange(size), decision.action]), valid
        )
        return state, Decision(
            *(x if x is None else x.at[index].set(new) for x, new in zip(carry[1], decision, strict=True))
        )

    blanks: Any = [None] * (3 - 2 * options.records)
    kept = [jnp.zeros_like(batches.rewards)] * (2 * options.records)
    blank = Decision(jnp.zeros(batches.rewards.shape[:2], jnp.int32), *kept, *blanks)
    state, decisions = fori_loop(-(-limit // size), play, (state, blank))
    return state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), decisions)
