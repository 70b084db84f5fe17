"""Adds and drops arms."""

import functools
from typing import Any

import jax

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.designs import checked, given_members, in_dtype, posterior_of, signature_for
from neuralucb_jax.agents.state import State, monitor_of, signature_of, with_monitor, with_signature
from neuralucb_jax.networks import MLP
from neuralucb_jax.networks.fitting import check_has_own_heads


def fixed_arms(agent: Any) -> int:
    """Returns the number of arms, or refuses an agent that has none of its own."""
    if agent.num_arms is None:
        raise ValueError("This agent has no num_arms, so its arms are those of each context. Just pass others.")
    return agent.num_arms


def with_arms(agent: Any, state: State, change: ArmChange) -> tuple[Any, State]:
    """Returns the changed agent and its state."""

    def changed(agent: Any) -> Any:
        check_has_own_heads(getattr(agent, "network", MLP()))
        members = tuple(map(changed, given_members(agent)))
        return agent.replace(members=members) if members else agent.replace(num_arms=change.after)

    checked(agent, state)
    if change.after == change.before:
        return agent, state
    new = changed(agent)
    return new, _changed_state(agent, new, state, change)


@functools.partial(compiled, static_argnames="change")
def _changed_state(agent: Any, new: Any, state: State, change: ArmChange) -> State:
    dtype, signature = state.gamma.dtype, signature_for(new, signature_of(state).context)
    agents = in_dtype(agent, dtype), in_dtype(new, dtype)
    old, posterior = (posterior_of(one, False, one.regularization, 1, one.radius) for one in agents)
    like = posterior.init(jax.random.key(0), signature, dtype, None)
    state = with_signature(old.with_arms(state, posterior, like, change), signature)
    return with_monitor(state, monitor_of(state).with_arms(change))
