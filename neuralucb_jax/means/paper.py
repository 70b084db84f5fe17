"""The training of Zhou, Li and Gu: J steps from θ₀ on Σ loss + mλ‖θ − θ₀‖²/2."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import batch_max, fori_loop
from neuralucb_jax.means import optimizers
from neuralucb_jax.means.normalizer import Restraint
from neuralucb_jax.means.training import Fit, Minibatch, Objective, on_minibatches, threefry
from neuralucb_jax.rules.radius import optimization_error, stable_learning_rate


@dataclasses.dataclass(frozen=True)
class PaperTrainer:
    """Its state is θ₀. `NeuralUCB.paper` documents the settings."""

    restarts: ClassVar[bool] = True

    optimizer: Callable[[Any], optax.GradientTransformation]
    learning_rate: Any
    num_steps: int | None
    batch_size: int | None
    mean_loss: bool
    width: int
    depth: int

    def init(self, params: Any, dtype: Any, is_pretrained: bool) -> Any:
        return params

    def rescaled(self, state: Any, rescale: Callable[[Any], Any]) -> Any:
        return state

    def penalty(self, restraint: Restraint, regularization: Array) -> Any:
        return self.width * regularization

    def fit(self, key: Array, objective: Objective, params: Any, state: Any, num_steps: Any) -> Fit:
        rate, scale = self._step_size(objective.weight, objective.regularization)
        num_steps = self._steps_at(objective.num_observations) if num_steps is None else num_steps
        optimizer, pull = optimizers.build(self.optimizer, rate), self.width * objective.regularization

        def step(carry: tuple[Any, Any], slope: Any) -> tuple[Any, Any]:
            params, optimizer_state = carry
            slope = optax.tree.scale(scale, optax.tree.add_scale(slope, pull, optax.tree.sub(params, state)))
            updates, optimizer_state = optimizers.update(optimizer, slope, optimizer_state, params)
            return optax.apply_updates(params, updates), optimizer_state

        def sampled(carry: tuple[Any, Any], rows: Minibatch) -> tuple[Any, Any]:
            return step(carry, jax.grad(lambda p: objective.weight * jnp.mean(objective.losses(p, rows)))(carry[0]))

        start = state, optimizer.init(state)
        if self.batch_size:
            reach = jnp.full(self.batch_size, objective.stored)
            end = on_minibatches(threefry, key, objective, num_steps, reach, sampled, start)
        else:
            end = fori_loop(num_steps, lambda _, carry: step(carry, _full_slope(objective, carry[0])), start)
        return Fit(end[0], state, end[0])

    def error(self, count: Array, regularization: Array, constant: Any) -> Array:
        """Returns what the steps leave of γ after `count` observations, given the paper's constant C."""
        t = count.astype(regularization.dtype)
        rate, scale = self._step_size(jnp.maximum(t, 1), regularization)
        contraction = rate * scale * self.width * regularization
        return optimization_error(t, self.depth, regularization, contraction, self._steps_at(count), constant)

    def _step_size(self, t: Array, regularization: Array) -> tuple[Any, Any]:
        """Returns η, and what the loss is multiplied by."""
        if self.learning_rate is None:
            return stable_learning_rate(t, self.width, self.depth, regularization), 1.0
        return self.learning_rate, 1 / t if self.mean_loss else 1.0

    def _steps_at(self, count: Array) -> Any:
        return count if self.num_steps is None else self.num_steps


def _full_slope(objective: Objective, params: Any) -> Any:
    """Returns the summed loss's gradient. Its cost follows the rows stored, and not the buffer's size."""
    size = min(sizes.ROWS_IN_GRADIENT, objective.replay.size)

    def add(piece: Array, total: Any) -> Any:
        ages = piece * size + jnp.arange(size)
        rows, weights = objective.rows(ages), jnp.where(ages < objective.stored, objective.discount.weight(ages), 0)
        return optax.tree.add(total, jax.grad(lambda p: jnp.sum(weights * objective.losses(p, rows)))(params))

    return fori_loop(batch_max(-(-objective.stored // size)), add, optax.tree.zeros_like(params))
