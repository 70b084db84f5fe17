"""The default training: a few minibatch steps from where the last training ended."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from neuralucb_jax._core import tuning
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.means.training import Fit, Minibatch, Objective, on_minibatches


@saved_as(optimizer="optimizer", offset="offset", steps="steps", count="count", newest="newest")
class OnlineState(struct.PyTreeNode):
    """What one training hands on to the next."""

    optimizer: Any
    offset: Any  # the optimiser's last iterate less θ, so that a θ which the user replaces is where training goes on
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

    def init(self, params: Any, dtype: Any) -> OnlineState:
        optimizer = self.optimizer(self.learning_rate).init(params)
        return OnlineState(optimizer, optax.tree.zeros_like(params), jnp.zeros((), dtype), jnp.int32(0), jnp.int32(0))

    def rescaled(self, state: OnlineState, rescale: Callable[[Any], Any]) -> OnlineState:
        return state.replace(offset=rescale(state.offset))

    def fit(self, key: Array, objective: Objective, params: Any, state: OnlineState, num_steps: Any) -> Fit:
        num_steps, n = self.num_steps if num_steps is None else num_steps, objective.weight
        optimizer, restraint = self.optimizer(self.learning_rate), objective.restraint(objective.regularization, n)
        decay = restraint.decay * jnp.sqrt(tuning.DECAY_ROWS / (n + tuning.DECAY_OFFSET))
        kept = jnp.maximum(1 - self.learning_rate * decay, 0)
        added = objective.replay.added_since(state.count)
        newest = jnp.where(added > 0, added, state.newest)
        is_newest = jnp.arange(self.batch_size) < int(self.batch_size * tuning.NEWEST_SHARE)
        reach = jnp.where(is_newest, jnp.clip(newest, tuning.NEWEST_ROWS, objective.stored), objective.stored)

        def step(carry: tuple[Any, Any], batch: Minibatch) -> tuple[Any, Any]:
            iterate, optimizer_state = carry
            slope = jax.grad(lambda p: jnp.mean(objective.losses(p, batch)))(iterate)
            slope = optax.tree.add_scale(slope, restraint.penalty / n, iterate)
            updates, optimizer_state = optimizer.update(slope, optimizer_state, iterate)
            iterate = optax.apply_updates(iterate, optax.tree.scale(1 / restraint.slowdown, updates))
            return jax.tree.map(lambda p: kept * p if p.ndim > 1 else p, iterate), optimizer_state

        start = optax.tree.add(params, state.offset), state.optimizer
        iterate, optimizer_state = on_minibatches(key, objective, num_steps, reach, step, start)
        # The average reaches no further back than the steps that were taken on rows which are still remembered.
        memory = jnp.minimum(state.steps, n * self.num_steps / self.train_every)
        length = tuning.AVERAGED_SHARE * restraint.averaging * memory
        average = optax.incremental_update(iterate, params, num_steps / (num_steps + length))
        offset = optax.tree.sub(iterate, average)
        new = OnlineState(optimizer_state, offset, state.steps + num_steps, objective.replay.count, newest)
        return Fit(average, new, iterate)
