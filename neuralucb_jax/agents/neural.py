"""NeuralUCB: a trained network gives the mean, and its gradient the width."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.settings import check_choice, check_count, static
from neuralucb_jax._core.tracing import all_finite, compiled, repeat, tree_where
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.agents.state import State
from neuralucb_jax.means.losses import LOSSES
from neuralucb_jax.means.normalizer import Moments, Scaler
from neuralucb_jax.means.replay import Replay, Rows
from neuralucb_jax.means.training import Data, Descent, Plan, descend
from neuralucb_jax.networks import MLP
from neuralucb_jax.networks.adapters import check_network
from neuralucb_jax.networks.model import Model, fit_model
from neuralucb_jax.widths.base import Covariance
from neuralucb_jax.widths.diagonal import DiagonalCovariance
from neuralucb_jax.widths.dual import DualCovariance
from neuralucb_jax.widths.features import Features
from neuralucb_jax.widths.root import LARGEST_BY_DEFAULT, RootCovariance

_MOST_ROUNDS_AT_ONCE = 64
_SAMPLE_ROWS = 32  # on which a training is judged
_BLOWN_UP = 100  # a training that multiplies 1 + the loss by this much is undone
_EXACT_EXPLORATION = 0.1  # widths over all of θ are several times the last layer's
_UNTRAINED_WEIGHT = 0.02  # of the network's outputs before the first training, so that they cannot outweigh the bonus


class Training(struct.PyTreeNode):
    """The private part of a network's state. What an agent does not use is None."""

    key: Array  # raw Threefry key data, which every serialiser takes. Each training adds 1 to its first word
    replay: Replay
    descent: Descent | None
    initial: Any  # θ₀
    moments: Moments | None
    scaler: Scaler | None


