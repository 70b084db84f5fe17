"""Starts an agent from logs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core import host, tuning
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax._core.trees import take
from neuralucb_jax.agents.base import assemble, checked, overrides
from neuralucb_jax.agents.neural import NeuralUCB
from neuralucb_jax.agents.state import State, mean_state, with_mean_state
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
    if not isinstance(agent, NeuralUCB):
        return over_logs(_observe, state)
    if agent.normalize:
        state = over_logs(_measure, state)
    trained = over_logs(_rehearse, state, min(tuning.WARM_START_ROUNDS / len(logs[0]), 1.0))
    counted = over_logs(_observe, trained)
    return assemble(checked(agent, state)).posterior.with_gamma(trained.replace(covariance=counted.covariance))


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
def _measure(agent: NeuralUCB, state: State, chunk: tuple[Array, ...]) -> State:
    return _with_moments(state, of=agent.observe_batch(state, *chunk))


@_in_place
def _rehearse(agent: NeuralUCB, state: State, chunk: tuple[Array, ...], share: Array) -> State:
    parts, seen = assemble(checked(agent, state)), agent.observe_batch(state, *chunk)
    seen = _with_moments(seen, of=state) if agent.normalize else seen
    rounds = mean_state(seen).replay.added_since(mean_state(state).replay).astype(share.dtype)
    count = jnp.ceil(share * rounds / agent.train_every).astype(jnp.int32)
    count = jnp.minimum(count, 1) if parts.posterior.mean.trainer.restarts else count  # type: ignore[attr-defined]
    return repeat(count, lambda _, state: parts.train(state), seen.replace(covariance=state.covariance))


def _with_moments(state: State, of: State) -> State:
    mean = mean_state(state)
    return with_mean_state(
        state, mean.replace(normalizer=mean.normalizer._replace(moments=mean_state(of).normalizer.moments))
    )
