"""The base of the agents whose mean is the ridge regression μ̂ = Z⁻¹ Σ r g on fixed vectors g."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import compensated_add
from neuralucb_jax._core.tracing import exact
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.agents.state import Prediction, State, row_of
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.covariances.base import deviation
from neuralucb_jax.covariances.dual import Dual
from neuralucb_jax.covariances.features import Features
from neuralucb_jax.covariances.full import Full
from neuralucb_jax.training.replay import Rows


@saved_as(constants="constants", residue="residue", rewards="rewards")
class RidgeState(struct.PyTreeNode):
    """In the primal form `params` is μ̂. In the dual form it is L⁻¹r, in the terms of `covariances.dual`."""

    constants: Any  # of the vectors g
    residue: Any = None  # [blocks, n], of the compensated summation of μ̂
    rewards: Any = None  # [slots], r


class RidgeAgent(Agent):
    """It keeps μ̂ by recursive least squares. Z⁻¹ Σ r g, formed directly, would multiply the sum's rounding by 1/λ."""

    def _constants(self, key: Array, row: Structure, variables: Any) -> Any:
        """Returns what the vectors depend on, beside the context."""
        return None

    def _features(self, constants: Any, contexts: Any, heads: Array, dtype: Any) -> Features:
        """Returns g for `contexts` [rows, ...] and `heads` [rows, arms]."""
        raise NotImplementedError

    def _num_blocks(self) -> int | None:
        """Returns the number of blocks of g that each have a model of their own, if there are such."""
        return None

    def _capacity(self, size: int) -> int | None:
        """Returns how many rows the dual form keeps for vectors of this length, or None for the primal form."""
        return None

    def _start(self, key: Array, blank: State, variables: Any) -> State:
        row, regularization = row_of(blank), jnp.asarray(self.regularization)
        constants = self._constants(key, row, variables)
        example = self._example(constants, row)
        if capacity := self._capacity(example.size):
            dual = Dual(capacity, regularization=regularization).init(example)
            params, rewards = jnp.zeros((2, dual.num_slots), row.dtype)
            return self._with(blank, params, dual, RidgeState(constants, rewards=rewards), True)
        z = Full(regularization=regularization).init(example)
        weights = jnp.zeros_like(z.root[:, 0])
        return self._with(blank, weights if self._num_blocks() else weights[0], z, RidgeState(constants, weights), True)

    def _predict(self, state: State, contexts: Any, heads: Array) -> Prediction:
        z = state.covariance
        g = z.prepare(self._features(state._own.constants, contexts, heads, state.gamma.dtype))
        uncertainty = deviation(z.variance(g))
        return Prediction(z.dot(state.params, g), self.exploration * state.gamma * uncertainty, uncertainty, g)

    def _learn(self, state: State, row: Rows, played: Prediction, valid: Array, later: Any) -> State:
        factor, z, own = discount.weight(self.discount, later) ** 0.5, state.covariance, state._own
        g, reward = played.features.scaled(factor), factor * row.rewards[0]
        if isinstance(z, Dual):
            params, z, rewards = _extended(state.params, z, own.rewards, g, reward, valid)
            return self._with(state, params, z, own.replace(rewards=rewards), valid)
        z, gain = z.add_with_gain(g, valid)
        weights, step = state.params.reshape(gain.shape), gain * (reward - factor * played.mean[0, 0])
        weights, residue = compensated_add(weights, own.residue, jnp.where(jnp.isfinite(weights + step), step, 0))
        return self._with(state, weights.reshape(state.params.shape), z, own.replace(residue=residue), valid)

    def _add_to_z(self, state: State, row: Rows, played: Prediction, valid: Array) -> State:
        return self._learn(state, row._replace(rewards=played.mean[0]), played, valid, 0).replace(gamma=state.gamma)

    def _fade(self, state: State, count: Array) -> State:
        if not discount.fades(self.discount):
            return state
        kept, z, own = discount.weight(self.discount, count), state.covariance, state._own
        if isinstance(z, Dual):
            z, rewards = z.faded(kept, self._example(own.constants, row_of(state)).kernel), own.rewards * kept**0.5
            params = jnp.where(kept < 1, z.whiten_rewards(rewards, only_if=kept < 1), state.params)
            return state.replace(params=params, covariance=z, _own=own.replace(rewards=rewards))
        z, weights = z.faded(kept), state.params.reshape(len(z.root), -1)
        pull = (1 - jnp.maximum(kept, sizes.LEAST_KEPT)) * z.regularization  # λI does not fade, so it pulls harder
        return state.replace(params=(weights - z.solve(pull * weights)).reshape(state.params.shape), covariance=z)

    def _with_arms(self, state: State, like: State, change: ArmChange) -> State:
        if isinstance(state.covariance, Dual) and change.added:
            raise ValueError(
                "In kernel form a new arm cannot start at the others' average. Give num_arms room to spare and mask "
                "the arms that are not in use, or use Candidates."
            )
        params, own = change.resized((state.params, state._own), (like.params, like._own))
        return state.replace(params=params, covariance=state.covariance.with_arms(change, like.covariance), _own=own)

    def _example(self, constants: Any, row: Structure) -> Features:
        return self._features(constants, row.zeros(1), jnp.zeros((1, 1), jnp.int32), row.dtype)

    def _with(self, state: State, params: Array, z: Any, own: RidgeState, valid: Any) -> State:
        gamma = self.radius(z.log_det, z.regularization) if self.radius else 1
        return state.replace(params=params, covariance=z, gamma=jnp.where(valid, gamma, state.gamma), _own=own)


@exact
def _extended(
    params: Array, z: Dual, rewards: Array, g: Features, reward: Array, valid: Array
) -> tuple[Array, Dual, Array]:
    """Adds a row to L, and its entry to r and to L⁻¹r."""
    z, g, forgotten = z.with_room(g, valid)
    rewards = rewards.at[jnp.arange(z.num_slots) + forgotten].get(mode="clip")
    params = jnp.where(forgotten > 0, z.whiten_rewards(rewards, only_if=forgotten > 0), params)
    is_new, error = valid & (jnp.arange(z.num_slots) == z.count), reward - z.dot(params, g)[0, 0]
    z, (pivot,) = z.append(g, valid[None])
    return jnp.where(is_new, error / pivot, params), z, jnp.where(is_new, reward, rewards)
