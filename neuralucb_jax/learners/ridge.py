"""The ridge regression μ̂ = Z⁻¹ Σ r g on vectors g that never change."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.sums import compensated_add
from neuralucb_jax.covariances import Dual, Features, Full
from neuralucb_jax.covariances.base import measured
from neuralucb_jax.covariances.dual import KernelFit
from neuralucb_jax.learners.base import Encoding, Feedback, Learner, Prediction
from neuralucb_jax.learners.feature_maps import FeatureMap, InitialGradients
from neuralucb_jax.learners.state import State
from neuralucb_jax.rules.radius import ConfidenceRadius


@saved_as(constants="constants", residue="residue", rewards="rewards")
class RidgeState(struct.PyTreeNode):
    """In the primal form `params` is μ̂. In the dual form it is L⁻¹r, in the terms of `covariances.dual`."""

    constants: Any  # of the feature map
    residue: Any = None  # [blocks, n], of the compensated summation of μ̂
    rewards: Any = None  # [slots], r


class Ridge(Learner[RidgeState]):
    """It keeps μ̂ by recursive least squares. Z⁻¹ Σ r g, formed directly, would multiply the sum's rounding by 1/λ."""

    features: FeatureMap
    exploration: float
    regularization: float
    radius: ConfidenceRadius | None
    discount: float
    largest_primal: float = static(default=jnp.inf)  # longer vectors take the dual form,
    capacity: int = static(default=0)  # which keeps this many

    def init(self, key: Array, blank: State[Any], variables: Any) -> State[RidgeState]:
        constants = self.features.init(key, blank.row, variables, blank.learner and blank.learner.constants)
        example, regularization = self._example(constants, blank), jnp.asarray(self.regularization)
        if example.size > self.largest_primal:
            dual = Dual(self.capacity, regularization=regularization).init(example)
            params, rewards = jnp.zeros((2, dual.num_slots), example.dtype)
            state = blank.replace(params=params, covariance=dual, learner=RidgeState(constants, rewards=rewards))
        else:
            z = Full(regularization=regularization).init(example)
            weights = jnp.zeros_like(z.root[:, 0])
            params = weights if self.features.has_model_per_arm else weights[0]
            state = blank.replace(params=params, covariance=z, learner=RidgeState(constants, weights))
        return self._with_gamma(state, True)

    def encode(self, state: State[RidgeState], contexts: Any, heads: Array) -> Encoding:
        return Encoding(self.features(state.learner.constants, contexts, heads, state.gamma.dtype))

    def predict(self, state: State[RidgeState], encoding: Encoding) -> Prediction:
        g, uncertainty = measured(state.covariance, encoding.features)
        width = self.exploration * state.gamma * uncertainty
        return Prediction(state.covariance.dot(state.params, g), width, uncertainty, g)

    def reserve(self, state: State[RidgeState], picks: Feedback, seen: Prediction) -> State[RidgeState]:
        if isinstance(state.covariance, Dual):  # its means are kept by giving each pick the reward that it predicts
            return self._regress(state, seen.features, picks.valid, seen.mean[:, 0], seen.mean[:, 0])
        return state.replace(covariance=state.covariance.add_picks(seen.features, picks.valid))

    def fade(self, state: State[RidgeState], count: Array) -> State[RidgeState]:
        if not discount.fades(self.discount):
            return state
        kept, z, own = discount.weight(self.discount, count), state.covariance, state.learner
        if isinstance(z, Dual):
            z, rewards = z.faded(kept, self._example(own.constants, state).kernel), own.rewards * kept**0.5
            params = jnp.where(kept < 1, z.whiten_rewards(rewards, only_if=kept < 1), state.params)
            return state.replace(params=params, covariance=z, learner=own.replace(rewards=rewards))
        z, weights = z.faded(kept), state.params.reshape(len(z.root), -1)
        pull = (1 - jnp.maximum(kept, sizes.LEAST_KEPT)) * z.regularization  # λI does not fade, so it pulls harder
        return state.replace(params=(weights - z.solve(pull * weights)).reshape(state.params.shape), covariance=z)

    def observe(self, state: State[RidgeState], feedback: Feedback, seen: Prediction) -> State[RidgeState]:
        factor = (feedback.weights * discount.weight(self.discount, feedback.later)) ** 0.5
        rewards, means = factor * feedback.rows.rewards, factor * seen.mean[:, 0]
        state = self._regress(state, seen.features.scaled(factor), feedback.valid, rewards, means)
        return self._with_gamma(state, jnp.any(feedback.valid))

    def resize(self, state: State[RidgeState], like: State[RidgeState], change: ArmChange) -> State[RidgeState]:
        if isinstance(state.covariance, Dual) and change.added:
            raise ValueError(
                "In kernel form a new arm cannot start at the others' average. Give num_arms room to spare and mask "
                "the arms that are not in use, or use Candidates."
            )
        params, own = change.resized((state.params, state.learner), (like.params, like.learner))
        return state.replace(params=params, covariance=state.covariance.with_arms(change, like.covariance), learner=own)

    def refreshed(self, state: State[RidgeState]) -> State[RidgeState]:
        return self._with_gamma(state, True)

    @property
    def has_network(self) -> bool:
        return isinstance(self.features, InitialGradients)

    def _regress(
        self, state: State[RidgeState], g: Features, valid: Array, rewards: Array, means: Array
    ) -> State[RidgeState]:
        z, own = state.covariance, state.learner
        if isinstance(z, Dual):
            z, fit = z.regress(g, valid, rewards, KernelFit(own.rewards, state.params))
            return state.replace(params=fit.whitened, covariance=z, learner=own.replace(rewards=fit.rewards))
        z, step = z.regress(g, valid, rewards - means)
        weights = state.params.reshape(step.shape)
        weights, residue = compensated_add(weights, own.residue, jnp.where(jnp.isfinite(weights + step), step, 0))
        return state.replace(
            params=weights.reshape(state.params.shape), covariance=z, learner=own.replace(residue=residue)
        )

    def _example(self, constants: Any, state: State[Any]) -> Features:
        return self.features(constants, state.row.zeros(1), jnp.zeros((1, 1), jnp.int32), state.row.dtype)

    def _with_gamma(self, state: State[RidgeState], only_if: Any) -> State[RidgeState]:
        gamma = self.radius(state.covariance.log_det, state.covariance.regularization) if self.radius else 1
        return state.replace(gamma=jnp.where(only_if, gamma, state.gamma))