class NeuralUCB(Agent, kw_only=True):
    """Plays the highest f(x; θ) + exploration · γ · √(gᵀZ⁻¹g), where g is the gradient of the network f.

    It takes the settings of `Agent`, and these.

    Args:
        exploration: None is 0.3 for the squared loss, or 0.1 if `covariance` is "full" or "dual". For the logistic
            loss it is 0.6, rising from 7 arms to 1.2 at 28.
        regularization: λ, in Z and in the penalty on the weights. None is 1, or 0.25 with a context per arm.
        network: a Linen module, a function from `nnx.Rngs` to an NNX module, or an `(init, apply)` pair. It maps one
            context to a number, or to `num_arms` numbers.
        covariance: "full", "dual" (as exact, for large networks), "last_layer" or "diagonal". "auto" is "last_layer"
            if the network ends in a dense layer, and otherwise "full" up to 2,000 parameters and "diagonal" beyond.
        loss: "squared" for any real reward, or "logistic" for rewards from 0 to 1.
        normalize: standardises features and rewards, from the past only.
        optimizer: a function from the learning rate to an optax optimiser. By default Adam with b1 = 0.7.
        learning_rate: what `optimizer` is called with. None is 0.006 for the squared loss and 0.01 for the logistic,
            and a third of that with a context per arm.
        train_every: the observations between trainings.
        train_steps: the gradient steps in each training.
        batch_size: the rows in each step.
        buffer_size: the newest observations that are kept for training, and by the dual form.
    """

    _family: ClassVar[str] = "NeuralUCB"
    _features_at_start: ClassVar[bool] = False

    exploration: float = None  # type: ignore[assignment]
    regularization: float = None  # type: ignore[assignment]
    network: Any = static(default=MLP())
    covariance: str = static(default="auto")
    loss: str = static(default="squared")
    normalize: bool = static(default=True)
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=functools.partial(optax.adam, b1=0.7))
    learning_rate: float = None  # type: ignore[assignment]
    train_every: int = static(default=10)
    train_steps: int = static(default=10)
    batch_size: int = static(default=64)
    buffer_size: int = static(default=10_000)

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, LOSSES)
        for name, value in self._defaults().items():
            if getattr(self, name) is None:
                self._set(name, value)
        super().__post_init__()
        check_network(self.network)
        check_choice("covariance", self.covariance, ("auto", "full", "dual", "last_layer", "diagonal"))
        self._flag("normalize")
        if not callable(self.optimizer):
            raise ValueError("optimizer must be a function of the learning rate: optax.sgd, and not optax.sgd(0.1).")
        self._count("train_every")
        self._count("buffer_size")
        self._check_steps()

    def _defaults(self) -> dict[str, float]:
        loss = LOSSES[self.loss]
        exploration = loss.exploration
        if self.loss == "squared" and self.covariance in ("full", "dual"):
            exploration = _EXACT_EXPLORATION
        if self.num_arms is None:
            # All arms share one Z. Those that pay would keep new features, and so the bonus, if θ moved faster.
            return {"exploration": exploration, "regularization": 0.25, "learning_rate": loss.learning_rate / 3}
        if self.loss == "logistic":  # the more arms, the further below the leader's logit the others fall
            exploration *= min(max(check_count("num_arms", self.num_arms) / 7, 1), 4) ** 0.5
        return {"exploration": exploration, "regularization": 1.0, "learning_rate": loss.learning_rate}

    def _check_steps(self) -> None:
        self._number("learning_rate", "[0, inf)")
        self._count("train_steps", least=0)
        self._count("batch_size")

    @classmethod
    def paper(cls, width: int, depth: int, *, unit_norm: bool = True, **settings: Any) -> "NeuralUCB":
        """Returns the algorithm of Zhou, Li and Gu to the letter.

        It has their mirrored network, the full Z and their γ_t, and after every round it takes J full-batch steps from
        θ₀ on Σ (f − r)²/2 + mλ‖θ − θ₀‖²/2. Any setting of `NeuralUCB` may be passed, and these differ or are new.

        Args:
            width: m, which must be even.
            depth: L, the number of weight matrices.
            unit_norm: scales each context to length 1, as the theory assumes. That erases any signal in its length.
            radius: by default `ConfidenceRadius(noise=0.03, norm=0.1)`, since the theory's own values explore too much.
            learning_rate: η. None is the theory's 1/(mtL + mλ), at the current round t.
            train_steps: J, by default 200. None is t.
            batch_size: None for full batches, or the rows in each stochastic step.
            mean_loss: divides the loss by t, as the paper's experiments do. It matters only to an η that you give.
            optimization_term: adds (λ + C·tL)(1 − ηmλ)^(J/2) √(t/λ) to γ_t, which is enormous at any affordable J.
            optimization_constant: C.
        """
        from neuralucb_jax.agents.paper import PaperNeuralUCB  # a subclass, so it cannot be imported first

        if cls is not NeuralUCB:
            raise ValueError(f"The paper has no {cls.__name__}. For another rule, use NeuralUCB.paper(..., rule=...).")
        return PaperNeuralUCB.of_size(width, depth, unit_norm, settings)

    @compiled
    def train(self, state: State, num_steps: ArrayLike | None = None) -> State:
        """Trains for `num_steps`, by default `train_steps`. A training that diverges is undone and counted."""
        self = self._for_state(state)
        if num_steps is not None and (
            jnp.ndim(num_steps) or not jnp.issubdtype(jnp.result_type(num_steps), jnp.integer)
        ):
            raise ValueError(f"num_steps must be one whole number, but it is {jax.typeof(num_steps)}.")
        wanted = jnp.bool(True) if num_steps is None else jnp.asarray(num_steps) > 0
        return repeat(wanted & (state.num_observations > 0), lambda _, state: self._train(state, num_steps), state)

    def _init(self, key: Array, state: State) -> State:
        model, (params_key, training_key) = self._model(state), jax.random.split(key)
        params, columns = model.init(params_key), (state._context.size + 1, state.gamma.dtype)
        training = Training(
            key=jax.random.bits(training_key, (2,), jnp.uint32),
            replay=Replay.create(self.buffer_size, state._context),
            descent=None,
            initial=None,
            moments=Moments.create(*columns) if self.normalize else None,
            scaler=Scaler.create(*columns) if self.normalize else None,
        )
        state = state.replace(params=params, _training=self._start_training(training, params, state.gamma.dtype))
        example = self._evaluate(state, *state._blank_row())[1]
        return state.replace(covariance=self._covariance(model, example))

    def _covariance(self, model: Model, example: Features) -> Covariance:
        form, ridge = self._form(model), jnp.asarray(self.regularization)
        if form == "dual":
            return DualCovariance.create(example, ridge, self.buffer_size)
        if form == "diagonal":
            return DiagonalCovariance.create(example, ridge)
        return RootCovariance.create(example, ridge, blocks=model.num_outputs if form == "last_layer" else 1)

    def _start_training(self, training: Training, params: Any, dtype: Any) -> Training:
        descent = Descent.create(self.optimizer(self.learning_rate), params, dtype)
        return training.replace(descent=descent, initial=params if self._features_at_start else None)

    def _model(self, state: State) -> Model:
        return fit_model(self.network, self.num_arms or 1, state._context)

    def _form(self, model: Model) -> str:
        if self.covariance == "auto" and model.last_layer:
            return "last_layer"
        if self.covariance == "auto":
            return "full" if model.num_params <= LARGEST_BY_DEFAULT else "diagonal"
        if self.covariance == "last_layer" and not model.last_layer:
            raise ValueError('The network does not end in a dense layer. Use covariance="full", "dual" or "diagonal".')
        return self.covariance

    def _predict(self, state: State, contexts: Array, heads: Array) -> tuple[Array, Features]:
        means, features = self._evaluate(state, contexts, heads)
        return means, state.covariance.prepare(features)

    def _evaluate(self, state: State, contexts: Array, heads: Array) -> tuple[Array, Features]:
        model, scaler = self._model(state), state._training.scaler
        contexts = scaler.features(contexts) if self.normalize else contexts
        gradients = model.head_gradients if self._form(model) == "last_layer" else model.gradients
        features = gradients(state._training.initial if self._features_at_start else state.params, contexts, heads)
        outputs = model.predict(state.params, contexts, heads)
        if self.normalize:
            outputs *= jnp.where(scaler.is_fitted, 1, _UNTRAINED_WEIGHT)
        return scaler.rewards(outputs) if self._scales_rewards else outputs, features

    def _learn(self, state: State, rows: Rows, features: Features, valid: Array) -> State:
        training = state._training.replace(replay=state._training.replay.add(state.num_observations, rows, valid))
        if self.normalize:
            training = training.replace(moments=training.moments.add(rows.contexts, rows.rewards, valid, self.discount))
        return state.replace(_training=training, covariance=state.covariance.add(features, valid, self.discount))

    def _catch_up(self, before: State, state: State, most: int) -> State:
        due = state.num_observations // self.train_every - before.num_observations // self.train_every
        return self._run_trainings(state, jnp.minimum(due, most))

    def _run_trainings(self, state: State, count: Array) -> State:
        # Past the jitted `train`, `repeat` could not see that the buffer and Z stay as they are.
        train: Any = self._train if type(self).train is NeuralUCB.train else self.train
        return repeat(count, lambda _, state: train(state, None), state)

    def _rounds_at_fixed_params(self) -> int:
        pieces = -(-self.train_every // _MOST_ROUNDS_AT_ONCE)
        return -(-self.train_every // pieces) if self.train_every > 1 else 0

    def _rounds_until_training(self, state: State) -> Array:
        return self.train_every - state.num_observations % self.train_every

    def _train(self, state: State, num_steps: Any) -> State:
        if num_steps is None and self.train_steps == 0:
            return state
        old = state._training
        scaler = old.scaler
        if self.normalize:
            kept = 1.0 if self.discount is None else self.discount**self.train_every
            scaler = scaler.refit(old.moments, state.num_observations.astype(state.gamma.dtype), kept)
        data = Data(
            self._model(state),
            LOSSES[self.loss],
            old.replay,
            state.num_observations,
            self.discount,
            lambda rows: self._standard(scaler, rows),
        )
        params, descent = self._fit(old.key, data, state, num_steps)

        sample = data.rows(jnp.arange(_SAMPLE_ROWS) * data.stored // _SAMPLE_ROWS)
        position = params if descent is None else descent.position(params)
        before, after = (data.losses(theta, sample) for theta in (state.params, position))
        if descent is not None and self._scales_rewards:
            descent = descent.noting(before)
        sound = all_finite((params, descent, after)) & ~(jnp.mean(after) > _BLOWN_UP * (1 + jnp.mean(before)))
        params, descent, scaler = tree_where(sound, (params, descent, scaler), (state.params, old.descent, old.scaler))
        training = old.replace(key=old.key + jnp.uint32([1, 0]), descent=descent, scaler=scaler)
        return self._with_gamma(
            state.replace(params=params, _training=training, num_diverged=state.num_diverged + ~sound)
        )

    def _fit(self, key: Array, data: Data, state: State, num_steps: Any) -> tuple[Any, Descent | None]:
        steps = self.train_steps if num_steps is None else num_steps
        optimizer = self.optimizer(self.learning_rate)
        plan = Plan(optimizer, self.learning_rate, state.covariance.regularization, steps, self.batch_size)
        memory = data.weight * self.train_steps / self.train_every
        return descend(key, data, plan, state.params, state._training.descent, memory, self._is_open_ended(state))

    def _standard(self, scaler: Scaler, rows: Rows) -> Rows:
        rows = rows.replace(contexts=scaler.fitted_features(rows.contexts)) if self.normalize else rows
        return rows.replace(rewards=scaler.targets(rows.rewards)) if self._scales_rewards else rows

    @property
    def _scales_rewards(self) -> bool:
        return self.normalize and self.loss == "squared"

    def _is_open_ended(self, state: State) -> Array:
        """Says whether rewards above all those seen are to be expected."""
        return ~state._training.moments.best_reward_recurs if self._scales_rewards else jnp.bool(False)

    def _gamma(self, state: State) -> Array:
        if not self._scales_rewards:
            return super()._gamma(state)
        if self.radius is not None:
            return super()._gamma(state) * state._training.scaler.reward_scale
        return state._training.scaler.optimism

    def _takes_reward(self, rewards: Array) -> Array:
        return (rewards >= 0) & (rewards <= 1) if self.loss == "logistic" else super()._takes_reward(rewards)

    def _in_reward_units(self, mean: Array, width: Array) -> tuple[Array, Array]:
        if self.loss == "logistic":
            return jax.nn.sigmoid(mean), jax.nn.sigmoid(mean + width) - jax.nn.sigmoid(mean)
        return mean, width
