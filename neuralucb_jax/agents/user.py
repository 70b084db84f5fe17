"""Makes an `Agent` of any object with `init`, `select` and `update`, for a blend or a policy."""

import inspect
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents import inputs
from neuralucb_jax.agents.base import Agent, is_built_in
from neuralucb_jax.agents.decisions import Decision
from neuralucb_jax.learners.state import State
from neuralucb_jax.learners.user import UserLearner
from neuralucb_jax.rules.samplers import with_epsilon


class _Methods(NamedTuple):
    """An agent that is no pytree, as one without leaves."""

    init: Any
    select: Any
    update: Any


def as_pytree(name: str, agent: Any) -> Any:
    """Checks that this is an agent, and makes it fit to be an argument of a compiled function."""
    if isinstance(agent, type) or not all(callable(getattr(agent, method, None)) for method in _Methods._fields):
        raise ValueError(f"{name} must be an agent, with the methods init, select and update, but it is {agent!r}.")
    if not jax.tree_util.all_leaves([agent]):
        return agent
    return _Methods(*(jax.tree_util.Partial(getattr(agent, method)) for method in _Methods._fields))


class UserAgent(Agent, kw_only=True):
    """A user's `agent`, whose whole state is `params` here."""

    algorithm = "Guest"  # as files spell it

    agent: Any

    @compiled
    def select(self, key: Array, state: State, context: Any, mask: ArrayLike | None = None) -> Decision:
        """Plays the agent's own choice. Where that is certain, the share `rule.epsilon` of the choices is uniform."""
        own_key, mixing_key = jax.random.split(key)
        own = self.agent.select(own_key, state.params, context, mask)
        allowed = inputs.as_mask("mask", mask, jnp.shape(own.mean))
        epsilon = self.rule.epsilon * (own.propensity >= 1)
        chances = with_epsilon(jax.nn.one_hot(own.action, len(allowed)), allowed, epsilon)
        action = jnp.where(epsilon > 0, jax.random.categorical(mixing_key, jnp.log(chances)), own.action)
        return Decision(action, own.mean, own.bonus, jnp.where(epsilon > 0, chances[action], own.propensity))

    def assemble(self) -> UserLearner:
        takes_variables = "variables" in inspect.signature(self.agent.init).parameters
        takes_variables &= not is_built_in(self.agent) or self.agent.assemble().has_network
        return UserLearner(self.agent, self.num_arms, takes_variables)

    def with_num_arms(self, num_arms: int) -> Self:
        raise ValueError("An agent of your own has a fixed number of arms. Give it arms to spare, and mask those.")
