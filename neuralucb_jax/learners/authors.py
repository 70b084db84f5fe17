"""The training and the γ in the scripts of NeuralUCB's authors, for the three equations of `neural`.

θ_t = passes of SGD from θ_{t−1} on (f − r)², one row at a time, with the weight decay λ
γ = √(λν)
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.loops import repeat, while_loop
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.shuffling import draw_order, shuffled_row
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.learners.base import Due
from neuralucb_jax.learners.neural import NetworkState, Neural, NeuralState, Recipe
from neuralucb_jax.training.trainers import built, descend

EVERY_ROUND_UNTIL, LATER_EVERY = 2_000, 100  # the scripts' schedule of trainings
SMALL_LOSS = 1e-3  # a pass whose mean loss is at most this ends a training


class Authors(Recipe[NeuralState]):
    """`NeuralUCB.authors` documents its settings."""

    nu: float
    learning_rate: float
    optimizer: Callable[[Any], optax.GradientTransformation] = static()
    train_steps: int = static()

    def gamma(self, learner: Neural[NeuralState], state: NetworkState) -> Array:
        return jnp.sqrt(state.covariance.regularization * self.nu)

    def clock(self, state: NetworkState) -> Array:
        """Counts the trainings that the scripts would have run by now."""
        early = jnp.minimum(state.num_observations, EVERY_ROUND_UNTIL)
        return early + -(-(state.num_observations - early) // LATER_EVERY)

    def train(self, learner: Neural[NeuralState], state: NetworkState, due: Due) -> NetworkState:
        most = self.train_steps if due.num_steps is None else due.num_steps
        count = jnp.minimum(due.times, sizes.MOST_TRAININGS)
        return repeat(count, lambda _, state: self._passes(learner, state, most), state)

    def _passes(self, learner: Neural[NeuralState], state: NetworkState, most: Any) -> NetworkState:
        """Takes up to `most` steps, and stops early after a pass whose mean loss is small."""
        model, replay, decay = learner.model(state), state.learner.replay, state.covariance.regularization
        optimizer, n = built(self.optimizer, self.learning_rate), jnp.maximum(replay.stored, 1)
        secrets, places = draw_order(jax.random.key(replay.count)), jnp.arange(replay.size, dtype=jnp.int32)
        order = shuffled_row(secrets, places % n, n).astype(jnp.int32)

        def loss(theta: Any, age: Array) -> Array:
            weight = discount.weight(learner.discount, age) * replay.importance(age) / replay.mean_weight
            return 2 * weight * learner.losses(state, model, theta, replay.take(age[None]))[0]

        def slope_at(theta: Any, index: Array) -> tuple[Any, dict[str, Any]]:
            value, slope = jax.value_and_grad(loss)(theta, order[index])
            return optax.tree.add_scale(slope, decay, theta), {"value": value}

        def one_pass(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            left, theta, optimizer_state = carry
            *trained, total = descend(lambda _: optimizer, optimizer_state, theta, slope_at, jnp.minimum(left, n))
            return jnp.where(total / n <= SMALL_LOSS, 0, left - n), *trained

        start = model.theta(state.params)
        theta = while_loop(lambda carry: carry[0] > 0, one_pass, (jnp.int32(most), start, optimizer.init(start)))[1]
        diverged = ~all_finite(theta)
        params = model.with_theta(state.params, tree_where(diverged, start, theta))
        return state.replace(params=params, num_diverged=saturating_add(state.num_diverged, diverged))
