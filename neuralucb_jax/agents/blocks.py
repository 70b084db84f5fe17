"""Plays a block of rounds whose rewards are already drawn, with the result that `select` and `update` would have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import batch_max, while_loop
from neuralucb_jax._core.trees import num_bytes, put
from neuralucb_jax.agents import rounds
from neuralucb_jax.agents.base import assemble, overrides
from neuralucb_jax.agents.designs import checked, is_built_in
from neuralucb_jax.agents.inputs import as_arrays, as_contexts
from neuralucb_jax.agents.posterior import Posterior
from neuralucb_jax.agents.state import Decision, State, monitor_of, with_monitor
from neuralucb_jax.means.base import Rows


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


def block_size(agent: Any, discounts: bool, most: int) -> int:
    """Returns how many rounds to draw for a block, up to `most`."""
    if _plays_its_own_way(agent):
        return min(sizes.ROUNDS_DRAWN_FOR_USERS, most)
    turn = _turn_size(assemble(agent, discounts).posterior)
    return min(sizes.ROUNDS_DRAWN, most) // turn * turn or most


def keeps_a_schedule(agent: Any, discounts: bool, state: Any) -> bool:
    """Says whether an accelerator should use loops of fixed length, which run all optional work at every turn."""
    if discounts or _plays_its_own_way(agent):
        return False
    posterior = assemble(agent, discounts).posterior
    trains_every_turn = 1 < posterior.steady_rounds <= sizes.ROUNDS_AT_FIXED_PARAMS
    return not posterior.is_trained or (trains_every_turn and num_bytes(state) <= sizes.SCHEDULED_BYTES)


def play_block(
    agent: Any, discounts: bool, state: Any, block: Block, limit: Array, records: bool
) -> tuple[Any, tuple[Array, ...], Array]:
    """Plays up to `limit` rounds. Returns the state, what was decided, and how many rounds were played.

    What was decided is the actions [rounds], and if it `records`, the means and the bonuses [rounds, arms].
    """
    blank = jnp.zeros(len(block.rewards), jnp.int32), *[jnp.zeros_like(block.rewards)] * (2 * records)

    def kept(decision: Any) -> tuple[Array, ...]:
        fields = zip(Decision._fields, blank, strict=False)
        return tuple(jnp.asarray(getattr(decision, name), like.dtype) for name, like in fields)

    def public_round(state: Any, row: Block, left: Array) -> tuple[Any, Any, int]:
        key, context, rewards, mask = jax.tree.map(lambda x: x[0], row)
        decision = agent.select(key, state, context, mask)
        return agent.update(state, context, decision.action, rewards[decision.action]), kept(decision), 1

    if _plays_its_own_way(agent):
        return _in_turns(public_round, 1, state, block, limit, blank)
    parts = assemble(checked(agent, state), discounts)
    contexts = as_contexts(_as_batch(block.contexts), state, parts.layout, batched=True)
    if (arms := parts.layout.num_arms(contexts)) != block.rewards.shape[1]:
        raise ValueError(f"The context is for {arms} arms, but there are {block.rewards.shape[1]} rewards.")
    rewards, size = block.rewards.astype(state.gamma.dtype), min(_turn_size(parts.posterior), len(block.rewards))
    rows = rounds.draw_noise(parts, block.keys, arms), contexts, rewards, block.masks

    def turn(old: State, rows: tuple[Any, ...], left: Array) -> tuple[State, Any, Array]:
        count = jnp.minimum(left, 1 if size == 1 else jnp.minimum(size, parts.posterior.steady_rounds_left(old)))
        noise, contexts, rewards, masks = rows
        new, decisions, taken = rounds.play(parts, noise, old, contexts, rewards, masks, jnp.arange(size) < count)
        return new, (kept(decisions), taken), count

    end, (decided, taken), count = _in_turns(turn, size, state, rows, limit, (blank, jnp.zeros(len(rewards), bool)))
    if parts.posterior.is_trained:
        return end, decided, count
    # A ridge agent's monitor is updated once for the block. The compiler then removes the updates of each round.
    played = jnp.maximum(decided[0], 0)
    noted = Rows(parts.layout.played(contexts, played), played, rewards[jnp.arange(len(played)), played])
    return with_monitor(end, monitor_of(state).add(noted, (), taken)), decided, count


def _turn_size(posterior: Posterior) -> int:
    """Returns the rounds in a turn, which are played from one pass of the network."""
    pieces = -(-posterior.steady_rounds // sizes.ROUNDS_AT_FIXED_PARAMS)
    return -(-posterior.steady_rounds // pieces)


def _as_batch(contexts: Any) -> Any:
    """Reads each round as `select` would, since a tuple of stacked leaves is not a tuple of rounds."""
    return jax.vmap(lambda context: as_arrays("context", context, batched=False))(contexts)


def _plays_its_own_way(agent: Any) -> bool:
    return not is_built_in(agent) or overrides(agent, "select", "observe", "train", "update")


def _in_turns(play: Callable[..., Any], size: int, state: Any, rows: Any, limit: Array, blank: Any) -> Any:
    """Plays up to `limit` of the `rows`, and fills in `blank`.

    `play` takes the state, the next `size` rows and the rounds left. It returns the state, its decisions, and how many
    of those rows it played.
    """
    # A block that starts between two trainings needs one more turn. The padding keeps the last slice in bounds.
    length = len(jax.tree.leaves(blank)[0])
    most = -(-length // size) + (size > 1)
    if size > 1:
        rows, blank = jax.tree.map(lambda x: jnp.concatenate([x, x[:size]]), (rows, blank))

    def step(carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
        state, decided, done = carry
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, done, size, allow_negative_indices=False), rows)
        state, new, count = play(state, own, limit - done)
        return state, put(decided, done, new), done + count

    state, decided, done = while_loop(lambda c: batch_max(limit - c[2]) > 0, step, (state, blank, jnp.int32(0)), most)
    return state, jax.tree.map(lambda x: x[:length], decided), done
