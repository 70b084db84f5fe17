"""Starts an agent from logs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core import host, tuning
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax._core.trees import take
from neuralucb_jax.agents.base import assemble, overrides
from neuralucb_jax.agents.blocks import may_discount
from neuralucb_jax.agents.designs import checked, is_built_in
from neuralucb_jax.agents.neural import PaperNeuralUCB
from neuralucb_jax.agents.single import MeanAndWidth
from neuralucb_jax.agents.state import State
from neuralucb_jax.means.base import FeatureLearner
from neuralucb_jax.offline.chunks import as_columns, chunks, eased_in

_in_place = functools.partial(compiled, donate_argnames="state")


def warm_start(agent: Any, state: State, contexts: Any, actions: ArrayLike, rewards: ArrayLike) -> State:
    """Returns `state` after it has learned from logged rounds, which are read a piece at a time.

    An agent with a network makes two passes: one to train, and one to build Z at the trained θ. Unless it has a
    discount or is `NeuralUCB.paper`, it trains in an interleaved order, so that late rows count no more than early.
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

    def over_logs(step: Any, state: State, *arguments: Any, mixed: bool = False) -> State:
        state = jax.tree.map(jnp.copy, state)
        for chunk in eased_in(chunks(*logs, interleaved=True)) if mixed else chunks(*logs):
            state = jax.block_until_ready(step(agent, state, chunk, *arguments))  # or queued chunks would pile up
        return state

    if overrides(agent, "update", unless="update_batch") or overrides(agent, "observe", unless="observe_batch"):
        return over_logs(_update_in_turn, state)
    if overrides(agent, "update_batch"):
        return over_logs(_update, state)
    if not is_built_in(agent) or not assemble(agent).posterior.is_trained:
        return over_logs(_observe, state)
    mixed = not may_discount(agent) and not isinstance(agent, PaperNeuralUCB)
    trained = over_logs(_rehearse, state, min(tuning.WARM_START_ROUNDS / len(logs[1]), 1.0), mixed=mixed)
    return _with_z_of(agent, trained, over_logs(_observe, trained))


@_in_place
def _update_in_turn(agent: Any, state: Any, chunk: tuple[Array, ...]) -> Any:
    *rows, valid = chunk
    return repeat(jnp.sum(valid), lambda i, state: agent.update(state, *take(rows, i)), state)


@_in_place
def _update(agent: Any, state: Any, chunk: tuple[Array, ...]) -> Any:
    return agent.update_batch(state, *chunk)


@_in_place
def _observe(agent: Any, state: State, chunk: tuple[Array, ...]) -> State:
    return agent.observe_batch(state, *chunk)


@_in_place
def _rehearse(agent: Any, state: State, chunk: tuple[Array, ...], share: Array) -> State:
    """Learns from the rows with a `share` of the usual trainings, but leaves the networks' Z alone."""
    parts, seen = assemble(checked(agent, state)), agent.observe_batch(state, *chunk)
    accepted = jnp.sum(chunk[-1]) - (seen.num_rejected - state.num_rejected)
    count = parts.posterior.trainings_for(share * accepted)
    seen = _for_networks(agent, lambda _, new, old: new.replace(covariance=old.covariance), seen, state)
    return repeat(count, lambda _, state: parts.train(state), seen)


@compiled
def _with_z_of(agent: Any, state: State, other: State) -> State:
    return _for_networks(agent, lambda part, a, b: part.with_gamma(a.replace(covariance=b.covariance)), state, other)


def _for_networks(agent: Any, function: Callable[..., State], state: State, other: State) -> State:
    def merge(part: MeanAndWidth, own: State, theirs: State) -> State:
        has_stale_rows = isinstance(part.mean, FeatureLearner) and part.mean.keeps_rows_in_z
        return function(part, own, theirs) if has_stale_rows else own

    return assemble(checked(agent, state)).posterior.merge(merge, state, other)
