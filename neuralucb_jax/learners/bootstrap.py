"""The recipe of an ensemble, whose members each weigh the rows at random and are pulled toward their first weights."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.packing import Packed
from neuralucb_jax._core.trees import tree_where
from neuralucb_jax.learners.online import Online, OnlineLearner, OnlineState, Turn
from neuralucb_jax.training.calibration import Errors
from neuralucb_jax.training.descent import Descent
from neuralucb_jax.training.replay import uniform_hash


class Bootstrap(Online):
    """Its learner has a `Committee` for a network, and `Spread` for Z."""

    def init(self, key: Array, model: Any, theta: Any, is_pretrained: bool) -> Packed:
        keys = jax.random.split(jax.random.fold_in(key, 3), model.size)
        descents = jax.vmap(lambda key, own: Descent.create(self.trainer, key, own, own))(keys, theta)
        return Packed.of(descents, model.context.dtype)

    def deviation(self, errors: Errors, num_heads: int) -> float:
        return 1.0  # the spread already follows the noise

    def turn(self, learner: OnlineLearner, state: OnlineState, turn: Turn) -> OnlineState:
        z = tree_where(turn.is_due, state.covariance.reset(), state.covariance)
        return super().turn(learner, state.replace(covariance=z), turn)

    def minimise(
        self,
        learner: OnlineLearner,
        state: OnlineState,
        model: Any,
        descent: Descent,
        theta: Any,
        moved: Any,
        turn: Turn,
    ) -> tuple[Any, Descent, Array]:
        """Each member gives each row a fixed weight from the exponential distribution: the Bayesian bootstrap."""

        def one(index: Array, descent: Descent, theta: Any) -> tuple[Any, Descent, Array]:
            def weights(ages: Array) -> Array:
                uniform = uniform_hash((state.learner.replay.count - ages) * model.size + index)
                return -jnp.log1p(-uniform).astype(state.gamma.dtype)

            return self.descend(learner, state, model.member, descent, theta, theta, turn, weights)

        theta, descent, diverged = jax.vmap(one)(jnp.arange(model.size), descent, theta)
        return theta, descent, jnp.any(diverged)
