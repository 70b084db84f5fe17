"""Starts an agent from logs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core import host, sizes, tuning
from neuralucb_jax._core.discount import may_discount
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.base import Agent, has_own, is_built_in, learns_by_rounds, update_in_turn
from neuralucb_jax.agents.neural_ucb import AuthorsNeuralUCB, PaperNeuralUCB
from neuralucb_jax.learners.neural import Neural
from neuralucb_jax.learners.state import State
from neuralucb_jax.offline import epochs
from neuralucb_jax.offline.chunks import Fetch, as_columns, eased_in, fetched
from neuralucb_jax.offline.epochs import Progress

_in_place = functools.partial(compiled, donate_argnames="state")


def warm_start(agent: Any, state: State, contexts: Any, actions: ArrayLike, rewards: ArrayLike) -> State:
    """Returns `state` after it has learned from logged rounds, which are read a piece at a time.

    A network trains after each piece. Unless it has a discount or is a published baseline, the rows are shuffled, so
    that late ones count no more than early. If they are far more than its buffer holds, it then trains on them by
    epochs, and keeps the result as a prior. `NeuralUCB` builds a Z over all of θ at the trained θ, in a second pass.
    Bad rows are counted in `num_rejected`. A subclass that overrides `observe`, `update` or `update_batch` gets the
    rows once, through its own version.

    Args:
        agent: any agent of this library.
        state: from `agent.init`, or one that has already learned.
        contexts: [rows, ...] in every leaf, each as `update` takes it. It may be memory-mapped.
        actions: [rows].
        rewards: [rows].
    """
    logs = as_columns(contexts=contexts, actions=actions, rewards=rewards)
    logs[1] = host.indices(logs[1])
    return learn_rows(agent, state, lambda rows: jax.tree.map(lambda x: x[rows], logs), np.arange(len(logs[1])))


def learn_rows(
    agent: Any, state: State, fetch: Fetch, rows: np.ndarray, progress: Progress = lambda _: None, rounds: float = 0
) -> State:
    """Does `warm_start` on the contexts, actions, rewards and any weights that `fetch` returns for these `rows`.

    A few rows that stand for many `rounds` get the trainings of more.
    """
    ticks: list[np.ndarray] = []
    share = min(max(len(rows), min(rounds, tuning.WEIGHTED_ROUNDS)), tuning.WARM_START_ROUNDS) / len(rows)
    size = sizes.ROWS_IN_CHUNK * min(max(int(1 / share), 1), sizes.CHUNKS_JOINED)

    def over(rows: np.ndarray, step: Any, state: State, *arguments: Any, eased: bool = False) -> State:
        state, pieces = jax.tree.map(jnp.copy, state), fetched(fetch, rows, size)
        for chunk in eased_in(pieces) if eased else pieces:
            state = jax.block_until_ready(step(agent, state, chunk, *arguments))  # or queued chunks would pile up
        return state

    def rehearse_and_count(agent: Any, state: State, chunk: tuple[Array, ...], share: float) -> State:
        ticks.append(int(learner.clock(state)) + np.arange(np.sum(chunk[-1]), dtype=np.int32))
        if len(ticks) % sizes.CHUNKS_REPORTED == 0:
            progress(f"Read {sum(map(len, ticks)) / len(rows):.0%} of the rows")
        return _rehearse(agent, state, chunk, share)

    if learns_by_rounds(agent):
        return over(rows, _update_in_turn, state)
    if has_own(agent, "update_batch"):
        return over(rows, _update, state)
    if not is_built_in(agent) or not (learner := agent.assemble()).period:
        return over(rows, _observe, state, eased=True)
    is_mixed = not may_discount(agent) and not _is_published(agent)
    rows = np.random.default_rng(0).permutation(rows) if is_mixed else rows
    if epochs.is_long(agent, state, len(rows)):
        early, late = epochs.split(rows)
        seen = over(early, rehearse_and_count, state, share)
        ticks[:] = [np.concatenate(ticks)]
        trained = epochs.train(agent, state, seen, fetch, early, ticks[0], late, progress)
        trained = over(late, _rehearse, trained, share)
    else:
        trained = over(rows, _rehearse, state, share, eased=not _is_published(agent))
    if not isinstance(learner, Neural) or not learner.keeps_past_gradients(state):
        return trained
    return _with_z_of(agent, trained, over(rows, _observe, _with_z_of(agent, trained, state)))


def _is_published(agent: Agent) -> bool:
    return isinstance(agent, PaperNeuralUCB | AuthorsNeuralUCB)


@_in_place
def _update_in_turn(agent: Any, state: Any, chunk: tuple[Array, ...]) -> Any:
    return update_in_turn(agent, state, chunk[:-1], chunk[-1])


@_in_place
def _update(agent: Any, state: Any, chunk: tuple[Array, ...]) -> Any:
    return agent.update_batch(state, *chunk)


@_in_place
def _observe(agent: Any, state: State, chunk: tuple[Array, ...]) -> State:
    return agent.observe_batch(state, *chunk[:3], chunk[-1], *chunk[3:-1])


@_in_place
def _rehearse(agent: Any, state: State, chunk: tuple[Array, ...], share: float) -> State:
    """Learns from the rows with a `share` of the usual trainings."""
    seen = agent.observe_batch(state, *chunk[:3], chunk[-1], *chunk[3:-1])
    accepted = jnp.sum(chunk[-1]) - (seen.num_rejected - state.num_rejected)
    count = jnp.ceil(share * accepted / agent.assemble().period).astype(jnp.int32)
    most = 1 if _is_published(agent) else count
    return repeat(jnp.minimum(count, most), lambda _, state: agent.train(state), seen)


@compiled
def _with_z_of(agent: Agent, state: State, other: State) -> State:
    own, learner = state.learner.replace(pending_discount=other.learner.pending_discount), agent.player(state).learner
    assert isinstance(learner, Neural)
    return learner.with_gamma(state.replace(covariance=other.covariance, learner=own))
