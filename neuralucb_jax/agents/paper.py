"""The algorithm of Zhou, Li and Gu, which after each round takes J steps from θ₀ on Σ loss + mλ‖θ − θ₀‖²/2."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import fori_loop, repeat
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.agents.neural_ucb import NeuralUCB
from neuralucb_jax.agents.state import State
from neuralucb_jax.networks import NTKMLP
from neuralucb_jax.networks.model import Model
from neuralucb_jax.rules.radius import ConfidenceRadius, optimization_error, stable_learning_rate
from neuralucb_jax.training import optimizers
from neuralucb_jax.training.losses import LOSSES, Loss
from neuralucb_jax.training.replay import Rows


@saved_as(start="start", key="key")
class PaperState(struct.PyTreeNode):
    """What each training starts from."""

    start: Any  # θ₀
    key: Array  # raw Threefry key data, which every serialiser takes. Each training adds 1 to its first word


class PaperNeuralUCB(NeuralUCB, kw_only=True):
    """What `NeuralUCB.paper` returns, and documents."""

    _kind = "NeuralUCB.paper"
    _is_published = True
    _trains_by_epochs = False

    radius: ConfidenceRadius | None = ConfidenceRadius(noise=0.03, norm=0.1)
    covariance: Any = static(default="full")
    normalize: bool = static(default=False)
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=optax.sgd)
    train_every: int = static(default=1)
    train_steps: Any = static(default=200)
    batch_size: Any = static(default=None)
    mean_loss: bool = static(default=False)
    optimization_term: bool = static(default=False)
    optimization_constant: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flag("mean_loss")
        self._flag("optimization_term")
        self._number("optimization_constant", "[0, inf)")
        if self.calibrate:
            raise ValueError(
                "The paper takes γ from its radius and its penalty from λ. For calibrate, use NeuralUCB()."
            )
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

    def _start(self, key: Array, blank: State, variables: Any) -> State:
        """Leaves out the Kalman steps and the refits, which the paper does not have."""
        state = super()._start(key, blank, variables)
        z = state.covariance
        if state._own.unfaded is None:
            z = z.replace(residue=jnp.zeros_like(z.root))
        own = state._own.replace(correction=None, unfaded=jnp.int32(0))
        return self._with_gamma(state.replace(covariance=z, _own=own))

    def _first_trainer(self, key: Array, model: Model, theta: Any, is_pretrained: bool) -> PaperState:
        return PaperState(theta, jax.random.bits(jax.random.split(key)[1], (2,), jnp.uint32))

    def _learn(self, state: State, row: Rows, played: Any, valid: Array, later: Any) -> State:
        state = super()._learn(state, row, played, valid, later)
        return state.replace(gamma=jnp.where(valid, self._with_gamma(state).gamma, state.gamma))

    def _train(self, state: State, is_due: Array, num_steps: Array | None = None) -> State:
        if num_steps is None and self.train_steps == 0:
            return state
        steps = _steps_at(self, state.num_observations) if num_steps is None else num_steps
        return repeat(is_due, lambda _, state: retrain(self, state, steps), state)

    def _with_gamma(self, state: State) -> State:
        state = super()._with_gamma(state)
        return state.replace(gamma=state.gamma + _error(self, state)) if self.optimization_term else state

    def _penalty(self, state: State) -> Array:
        return self.network.width * state.covariance.regularization

    def _train_if_due(self, before: State, state: State, most: int) -> State:
        return super()._train_if_due(before, state, 1)  # of several trainings from θ₀, only the last would count

    @property
    def _calibrates(self) -> bool:
        return False

    @property
    def _least_owed(self) -> float:
        return 1.0

    @property
    def _loss(self) -> Loss:
        return LOSSES[self.loss]._replace(curvature=lambda mean: 1.0)


def retrain(agent: Any, old: State, num_steps: Any) -> State:
    """Trains from θ₀. A training that diverges is undone and counted."""
    own, model, trainer = old._own, agent._model(old), old._own.trainer.tree
    scales = agent._tuning.scaling.fit(own.replay, agent.discount, agent._loss) if agent.normalize else own.scales
    state, replay, n = old.replace(_own=own.replace(scales=scales)), own.replay, own.replay.num_rows(agent.discount)
    rate, scale = _step_size(agent, n, state.covariance.regularization)
    optimizer = optimizers.build(agent.optimizer, rate)

    def summed_loss(theta: Any, rows: Rows, weights: Any) -> Array:
        return jnp.sum(weights * _losses(agent, state, model, theta, rows))

    def slope_at(theta: Any, index: Array) -> Any:
        if agent.batch_size:
            rows = replay.take(replay.draw(_uniform(agent, trainer.key, index, num_steps), agent.discount))
            return jax.grad(summed_loss)(theta, rows, n / agent.batch_size)

        def add(total: Any, rows: Rows, weights: Array) -> Any:
            return optax.tree.add(total, jax.grad(summed_loss)(theta, rows, weights))

        return replay.reduce(add, optax.tree.zeros_like(theta), agent.discount, replay.stored)

    def step(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        theta, optimizer_state = carry
        slope = optax.tree.add_scale(
            slope_at(theta, index), agent._penalty(state), optax.tree.sub(theta, trainer.start)
        )
        updates, optimizer_state = optimizers.update(optimizer, optax.tree.scale(scale, slope), optimizer_state, theta)
        return optax.apply_updates(theta, updates), optimizer_state

    theta = fori_loop(num_steps, step, (trainer.start, optimizer.init(trainer.start)))[0]
    judged = replay.take(replay.draw(jnp.arange(sizes.ROWS_JUDGED) / sizes.ROWS_JUDGED, agent.discount))
    before, after = (jnp.mean(_losses(agent, state, model, x, judged)) for x in (model.theta(old.params), theta))
    diverged = ~all_finite((theta, after)) | (after > sizes.DIVERGENCE * (1 + before))
    state = tree_where(diverged, old, state.replace(params=model.with_theta(old.params, theta)))
    own = state._own.replace(trainer=own.trainer.holding(trainer.replace(key=trainer.key + jnp.uint32([1, 0]))))
    return agent._with_gamma(state.replace(num_diverged=saturating_add(state.num_diverged, diverged), _own=own))


def _losses(agent: Any, state: State, model: Model, theta: Any, rows: Rows) -> Array:
    rows, scale = agent._inputs(state, rows), state._own.scales.rewards
    f = model.predict(model.with_theta(state.params, theta), rows.contexts, rows.heads(model.num_outputs))[:, 0]
    return agent._loss.function(scale.origin + scale.unit * f, rows.rewards, scale.unit)


def _uniform(agent: Any, key: Array, index: Array, num_steps: Any) -> Array:
    """Returns the uniform numbers of one step's minibatch."""
    burst = min(sizes.STEPS_DRAWN, max(num_steps, 1)) if isinstance(num_steps, int) else sizes.STEPS_DRAWN
    key = jax.random.wrap_key_data(key + jnp.uint32([0, 1]) * jnp.uint32(index // burst), impl="threefry2x32")
    return jax.random.uniform(key, (burst, agent.batch_size), jnp.float32)[index % burst]


def _error(agent: Any, state: State) -> Array:
    """Returns what the J steps leave of γ."""
    regularization = state.covariance.regularization
    t, steps = state.num_observations.astype(state.gamma.dtype), _steps_at(agent, state.num_observations)
    rate, scale = _step_size(agent, jnp.maximum(t, 1), regularization)
    terms = (
        agent.network.depth,
        regularization,
        rate * scale * agent._penalty(state),
        steps,
        agent.optimization_constant,
    )
    return optimization_error(t, *terms)


def _step_size(agent: Any, t: Array, regularization: Array) -> tuple[Any, Any]:
    """Returns η, and what the loss is multiplied by."""
    if agent.learning_rate is None:
        return stable_learning_rate(t, agent.network.width, agent.network.depth, regularization), 1.0
    return agent.learning_rate, 1 / t if agent.mean_loss else 1.0


def _steps_at(agent: Any, count: Array) -> Any:
    """Returns J after `count` observations."""
    return count if agent.train_steps is None else agent.train_steps
