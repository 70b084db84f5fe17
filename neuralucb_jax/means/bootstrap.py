"""Trains the members of a committee side by side, each on the rows under weights of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax.means.allowance import growth
from neuralucb_jax.means.calibrator import Calibration, Calibrator
from neuralucb_jax.means.normalizer import Restraint
from neuralucb_jax.means.online import OnlineTrainer
from neuralucb_jax.means.replay import uniform_hash
from neuralucb_jax.means.training import Fit, Objective


@dataclasses.dataclass(frozen=True)
class BootstrapTrainer:
    """A `Trainer` whose state is the members', stacked.

    A member gives each row a fixed weight from the exponential distribution, which is the Bayesian bootstrap, so no
    member misses a rare reward. Its penalty pulls it toward its own random θ₀, which is its draw from the prior.
    """

    restarts: ClassVar[bool] = False

    member: OnlineTrainer
    size: int

    @property
    def num_steps(self) -> int:
        return self.member.num_steps

    def init(self, params: Any, dtype: Any, is_pretrained: bool) -> Any:
        return jax.vmap(lambda own: self.member.init(own, dtype, True))(params)

    def rescaled(self, state: Any, rescale: Callable[[Any], Any]) -> Any:
        return self.member.rescaled(state, rescale)

    def penalty(self, restraint: Restraint, regularization: Array) -> Any:
        return self.member.penalty(restraint, regularization)

    def fit(self, key: Array, objective: Objective, params: Any, state: Any, num_steps: Any) -> Fit:
        # The members' counts are equal. Passed once, they let all members share the reading of each minibatch.
        counts = {"count": state.count[0], "newest": state.newest[0]}

        def one(index: Array, params: Any, state: Any) -> Fit:
            def weights(ages: Array) -> Array:
                rows = (objective.replay.count - ages).astype(jnp.uint32) * self.size + index + key[1]
                return -jnp.log1p(-uniform_hash(rows))

            own = objective._replace(model=objective.model.member, resampling=weights)  # type: ignore[attr-defined]
            return self.member.fit(key, own, params, state.replace(**counts), num_steps)

        return jax.vmap(one)(jnp.arange(self.size, dtype=jnp.uint32), params, state)


@dataclasses.dataclass(frozen=True)
class SpreadCalibrator(Calibrator):
    """For widths that are the members' spread. That follows the noise, so γ mainly gives it the reward's units."""

    def lengths(self, state: Calibration, contexts: Any) -> Array:
        return state.scaler.novelty(contexts)

    def calibrated_gamma(self, state: Calibration, count: Array) -> Array:
        if not self.loss.has_units:
            return growth(count)
        return growth(count) * state.scaler.reward_scale + state.allowance.size(state.scaler, count)
