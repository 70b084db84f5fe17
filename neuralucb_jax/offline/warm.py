"""Starts an agent from logs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax.agents.neural import NeuralUCB
from neuralucb_jax.agents.state import State
from neuralucb_jax.offline.chunks import as_columns, chunks

# A long log gets the training of this many live rounds, spread over all of it.
_ROUNDS_OF_TRAINING = 50_000

_in_place = functools.partial(jax.jit, donate_argnames="state")


def warm_start(agent: Any, state: State, contexts: ArrayLike, actions: ArrayLike, rewards: ArrayLike) -> State:
    """Returns `state` after it has learned from logged rounds, which are read a piece at a time.

    A network's agent goes over them three times: to fit the normaliser, to train, and to build Z at the trained θ.
    Bad rows are counted in `num_rejected`.

    Args:
        agent: any agent of this library.
        state: from `agent.init`, or one that has already learned.
        contexts: [rows, ...], each as `update` takes it. It may be memory-mapped.
        actions: [rows].
        rewards: [rows].
    """
    logs = as_columns(contexts=contexts, actions=actions, rewards=rewards)

    def over_logs(step: Any, state: State, *arguments: Any) -> State:
        state = jax.tree.map(jnp.copy, state)
        for chunk in chunks(*logs):
            state = jax.block_until_ready(step(agent, state, chunk, *arguments))  # or queued chunks would pile up
        return state

    if not isinstance(agent, NeuralUCB):
        return over_logs(_observe, state)
    if agent.normalize:
        state = over_logs(_measure, state)
    trained = over_logs(_rehearse, state, min(_ROUNDS_OF_TRAINING / len(logs[0]), 1.0))
    counted = over_logs(_observe, trained)
    return agent._with_gamma(trained.replace(covariance=counted.covariance))


@_in_place
def _observe(agent: Any, state: State, chunk: tuple[Array, ...]) -> State:
    return agent.observe_batch(state, *chunk)


@_in_place
def _measure(agent: NeuralUCB, state: State, chunk: tuple[Array, ...]) -> State:
    moments = agent.observe_batch(state, *chunk)._training.moments
    return state.replace(_training=state._training.replace(moments=moments))


@_in_place
def _rehearse(agent: NeuralUCB, state: State, chunk: tuple[Array, ...], share: Array) -> State:
    seen = agent.observe_batch(state, *chunk)
    seen = seen.replace(covariance=state.covariance, _training=seen._training.replace(moments=state._training.moments))
    rounds = (seen.num_observations - state.num_observations).astype(share.dtype)
    return agent._run_trainings(seen, jnp.ceil(share * rounds / agent.train_every).astype(jnp.int32))
