"""An ensemble of networks, whose disagreement is the width."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.trees import tree_where
from neuralucb_jax.agents.neural_ucb import NeuralUCB
from neuralucb_jax.agents.state import State, row_of
from neuralucb_jax.covariances.features import Features
from neuralucb_jax.covariances.full import Full
from neuralucb_jax.networks.committee import Committee
from neuralucb_jax.networks.fitting import fit_model
from neuralucb_jax.networks.mlp import sized_for
from neuralucb_jax.training.calibration import Errors
from neuralucb_jax.training.replay import uniform_hash


class Ensemble(NeuralUCB, kw_only=True):
    """Bootstrapped networks with random priors. An arm's mean is that of their predictions, and its width their spread.

    Each member weighs the rows at random, and its penalty pulls it toward its own random first weights. They share one
    replay buffer, and each leaf of `params` that is trained has a first axis over them. It takes every rule, and the
    settings of `NeuralUCB` but `covariance`. Categories enter as one-hot columns.

    Args:
        size: the number of networks.
        exploration: multiplies the members' standard deviation. None is 1.
    """

    _kind = "Ensemble"
    _trains_by_epochs = False

    covariance: Any = dataclasses.field(default="full", init=False, metadata={"pytree_node": False})
    size: int = static(default=10)

    def __post_init__(self) -> None:
        self._set("covariance", "full")
        super().__post_init__()
        self._count("size", least=2)

    def _defaults(self) -> dict[str, float]:
        return super()._defaults() | {"exploration": 1.0}

    def _model(self, state: State) -> Committee:
        member = fit_model(sized_for(self.network, state.params), self._layout.num_heads, row_of(state), self.trainable)
        return Committee.of(member, self.size)

    def _gradients_at(self, model: Any, params: Any, inputs: Any, heads: Array) -> Features:
        return model.deviations(params, inputs, heads)

    def _prior(self, example: Features, model: Any) -> Full:
        """Z is I after each training, so that the width is the spread.

        Until the members train again, new rows and a batch's picks narrow it as in an ensemble Kalman filter.
        """
        z = Full(regularization=jnp.float32(1)).init(example)
        return z.replace(regularization=jnp.asarray(self.regularization))

    def _first_trainer(self, key: Array, model: Any, theta: Any, is_pretrained: bool) -> Any:
        return jax.vmap(lambda own: self._descent.init(own, anchor=own))(theta)

    def _minimise(
        self, state: State, model: Any, trainer: Any, theta: Any, moved: Any, num_steps: Any, resample: Any = None
    ) -> tuple[Any, Any, Array]:
        """Each member gives each row a fixed weight from the exponential distribution: the Bayesian bootstrap."""

        def one(index: Array, trainer: Any, theta: Any) -> tuple[Any, Any, Array]:
            def weights(ages: Array) -> Array:
                return -jnp.log1p(-uniform_hash((state._own.replay.count - ages) * self.size + index))

            return NeuralUCB._minimise(self, state, model.member, trainer, theta, theta, num_steps, weights)

        theta, trainer, diverged = jax.vmap(one)(jnp.arange(self.size), trainer, theta)
        return theta, trainer, jnp.any(diverged)

    def _descend(self, state: State, is_due: Array, num_steps: Any) -> State:
        z = state.covariance.replace(regularization=jnp.float32(1)).init(Features.whole(state.covariance.root[:, :1]))
        z = z.replace(regularization=state.covariance.regularization)
        return super()._descend(state.replace(covariance=tree_where(is_due, z, state.covariance)), is_due, num_steps)

    def _keeps_past_gradients(self, state: State) -> bool:
        return False

    def _fade(self, state: State, count: Array) -> State:
        return state

    def _deviation(self, errors: Errors) -> float:
        return 1.0  # the spread already follows the noise

    def _with_arms(self, state: State, like: State, change: ArmChange) -> State:
        return super()._with_arms(state, like, change).replace(covariance=state.covariance)
