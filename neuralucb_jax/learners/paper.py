"""The training and the γ of Zhou, Li and Gu, for the three equations of `neural`.

θ_t = J gradient steps of size η from θ₀ on Σ (f − r)²/2 + mλ‖θ − θ₀‖²/2
γ_t = √λ·S + ν √(log(det Z / det λI) − 2 log δ) + (λ + C·tL)(1 − ηmλ)^(J/2) √(t/λ)
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.learners.base import Due
from neuralucb_jax.learners.neural import NetworkState, Neural, NeuralState, Recipe
from neuralucb_jax.networks.model import Model
from neuralucb_jax.rules.radius import ConfidenceRadius, optimization_error, stable_learning_rate
from neuralucb_jax.training.descent import has_diverged
from neuralucb_jax.training.replay import Rows
from neuralucb_jax.training.scaling import Scaling
from neuralucb_jax.training.trainers import built, descend


@saved_as(start="start", key="key")
class PaperState(struct.PyTreeNode):
    """What each training starts from."""

    start: Any  # θ₀
    key: Array  # raw Threefry key data, which every serialiser takes. Each training adds 1 to its first word


class Paper(Recipe[NeuralState]):
    """`NeuralUCB.paper` documents its settings."""

    radius: ConfidenceRadius | None
    learning_rate: float | None
    optimization_constant: float | None  # None leaves the last term of γ out
    scaling: Scaling
    width: int = static()
    depth: int = static()
    optimizer: Callable[[Any], optax.GradientTransformation] = static()
    train_steps: int | None = static()
    batch_size: int | None = static()
    mean_loss: bool = static()

    def gamma(self, learner: Neural[NeuralState], state: NetworkState) -> Array:
        z, t = state.covariance, state.num_observations.astype(state.gamma.dtype)
        gamma = state.learner.scales.rewards.unit * (self.radius(z.log_det, z.regularization) if self.radius else 1)
        if self.optimization_constant is None:
            return gamma
        rate, scale = self._step_size(jnp.maximum(t, 1), z.regularization)
        terms = rate * scale * self.penalty(learner, state), self._steps(state), self.optimization_constant
        return gamma + optimization_error(t, self.depth, z.regularization, *terms)

    def penalty(self, learner: Neural[NeuralState], state: NetworkState) -> Array:
        return self.width * state.covariance.regularization

    def init(self, key: Array, model: Model, theta: Any, is_pretrained: bool) -> PaperState:
        return PaperState(theta, jax.random.bits(jax.random.split(key)[1], (2,), jnp.uint32))

    def train(self, learner: Neural[NeuralState], state: NetworkState, due: Due) -> NetworkState:
        """Of several trainings from θ₀, only the last would count."""
        if due.num_steps is None and self.train_steps == 0:
            return state
        steps = self._steps(state) if due.num_steps is None else due.num_steps
        return repeat(due.times > 0, lambda _, state: learner.with_gamma(self._retrain(learner, state, steps)), state)

    def _retrain(self, learner: Neural[NeuralState], old: NetworkState, num_steps: Any) -> NetworkState:
        own, model, replay, fading = old.learner, learner.model(old), old.learner.replay, learner.discount
        scales = self.scaling.fit(replay, fading, learner.loss) if learner.normalize else own.scales
        state, start, key = old.replace(learner=own.replace(scales=scales)), own.trainer.start, own.trainer.key
        rate, scale = self._step_size(replay.total_weight(fading), state.covariance.regularization)

        def loss(theta: Any, rows: Rows, weights: Any) -> Array:
            return jnp.sum(weights * learner.losses(state, model, theta, learner.standardised(state, rows)))

        def slope_at(theta: Any, index: Array) -> tuple[Any, dict[str, Any]]:
            def add(total: Any, rows: Rows, weights: Array) -> Any:
                return optax.tree.add(total, jax.grad(loss)(theta, rows, weights))

            pull = optax.tree.scale(self.penalty(learner, state), optax.tree.sub(theta, start))
            if not self.batch_size:
                return optax.tree.scale(scale, replay.reduce(add, pull, fading, replay.stored)), {}
            ages = replay.draw(_uniform(key, index, num_steps, self.batch_size), fading)
            weights = replay.importance(ages) * (replay.num_rows(fading) / self.batch_size)
            return optax.tree.scale(scale, add(pull, replay.take(ages), weights)), {}

        optimizer = built(self.optimizer, rate)
        theta = descend(lambda _: optimizer, optimizer.init(start), start, slope_at, num_steps)[0]
        judged = replay.take(replay.draw(jnp.arange(sizes.ROWS_JUDGED) / sizes.ROWS_JUDGED, fading))
        before, after = (loss(x, judged, 1 / sizes.ROWS_JUDGED) for x in (model.theta(old.params), theta))
        diverged = has_diverged(before, after) | ~all_finite(theta)
        state = tree_where(diverged, old, state.replace(params=model.with_theta(old.params, theta)))
        own = state.learner.replace(trainer=PaperState(start, key + jnp.uint32([1, 0])))
        return state.replace(num_diverged=saturating_add(state.num_diverged, diverged), learner=own)

    def _step_size(self, t: Array, regularization: Array) -> tuple[Any, Any]:
        """Returns η, and what the loss is multiplied by."""
        if self.learning_rate is None:
            return stable_learning_rate(t, self.width, self.depth, regularization), 1.0
        return self.learning_rate, 1 / t if self.mean_loss else 1.0

    def _steps(self, state: NetworkState) -> Any:
        """Returns J."""
        return state.num_observations if self.train_steps is None else self.train_steps


def _uniform(key: Array, index: Array, num_steps: Any, size: int) -> Array:
    """Returns the uniform numbers of one step's minibatch."""
    burst = min(sizes.STEPS_DRAWN, max(num_steps, 1)) if isinstance(num_steps, int) else sizes.STEPS_DRAWN
    key = jax.random.wrap_key_data(key + jnp.uint32([0, 1]) * jnp.uint32(index // burst), impl="threefry2x32")
    return jax.random.uniform(key, (burst, size), jnp.float32)[index % burst]
