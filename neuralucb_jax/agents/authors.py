"""The algorithm in the scripts of NeuralUCB's authors, which later papers use as their baseline."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuralucb_jax._core import discount
from neuralucb_jax._core.loops import repeat, while_loop
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.shuffling import draw_order, shuffled_row
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.agents.neural_ucb import NeuralUCB
from neuralucb_jax.agents.state import State
from neuralucb_jax.networks.mlp import BlockMLP
from neuralucb_jax.networks.model import Model
from neuralucb_jax.training import optimizers

EVERY_ROUND_UNTIL, LATER_EVERY = 2_000, 100  # the scripts' schedule of trainings
SMALL_LOSS = 1e-3  # a pass whose mean loss is at most this ends a training


class AuthorsNeuralUCB(NeuralUCB, kw_only=True):
    """What `NeuralUCB.authors` returns, and documents."""

    _kind = "NeuralUCB.authors"
    _is_published = True
    _trains_by_epochs = False

    network: Any = static(default=BlockMLP())
    covariance: Any = static(default="diagonal")
    normalize: bool = static(default=False)
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=optax.sgd)
    train_every: int = static(default=1)
    train_steps: int = static(default=1_000)
    batch_size: int = static(default=1)
    buffer_size: int = static(default=15_000)
    nu: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("nu", "[0, inf)")
        self._number("learning_rate", "[0, inf)")
        fixed = {"covariance": "diagonal", "normalize": False, "calibrate": None, "batch_size": 1, "radius": None}
        for name, value in (fixed | {"loss": "squared"}).items():
            if getattr(self, name) != value:
                raise ValueError(f"The authors' scripts have {name}={value!r}. To change that, use NeuralUCB().")

    def _defaults(self) -> dict[str, float]:
        return {"exploration": 1.0, "regularization": 1e-3, "learning_rate": 0.01}

    def _first_trainer(self, key: Array, model: Model, theta: Any, is_pretrained: bool) -> None:
        """Each training starts its optimiser anew."""

    def _with_gamma(self, state: State) -> State:
        return state.replace(gamma=jnp.sqrt(state.covariance.regularization * self.nu).astype(state.gamma.dtype))

    def _clock(self, state: State) -> Array:
        """Counts the trainings that the scripts would have run by now."""
        early = jnp.minimum(state.num_observations, EVERY_ROUND_UNTIL)
        return early + -(-(state.num_observations - early) // LATER_EVERY)

    def _train(self, state: State, is_due: Array, num_steps: Array | None = None) -> State:
        return repeat(is_due, lambda _, x: self._passes(x, self.train_steps if num_steps is None else num_steps), state)

    def _passes(self, state: State, most: Any) -> State:
        """Takes up to `most` steps on single rows, and stops early after a pass whose mean loss is small."""
        model, replay, decay = self._model(state), state._own.replay, state.covariance.regularization
        optimizer, n = optimizers.build(self.optimizer, self.learning_rate), jnp.maximum(replay.stored, 1)
        secrets, places = draw_order(jax.random.key(replay.count)), jnp.arange(replay.size, dtype=jnp.int32)
        order = shuffled_row(secrets, places % n, n).astype(jnp.int32)

        def loss(theta: Any, age: Array) -> Array:
            row = replay.take(age[None])
            f = model.predict(model.with_theta(state.params, theta), row.contexts, row.heads(model.num_outputs))
            return discount.weight(self.discount, age) * (f[0, 0] - row.rewards[0]) ** 2

        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            count, total, theta, optimizer_state = carry
            value, slope = jax.value_and_grad(loss)(theta, order[count % n])
            slope = optax.tree.add_scale(slope, decay, theta)
            updates, optimizer_state = optimizers.update(optimizer, slope, optimizer_state, theta)
            total = jnp.where(count % n == 0, 0, total) + value
            return count + 1, total, optax.apply_updates(theta, updates), optimizer_state

        def goes_on(carry: tuple[Any, ...]) -> Array:
            count, total, *_ = carry
            return (count < most) & ~((count > 0) & (count % n == 0) & (total / n <= SMALL_LOSS))

        start = model.theta(state.params)
        theta = while_loop(goes_on, step, (jnp.int32(0), jnp.zeros_like(state.gamma), start, optimizer.init(start)))[2]
        diverged = ~all_finite(theta)
        params = model.with_theta(state.params, tree_where(diverged, start, theta))
        return state.replace(params=params, num_diverged=saturating_add(state.num_diverged, diverged))

    def _for_arms(self, num_arms: int) -> Self:
        raise ValueError("The authors' network has a block of inputs for each arm, so its arms cannot change.")
