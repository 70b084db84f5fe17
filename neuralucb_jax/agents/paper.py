"""NeuralUCB as Zhou, Li and Gu state it."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import optax
from jax import Array

from neuralucb_jax._core.settings import static
from neuralucb_jax.agents.neural import NeuralUCB, Training
from neuralucb_jax.agents.state import State
from neuralucb_jax.means.training import Data, Plan, descend_from_start
from neuralucb_jax.networks import NTKMLP
from neuralucb_jax.rules.radius import ConfidenceRadius, optimization_error, stable_learning_rate


class PaperNeuralUCB(NeuralUCB, kw_only=True):
    """What `NeuralUCB.paper` returns, and documents."""

    _family: ClassVar[str] = "NeuralUCB.paper"

    radius: ConfidenceRadius | None = ConfidenceRadius(noise=0.03, norm=0.1)
    covariance: str = static(default="full")
    normalize: bool = static(default=False)
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=optax.sgd)
    train_every: int = static(default=1)
    train_steps: Any = static(default=200)
    batch_size: Any = static(default=None)
    mean_loss: bool = static(default=False)
    optimization_term: bool = static(default=False)
    optimization_constant: float = 1.0

    @classmethod
    def of_size(cls, width: int, depth: int, unit_norm: bool, settings: dict[str, Any]) -> Self:
        """Builds the agent around the mirrored network."""
        if "network" in settings:
            raise ValueError("NeuralUCB.paper builds its own network. For one of yours, use NeuralUCB(network=...).")
        return cls(network=NTKMLP(width, depth, mirrored=True, unit_norm=unit_norm)).replace(**settings)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flag("mean_loss")
        self._flag("optimization_term")
        self._number("optimization_constant", "[0, inf)")
        if not isinstance(self.network, NTKMLP):
            raise ValueError(f"NeuralUCB.paper needs an NTKMLP, but network is {type(self.network).__name__}.")
        if self.optimization_term and self.learning_rate is not None:
            rate = self.learning_rate * self.network.width * self.regularization
            if isinstance(rate, float) and rate >= 1:
                raise ValueError(f"The optimisation term needs ηmλ < 1, but it is {rate:g}. Lower learning_rate.")

    def _defaults(self) -> dict[str, float]:
        return {"exploration": 1.0, "regularization": 1.0}

    def _check_steps(self) -> None:
        if self.learning_rate is not None:
            self._number("learning_rate", "[0, inf)")
        if self.train_steps is not None:
            self._count("train_steps", least=0)
        if self.batch_size is not None:
            self._count("batch_size")

    def _start_training(self, training: Training, params: Any, dtype: Any) -> Training:
        return training.replace(initial=params)

    def _run_trainings(self, state: State, count: Array) -> State:
        return super()._run_trainings(state, count > 0)  # each training starts again, so only the last would count

    def _rounds_at_fixed_params(self) -> int:
        return 0 if self.optimization_term else super()._rounds_at_fixed_params()  # that term moves γ every round

    def _fit(self, key: Array, data: Data, state: State, num_steps: Any) -> tuple[Any, None]:
        rate, scale = self._step_size(state, data.weight)
        steps = self._num_steps(state) if num_steps is None else num_steps
        anchor = self.network.width * state.covariance.regularization
        plan = Plan(self.optimizer(rate), rate, anchor, steps, self.batch_size)
        return descend_from_start(key, data, plan, state._training.initial, scale), None

    def _gamma(self, state: State) -> Array:
        if not self.optimization_term:
            return super()._gamma(state)
        t, ridge = state.num_observations.astype(state.gamma.dtype), state.covariance.regularization
        rate, scale = self._step_size(state, jnp.maximum(t, 1))
        contraction = rate * scale * self.network.width * ridge
        error = optimization_error(
            t, self.network.depth, ridge, contraction, self._num_steps(state), self.optimization_constant
        )
        return super()._gamma(state) + error

    def _step_size(self, state: State, t: Array) -> tuple[Any, Any]:
        """Returns η, and what the loss is multiplied by."""
        if self.learning_rate is None:
            return stable_learning_rate(t, self.network.width, self.network.depth, state.covariance.regularization), 1.0
        return self.learning_rate, 1 / t if self.mean_loss else 1.0

    def _num_steps(self, state: State) -> Any:
        return state.num_observations if self.train_steps is None else self.train_steps
