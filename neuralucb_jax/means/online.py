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
from neuralucb_jax.means.base import Rows
from neuralucb_jax.means.training import Fit, Objective, on_minibatches


@saved_as(optimizer="optimizer", offset="offset", steps="steps", noise="noise")
class OnlineState(struct.PyTreeNode):
    """What one training hands on to the next."""

    optimizer: Any
    offset: Any  # the optimiser's last iterate less θ, so that a θ which the user replaces is where training goes on
    steps: Array
    noise: Array  # a running estimate of the variance that θ leaves unexplained


@dataclasses.dataclass(frozen=True)
class OnlineTrainer:
    """Descends the mean loss + cλ‖weights‖²/(2n), and keeps θ as a Polyak average of the iterates."""

    restarts: ClassVar[bool] = False

    optimizer: Callable[[Any], optax.GradientTransformation]
    learning_rate: Any
    num_steps: int
    batch_size: int
    train_every: int

    def init(self, params: Any, dtype: Any) -> OnlineState:
        optimizer = self.optimizer(self.learning_rate).init(params)
        return OnlineState(optimizer, optax.tree.zeros_like(params), *jnp.zeros(2, dtype))

    def fit(self, key: Array, objective: Objective, params: Any, state: OnlineState, num_steps: Any) -> Fit:
        num_steps = self.num_steps if num_steps is None else num_steps
        optimizer, (penalty, kept) = self.optimizer(self.learning_rate), self._shrinkage(objective, state.noise)
        is_newest = jnp.arange(self.batch_size) < int(self.batch_size * tuning.NEWEST_SHARE)
        reach = jnp.where(is_newest, jnp.minimum(objective.stored, tuning.NEWEST_ROWS), objective.stored)
        penalise = optax.add_decayed_weights(penalty, mask=jax.tree.map(lambda p: p.ndim > 1, params))

        def step(carry: tuple[Any, Any], rows: Rows) -> tuple[Any, Any]:
            iterate, optimizer_state = carry
            slope = jax.grad(lambda p: jnp.mean(objective.losses(p, rows)))(iterate)
            slope = penalise.update(slope, penalise.init(iterate), iterate)[0]
            updates, optimizer_state = optimizer.update(slope, optimizer_state, iterate)
            iterate = optax.apply_updates(iterate, updates)
            return jax.tree.map(lambda p: kept * p if p.ndim > 1 else p, iterate), optimizer_state

        start = optax.tree.add(params, state.offset), state.optimizer
        iterate, optimizer_state = on_minibatches(key, objective, num_steps, reach, step, start)
        # The average reaches no further back than the steps that were taken on rows which are still remembered.
        memory = jnp.minimum(state.steps, objective.weight * self.num_steps / self.train_every)
        average = optax.incremental_update(iterate, params, num_steps / (num_steps + tuning.AVERAGED_SHARE * memory))
        roots = objective.sample_losses(params) ** (1 / tuning.NOISE_ROOT)
        variance = tuning.NOISE_FACTOR * jnp.mean(roots) ** tuning.NOISE_ROOT
        noise = state.noise + (variance - state.noise) / tuning.NOISE_TRAININGS
        new = OnlineState(optimizer_state, optax.tree.sub(iterate, average), state.steps + num_steps, noise)
        return Fit(average, new, iterate)

    def _shrinkage(self, objective: Objective, noise: Array) -> tuple[Array, Array]:
        """Returns the penalty on the weights, and the share of them that each step's decay keeps.

        If the rewards are open-ended, what the network cannot explain is taken for noise, and sets both.
        """
        n, defaults, noise = objective.weight, objective.loss.defaults, jnp.minimum(noise, 1)
        penalty = defaults.penalty * objective.regularization
        penalty += jnp.where(objective.is_open_ended, tuning.NOISE_PENALTY * noise, 0)
        decay = defaults.decay * jnp.where(objective.is_open_ended, tuning.NOISE_DECAY * noise, 1)
        fading = jnp.sqrt(tuning.DECAY_ROWS / (n + tuning.DECAY_OFFSET))
        return penalty / n, jnp.maximum(1 - self.learning_rate * decay * fading, 0)
