"""What turns data into the next θ, and the one loop of gradient steps that the library's own ways to train share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuralucb_jax._core.loops import fori_loop
from neuralucb_jax._core.settings import Settings, static

Objective = Callable[[Any, Any], Array]


class Data(NamedTuple):
    """The replay buffer, as a `Trainer` sees it.

    Attributes:
        batch: a function from a step's number, counted from 0 and less than `steps`, to its random minibatch. That is
            a pair of rows and their weights. The rows are a named tuple with standardised `contexts`, the played
            `arms`, and `rewards` in their own units. `loss` takes such a pair, so a trainer may change either.
        size: n, the number of rows that the loss is a mean over, after their weights and any discount.
        step: the number of gradient steps before this training.
    """

    batch: Callable[[Array], Any]
    size: Array
    step: Array


class Trainer(Settings):
    """The base of a way to train a network. Its fields are settings, and the agent keeps its state.

    The agent undoes a training that ends non-finite or multiplies the loss by 100. It plays a Polyak average of what
    `run` returns, and moves the last layer between trainings, unless its `tuning` switches those off.
    """

    def init(self, key: Array, theta: Any) -> Any:
        """Returns the state before any training, as a pytree of arrays and keys."""
        return None

    def run(self, state: Any, theta: Any, loss: Objective, data: Data, steps: Array | int) -> tuple[Any, Any]:
        """Returns the next θ and the next state, in the shapes that they came in.

        Args:
            state: from `init`, or from the last training.
            theta: the weights that are trained, as the last training left them.
            loss: a function of θ and `data.batch(i)`. It estimates the summed loss plus the penalty, over `data.size`.
            data: the rows.
            steps: how many gradient steps to take. It may be traced, so loop with `jax.lax.fori_loop`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run.")


class Optimizer(Trainer):
    """Steps of an optax optimiser, which `build` makes from a learning rate or from a schedule's."""

    build: Callable[[Any], optax.GradientTransformation] = static()
    learning_rate: Any

    def init(self, key: Array, theta: Any) -> Any:
        state = self._at(jnp.int32(0), theta).init(theta)
        if callable(self.learning_rate) and optax.tree.get_all_with_path(state, "hyperparams"):
            raise ValueError(
                "optax.inject_hyperparams would keep the schedule's first rate for good. "
                "Leave it out, or give it the schedule inside `optimizer`."
            )
        return state

    def run(self, state: Any, theta: Any, loss: Objective, data: Data, steps: Array | int) -> tuple[Any, Any]:
        def slope_at(theta: Any, index: Array) -> tuple[Any, dict[str, Any]]:
            value, slope = jax.value_and_grad(loss)(theta, batch := data.batch(index))
            return slope, {"value": value, "grad": slope, "value_fn": lambda x: loss(x, batch)}

        return descend(lambda index: self._at(data.step + index, theta), state, theta, slope_at, steps)[:2]

    def rate_at(self, step: Array) -> Any:
        """Returns the learning rate after so many gradient steps."""
        return self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate

    def _at(self, step: Array, theta: Any) -> optax.GradientTransformationExtraArgs:
        return built(self.build, jnp.asarray(self.rate_at(step), jax.tree.leaves(theta)[0].dtype))


def descend(
    optimizer_at: Callable[[Array], Any],
    state: Any,
    theta: Any,
    slope_at: Callable[[Any, Array], tuple[Any, dict[str, Any]]],
    steps: Array | int,
) -> tuple[Any, Any, Array]:
    """Takes gradient steps, and returns θ, the optimiser's state and the sum of the steps' losses.

    `slope_at(theta, index)` gives a step's gradient, and optax's extra arguments, of which "value" is the loss.
    """

    def step(index: Array, carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
        (theta, state, total), index = carry, jnp.asarray(index, jnp.int32)
        slope, extras = slope_at(theta, index)
        try:
            updates, state = optimizer_at(index).update(slope, state, theta, **extras)
        except TypeError as error:
            if "missing" not in str(error):
                raise
            given = ", ".join(["the gradient", *extras])
            raise ValueError(
                f"This agent gives its optimiser {given}, but that needs more ({error}). Use one such as optax.adam."
            ) from error
        return optax.apply_updates(theta, updates), state, total + extras.get("value", 0)

    return fori_loop(steps, step, (theta, state, jnp.zeros((), jax.tree.leaves(theta)[0].dtype)))


def built(optimizer: Callable[[Any], Any], learning_rate: Any) -> optax.GradientTransformationExtraArgs:
    """Calls the setting `optimizer` with a learning rate, which may be traced."""
    try:
        return optax.with_extra_args_support(optimizer(learning_rate))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise ValueError(
            "optimizer is called with a traced learning rate, but it needs a plain number. If it builds a schedule, "
            "pass that as learning_rate=optax.warmup_cosine_decay_schedule(0, 0.006, ...) instead."
        ) from error
