"""Gives any object with `init`, `select` and `update` the steps that a blend and a policy call."""

import inspect
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax._core.trees import take
from neuralucb_jax.agents import inputs
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.agents.state import Decision, Prediction, State, row_of
from neuralucb_jax.contexts.nodes import Candidates
from neuralucb_jax.contexts.structure import is_no_context
from neuralucb_jax.training.replay import Rows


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


class Guest(Agent, kw_only=True):
    """A user's `agent`, whose whole state is the guest's `params`."""

    _kind = "Guest"

    agent: Any

    @compiled
    def select(self, key: Array, state: State, context: Any, mask: ArrayLike | None = None) -> Decision:
        """Plays the agent's own choice. Where that is certain, the share `rule.epsilon` of the choices is uniform."""
        own_key, mixing_key = jax.random.split(key)
        own = self.agent.select(own_key, state.params, context, mask)
        allowed = inputs.as_mask("mask", mask, jnp.shape(own.mean))
        epsilon = self.rule.epsilon * (own.propensity >= 1)
        chances = (1 - epsilon) * jax.nn.one_hot(own.action, len(allowed)) + epsilon * allowed / jnp.sum(allowed)
        action = jnp.where(epsilon > 0, jax.random.categorical(mixing_key, jnp.log(chances)), own.action)
        return Decision(action, own.mean, own.bonus, jnp.where(epsilon > 0, chances[action], own.propensity))

    def _start(self, key: Array, blank: State, variables: Any) -> State:
        given = {"variables": variables} if variables is not None and self._has_network else {}
        own = self.agent.init(key, self._context(row_of(blank).zeros(1)), **given)
        return blank.replace(params=jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), own))

    def _predict(self, state: State, contexts: Any, heads: Array) -> Prediction:
        decision = self.agent.select(jax.random.key(0), state.params, self._context(contexts), None)
        mean, width = (jnp.asarray(x, state.gamma.dtype) for x in (decision.mean, decision.bonus))
        if not mean.shape == width.shape == (self.num_arms or len(heads),):
            raise ValueError(
                f"{type(self.agent).__name__} gave a mean {mean.shape} and a bonus {width.shape} for "
                f"{self.num_arms or len(heads)} arms. Give one of each for every arm. If the arms share one context, "
                "give it a num_arms."
            )
        mean, width = (x[heads] if self.num_arms else x[:, None] for x in (mean, width))
        spread = state._monitor.reward_scale
        return Prediction(mean, width, width / jnp.where(spread > 0, spread, 1), None)

    def _learn(self, state: State, row: Rows, played: Prediction, valid: Array, later: Any) -> State:
        feedback = self._context(row.contexts), row.heads(self._layout.num_heads)[0, 0], row.rewards[0]
        return state.replace(params=repeat(valid, lambda _, own: self.agent.update(own, *feedback), state.params))

    def _add_to_z(self, state: State, row: Rows, played: Prediction, valid: Array) -> State:
        return state

    def _report(self, state: State) -> dict[str, Array]:
        return {"penalty": jnp.full_like(state.gamma, jnp.nan)}

    def _for_arms(self, num_arms: int) -> Self:
        raise ValueError("An agent of your own has a fixed number of arms. Give it arms to spare, and mask those.")

    @property
    def _has_network(self) -> bool:
        return getattr(self.agent, "_has_network", "variables" in inspect.signature(self.agent.init).parameters)

    def _context(self, rows: Any) -> Any:
        """Turns rows back into one round's context. With a context per arm, each row is an arm."""
        if self.num_arms:
            return None if is_no_context(rows) else take(rows, 0)
        return rows.replace(shared=take(rows.shared, 0)) if isinstance(rows, Candidates) else rows
