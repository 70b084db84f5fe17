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
from neuralucb_jax.agents.base import assemble, checked, is_built_in, overrides
from neuralucb_jax.agents.single import MeanAndWidth
from neuralucb_jax.agents.state import State, mean_state, with_mean_state
from neuralucb_jax.means.network import NetworkMean
from neuralucb_jax.offline.chunks import as_columns, chunks

_in_place = functools.partial(compiled, donate_argnames="state")


def warm_start(agent: Any, state: State, contexts: ArrayLike, actions: ArrayLike, rewards: ArrayLike) -> State:
    """Returns `state` after it has learned from logged rounds, which are read a piece at a time.

    A network's agent goes over them three times: to fit the normaliser, to train, and to build Z at the trained θ.
    Bad rows are counted in `num_rejected`. A subclass that overrides `observe`, `update` or `update_batch` gets the
    rows once, through its own version.

    Args:
        agent: any agent of this library.
        state: from `agent.init`, or one that has already learned.
        contexts: [rows, ...], each as `update` takes it. It may be memory-mapped.
        actions: [rows].
        rewards: [rows].
    """
    logs = as_columns(contexts=contexts, actions=actions, rewards=rewards)
    logs[1] = host.indices(logs[1])

    def over_logs(step: Any, state: State, *arguments: Any) -> State:
        state = jax.tree.map(jnp.copy, state)
        for chunk in chunks(*logs):
            state = jax.block_until_ready(step(agent, state, chunk, *arguments))  # or queued chunks would pile up
        return state

    if overrides(agent, "update", unless="update_batch") or overrides(agent, "observe", unless="observe_batch"):
        return over_logs(_update_in_turn, state)
    if overrides(agent, "update_batch"):
        return over_logs(_update, state)
    if not is_built_in(agent) or not assemble(agent).posterior.is_trained:
        return over_logs(_observe, state)
    if getattr(agent, "normalize", True):
        state = over_logs(_measure, state)
    trained = over_logs(_rehearse, state, min(tuning.WARM_START_ROUNDS / len(logs[0]), 1.0))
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
def _measure(agent: Any, state: State, chunk: tuple[Array, ...]) -> State:
    """Fits the networks' normalisers, and changes nothing else."""
    return _for_networks(agent, _with_moments, state, agent.observe_batch(state, *chunk))


@_in_place
def _rehearse(agent: Any, state: State, chunk: tuple[Array, ...], share: Array) -> State:
    """Learns from the rows with a `share` of the usual trainings, but leaves the networks' normalisers and Z alone."""
    parts, seen = assemble(checked(agent, state)), agent.observe_batch(state, *chunk)
    accepted = jnp.sum(chunk[-1]) - (seen.num_rejected - state.num_rejected)
    count = parts.posterior.trainings_for(share * accepted)
    seen = _for_networks(agent, lambda *both: _with_moments(*both).replace(covariance=both[2].covariance), seen, state)
    return repeat(count, lambda _, state: parts.train(state), seen)


@compiled
def _with_z_of(agent: Any, state: State, other: State) -> State:
    return _for_networks(agent, lambda part, a, b: part.with_gamma(a.replace(covariance=b.covariance)), state, other)


def _for_networks(agent: Any, function: Callable[..., State], state: State, other: State) -> State:
    def merge(part: MeanAndWidth, own: State, theirs: State) -> State:
        return function(part, own, theirs) if isinstance(part.mean, NetworkMean) else own

    return assemble(checked(agent, state)).posterior.merge(merge, state, other)


def _with_moments(part: MeanAndWidth, state: State, other: State) -> State:
    own, theirs = mean_state(state), mean_state(other).normalizer
    return with_mean_state(state, own.replace(normalizer=theirs and own.normalizer._replace(moments=theirs.moments)))
