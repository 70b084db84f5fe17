"""The default training: a few minibatch steps from where the last training ended."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from neuralucb_jax._core import tuning
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.means import optimizers
from neuralucb_jax.means.normalizer import Restraint
from neuralucb_jax.means.training import Fit, Minibatch, Objective, hashed, on_minibatches


@saved_as(optimizer="optimizer", offset="offset", anchor="anchor", steps="steps", count="count", newest="newest")
class OnlineState(struct.PyTreeNode):
    """What one training hands on to the next."""

    optimizer: Any
    offset: Any  # the optimiser's last iterate less θ, so that a θ which the user replaces is where training goes on
    anchor: Any  # toward which the penalty and the decay pull: a pretrained θ, or else 0
    steps: Array
    count: Array  # the replay buffer's, at the last training
    newest: Array  # how many rows came in the last time that any did


@dataclasses.dataclass(frozen=True)
class OnlineTrainer:
    """Descends the mean loss under a `Restraint`, and keeps θ as a Polyak average of the iterates."""

    restarts: ClassVar[bool] = False

    optimizer: Callable[[Any], optax.GradientTransformation]
    learning_rate: Any
    num_steps: int
    batch_size: int
    train_every: int

    def init(self, params: Any, dtype: Any, is_pretrained: bool) -> OnlineState:
        steps = jnp.zeros((), dtype)
        optimizer = optimizers.build(self.optimizer, self._rate(steps)).init(params)
        if callable(self.learning_rate) and optax.tree.get_all_with_path(optimizer, "hyperparams"):
            raise ValueError(
                "optax.inject_hyperparams would keep the schedule's first rate for good. "
                "Leave it out, or give it the schedule inside `optimizer`."
            )
        zeros = optax.tree.zeros_like(params)
        return OnlineState(optimizer, zeros, params if is_pretrained else zeros, steps, jnp.int32(0), jnp.int32(0))

    def rescaled(self, state: OnlineState, rescale: Callable[[Any], Any]) -> OnlineState:
        return state.replace(offset=rescale(state.offset), anchor=rescale(state.anchor))

    def penalty(self, restraint: Restraint, regularization: Array) -> Any:
        return restraint.penalty

    def fit(self, key: Array, objective: Objective, params: Any, state: OnlineState, num_steps: Any) -> Fit:
        num_steps, n = self.num_steps if num_steps is None else num_steps, objective.weight
        restraint = objective.restraint(objective.regularization, n)
        # The decay slows down with the steps. Otherwise it would outrun them, and hold a slow-starting network flat.
        decay = restraint.decay / restraint.slowdown * jnp.sqrt(tuning.DECAY_ROWS / (n + tuning.DECAY_OFFSET))
        added = objective.replay.added_since(state.count)
        newest = jnp.where(added > 0, added, state.newest)
        is_newest = jnp.arange(self.batch_size) < int(self.batch_size * tuning.NEWEST_SHARE)
        reach = jnp.where(is_newest, jnp.clip(newest, tuning.NEWEST_ROWS, objective.stored), objective.stored)

        def penalty(params: Any) -> Array:
            return restraint.penalty / n * optax.tree.norm(optax.tree.sub(params, state.anchor), squared=True) / 2

        def step(carry: tuple[Any, Any, Array], batch: Minibatch) -> tuple[Any, Any, Array]:
            def loss(params: Any) -> Array:
                return jnp.mean(objective.losses(params, batch)) + penalty(params)

            iterate, optimizer_state, steps = carry
            value, slope = optax.tree.add(objective.slope(iterate, batch), jax.value_and_grad(penalty)(iterate))
            optimizer = optimizers.build(self.optimizer, rate := self._rate(steps))
            extras = {"value": value, "grad": slope, "value_fn": loss}
            updates, optimizer_state = optimizers.update(optimizer, slope, optimizer_state, iterate, **extras)
            iterate = optax.apply_updates(iterate, optax.tree.scale(1 / restraint.slowdown, updates))
            iterate = jax.tree.map(functools.partial(_decayed, rate, decay), iterate, state.anchor, updates)
            return iterate, optimizer_state, steps + 1

        start = optax.tree.add(params, state.offset)
        carry = start, state.optimizer, state.steps
        iterate, optimizer_state, _ = on_minibatches(hashed, key, objective, num_steps, reach, step, carry)
        # The average reaches no further back than the steps that were taken on rows which are still remembered.
        memory = jnp.minimum(state.steps, n * self.num_steps / self.train_every)
        length = tuning.AVERAGED_SHARE * restraint.averaging * memory
        average = optax.incremental_update(iterate, params, num_steps / (num_steps + length))
        # What the optimiser leaves alone stays the same bit for bit.
        average = jax.tree.map(lambda a, b, old, new: jnp.where(a == b, old, new), start, iterate, params, average)
        offset = optax.tree.sub(iterate, average)
        new = OnlineState(
            optimizer_state, offset, state.anchor, state.steps + num_steps, objective.replay.count, newest
        )
        return Fit(average, new, iterate)

    def _rate(self, steps: Array) -> Any:
        if not callable(self.learning_rate):
            return self.learning_rate
        return jnp.asarray(self.learning_rate(steps.astype(jnp.int32)), steps.dtype)


def _decayed(rate: Any, decay: Array, weights: Array, anchor: Array, update: Array) -> Array:
    """Shrinks a kernel no faster than the optimiser moves it, so that its masks and schedules hold here too."""
    if weights.ndim < 2:
        return weights
    pace = jnp.minimum(rate, tuning.DECAY_PACE * jnp.max(jnp.abs(update), initial=0))
    return jnp.where(update == 0, weights, weights - jnp.minimum(pace * decay, 1) * (weights - anchor))
