"""What the ways of training a network share: their protocol, their view of the data, and the loop over minibatches."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.loops import fori_loop
from neuralucb_jax._core.trees import take
from neuralucb_jax.means.base import Rows
from neuralucb_jax.means.losses import Loss
from neuralucb_jax.means.normalizer import Restraint
from neuralucb_jax.means.replay import Replay, uniform_hash
from neuralucb_jax.means.statistics import spread_over
from neuralucb_jax.networks.model import Model


class Minibatch(NamedTuple):
    """Standardised rows, each with its importance weight."""

    rows: Rows
    weights: Array


class Objective(NamedTuple):
    """The loss on the replay buffer, as the network sees it."""

    model: Model
    params: Any  # all of the network's variables, of which a trainer replaces θ
    loss: Loss
    replay: Replay
    discount: AnyDiscount
    standardise: Callable[[Rows], Rows]
    offset: Array | float  # added to the outputs
    regularization: Array  # λ
    num_observations: Array
    restraint: Callable[[Array, Array], Restraint]  # given λ and n
    resampling: Callable[[Array], Array | float] = lambda ages: 1.0  # multiplies the weights of rows of these ages

    @property
    def stored(self) -> Array:
        """The rows in the buffer, or 1 if there are none."""
        return jnp.maximum(self.replay.stored, 1)

    @property
    def weight(self) -> Array:
        """n, the number of rows after the discount."""
        return self.discount.total(self.stored.astype(self.model.context.dtype))

    def rows(self, ages: Array) -> Minibatch:
        """Reads rows, in the shape of `ages`."""
        rows = self.standardise(self.replay.take(ages.reshape(-1)))
        rows = jax.tree.map(lambda x: x.reshape(*ages.shape, *x.shape[1:]), rows)
        weights = jnp.ones_like(rows.rewards) * self.replay.importance(ages) * self.resampling(ages)
        return Minibatch(rows, weights.astype(rows.rewards.dtype))

    def losses(self, theta: Any, batch: Minibatch) -> Array:
        """Returns each row's weighted loss."""
        params = self.model.with_theta(self.params, theta)
        outputs = self.model.predict(params, batch.rows.contexts, batch.rows.heads(self.model.num_outputs))[:, 0]
        return self._weighted(outputs, batch)

    def slope(self, theta: Any, batch: Minibatch) -> tuple[Array, Any]:
        """Returns the mean of the `losses`, and its gradient."""
        params, heads = self.model.with_theta(self.params, theta), batch.rows.heads(self.model.num_outputs)
        outputs, backward = self.model.backprop(params, batch.rows.contexts, heads)
        value, slopes = jax.value_and_grad(lambda outputs: jnp.mean(self._weighted(outputs, batch)))(outputs)
        return value, backward(slopes)

    def sample_loss(self, theta: Any) -> Array:
        """Returns the mean loss of a few rows that are spread over the buffer."""
        return jnp.mean(self.losses(theta, self.rows(spread_over(self.stored, tuning.JUDGED_ROWS))))

    def _weighted(self, outputs: Array, batch: Minibatch) -> Array:
        return batch.weights * self.loss.function(outputs + self.offset, batch.rows.rewards)


class Fit(NamedTuple):
    """The result of one training."""

    params: Any
    state: Any  # the trainer's
    last_iterate: Any  # where the optimiser ended, by which divergence is judged


class Trainer(Protocol):
    """A way to fit θ to the replay buffer. Here `params` is θ alone."""

    @property
    def restarts(self) -> bool:
        """Says whether each training starts from θ₀, so that of several in a row only the last would count."""

    @property
    def num_steps(self) -> int | None:
        """The steps in a training, or None if they depend on the round."""

    def init(self, params: Any, dtype: Any, is_pretrained: bool) -> Any:
        """Returns what one training hands on to the next, given θ₀."""

    def rescaled(self, state: Any, rescale: Callable[[Any], Any]) -> Any:
        """Applies to any changes of θ that it holds what a change of the rewards' unit does to θ."""

    def penalty(self, restraint: Restraint, regularization: Array) -> Any:
        """Returns the c with which it adds c‖θ‖²/2 to the summed loss."""

    def fit(self, key: Array, objective: Objective, params: Any, state: Any, num_steps: Any) -> Fit:
        """Trains for `num_steps`, or for its own number if that is None."""


Draw = Callable[[Array, tuple[int, int]], Array]  # uniform numbers of a shape, from the two words of a key


def hashed(words: Array, shape: tuple[int, int]) -> Array:
    """A `Draw` in one kernel. On a CPU, Threefry takes about a hundred."""
    size = math.prod(shape)
    first = (words[0] * jnp.uint32(0x9E3779B9) + words[1]) * size
    return uniform_hash(first + jnp.arange(size, dtype=jnp.uint32).reshape(shape))


def threefry(words: Array, shape: tuple[int, int]) -> Array:
    """The `Draw` of `jax.random`."""
    return jax.random.uniform(jax.random.wrap_key_data(words, impl="threefry2x32"), shape, jnp.float32)


def on_minibatches(
    draw: Draw,
    key: Array,
    objective: Objective,
    num_steps: Any,
    reach: Array,
    step: Callable[[Any, Minibatch], Any],
    start: Any,
) -> Any:
    """Feeds `step` batches whose i-th row is drawn from the newest `reach[i]`, each in proportion to its weight."""
    burst = min(sizes.STEPS_DRAWN, max(num_steps, 1)) if isinstance(num_steps, int) else sizes.STEPS_DRAWN

    def run(index: Array, carry: Any) -> Any:
        # Keys that differ by the index give independent streams, and that is cheaper than `split`.
        uniform = draw(key + jnp.uint32([0, 1]) * jnp.uint32(index), (burst, len(reach)))
        ages = objective.discount.quantile(uniform, reach)
        batches = objective.rows(jnp.clip(ages.astype(jnp.int32), 0, reach - 1))
        batches = batches._replace(weights=batches.weights / jnp.maximum(jnp.mean(batches.weights), sizes.LEAST_SCALE))
        is_even = isinstance(num_steps, int) and num_steps % burst == 0
        steps = burst if is_even else jnp.minimum(num_steps - index * burst, burst)
        return fori_loop(steps, lambda i, carry: step(carry, take(batches, i)), carry)

    return fori_loop(-(-num_steps // burst), run, start)
