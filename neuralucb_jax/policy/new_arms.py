"""Keeps optimism from deciding alone, since a policy serves many requests between two updates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.settings import Settings
from neuralucb_jax.agents.base import probabilities_of
from neuralucb_jax.agents.decisions import Decision
from neuralucb_jax.learners.state import State

MOST_SHARE = 0.09  # of a request's probability, for all the arms on trial together
ENOUGH_REWARDS = 200  # an arm is on trial until it has this many,
LAG = 20  # or until the arm that has most has no more than this many times its own


def on_trial(plays: Any) -> Any:
    """Marks the arms that lack evidence, given each one's count of rewards."""
    return (plays < ENOUGH_REWARDS) & (plays < plays.max() // LAG)


def limited(bold: Any, safe: Any, is_new: Any) -> Any:
    """Mixes two sets of probabilities [..., arms], so that the new arms gain at most `MOST_SHARE` from the bold."""
    share = MOST_SHARE / ((bold - safe) * is_new).sum(axis=-1, keepdims=True).clip(MOST_SHARE)
    return share * bold + (1 - share) * safe


class NewArmLimit(Settings):
    """An agent whose arms on trial share at most `MOST_SHARE` of each choice.

    Arms with features are judged by those, so only what optimism adds to their share is limited. Such an arm is on
    trial if its uncertainty is as far above the least one as `LAG` times fewer rewards would make it.
    """

    agent: Any

    def select(self, key: Array, state: State, context: Any, mask: Array) -> Decision:
        own = Decision(*map(jnp.asarray, self.agent.select(key, state, context, mask)))

        def redrawn() -> Decision:
            chances = self.probabilities(state, context, mask, jax.random.fold_in(key, 1))
            action = jax.random.categorical(jax.random.fold_in(key, 2), jnp.log(chances))
            return own._replace(action=action.astype(jnp.int32), propensity=chances[action].astype(jnp.float32))

        own = own._replace(action=own.action.astype(jnp.int32), propensity=own.propensity.astype(jnp.float32))
        return lax.cond(jnp.any(self.on_trial(state, context, mask)), redrawn, lambda: own)

    def probabilities(self, state: State, context: Any, mask: Array, key: Any = None) -> Array:
        key, is_new = jax.random.key(0) if key is None else key, self.on_trial(state, context, mask)
        careful = (self.agent, mask & ~is_new) if self.agent.num_arms else (self.agent.replace(exploration=0), mask)
        bold, safe = (
            probabilities_of(agent, key, state, context, allowed, sizes.POLICY_DRAWS_AT_ONCE)
            for agent, allowed in ((self.agent, mask), careful)
        )
        return limited(bold, safe, is_new)

    def on_trial(self, state: State, context: Any, mask: Array) -> Array:
        """Marks the offered arms that are on trial, unless all of them are."""
        if self.agent.num_arms:
            is_new = on_trial(state.monitor.plays)
        else:
            uncertainty = self.agent.uncertainty(state, context)
            is_new = uncertainty**2 > LAG * jnp.min(uncertainty, where=mask, initial=jnp.inf) ** 2
        return mask & is_new & jnp.any(mask & ~is_new)
