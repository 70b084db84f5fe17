"""Two ways to fit θ to the replay buffer: going on from where it is, and starting again from θ₀."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax

from neuralucb_jax._core.tracing import batch_max
from neuralucb_jax.means.losses import Loss
from neuralucb_jax.means.replay import Replay, Rows, draw_ages, total_weight
from neuralucb_jax.networks.model import Model

_STEPS_DRAWN_AT_ONCE = 16
_ROWS_AT_ONCE = 256
_NEWEST_ROWS = 10  # an eighth of each batch comes from these, so that a surprise is learned from at once
_AVERAGED_SHARE = 0.04  # θ is the optimiser's mean position over about this share of the steps so far
_NOISE_PENALTY = 20.0  # added to cλ for rewards that are all noise


class Data(NamedTuple):
    """The buffer as the network sees it."""

    model: Model
    loss: Loss
    replay: Replay
    num_observations: Array
    discount: Any  # None is a static 1
    standardise: Callable[[Rows], Rows]

    @property
    def stored(self) -> Array:
        """The rows in the buffer, or 1 if there are none."""
        return jnp.clip(self.num_observations, 1, self.replay.size)

    @property
    def weight(self) -> Array:
        """n, the rows' total weight."""
        return total_weight(self.stored.astype(self.model.context.dtype), self.discount)

    def rows(self, ages: Array) -> Rows:
        """Reads standardised rows, in the shape of `ages`."""
        rows = self.standardise(self.replay.take(self.num_observations, ages.reshape(-1)))
        return jax.tree.map(lambda x: x.reshape(*ages.shape, *x.shape[1:]), rows)

    def losses(self, params: Any, rows: Rows) -> Array:
        """Returns each row's loss."""
        return self.loss.function(self.model.predict(params, rows.contexts, rows.heads[:, None])[:, 0], rows.rewards)


class Descent(struct.PyTreeNode):
    """What one training hands on to the next."""

    optimizer: Any
    lead: Any  # the optimiser's position less θ, so that a θ which the user replaces is where training goes on
    steps: Array
    noise: Array  # a running estimate of the variance that θ leaves unexplained

    @classmethod
    def create(cls, optimizer: optax.GradientTransformation, params: Any, dtype: Any) -> "Descent":
        """Returns the state before any step."""
        return cls(optimizer.init(params), jax.tree.map(jnp.zeros_like, params), *jnp.zeros(2, dtype))

    def position(self, params: Any) -> Any:
        """Returns where the optimiser stands, given θ."""
        return optax.tree.add(params, self.lead)

    def noting(self, losses: Array) -> "Descent":
        """Updates the noise from some rows' squared losses. The low power keeps a few large misses from counting."""
        variance = 4.38 * jnp.mean(losses**0.25) ** 4  # the factor is right for normal noise
        return self.replace(noise=self.noise + (variance - self.noise) / 8)


class Plan(NamedTuple):
    """How to train."""

    optimizer: optax.GradientTransformation
    learning_rate: Any
    regularization: Array  # the penalty's strength: λ, or the paper's mλ
    num_steps: Any
    batch_size: int | None


def descend(
    key: Array, data: Data, plan: Plan, params: Any, descent: Descent, longest_memory: Array, is_open_ended: Array
) -> tuple[Any, Descent]:
    """Takes minibatch steps on the mean loss + cλ‖weights‖²/(2n), and moves θ part of the way to where they end.

    `longest_memory` bounds, in steps, how far back θ's average reaches. If the rewards are open-ended, what the network
    cannot explain is taken for noise, and sets the penalty and the decay.
    """
    n, size = data.weight, plan.batch_size or 1
    noise = jnp.minimum(descent.noise, 1)
    penalty = (data.loss.penalty * plan.regularization + jnp.where(is_open_ended, _NOISE_PENALTY * noise, 0)) / n
    decay = data.loss.decay * jnp.where(is_open_ended, 2 * noise, 1)
    # The decay fades as 1/√n, and has its nominal strength near 1,000 rows.
    kept = jnp.maximum(1 - plan.learning_rate * decay * jnp.sqrt(1000 / (n + 100)), 0)
    reach = jnp.where(jnp.arange(size) < size // 8, jnp.minimum(data.stored, _NEWEST_ROWS), data.stored)

    def step(carry: tuple[Any, Any], rows: Rows) -> tuple[Any, Any]:
        position, optimizer = carry
        slope = jax.grad(lambda p: jnp.mean(data.losses(p, rows)))(position)
        slope = jax.tree.map(lambda g, p: g + penalty * p if p.ndim > 1 else g, slope, position)
        updates, optimizer = plan.optimizer.update(slope, optimizer, position)
        position = jax.tree.map(lambda p: kept * p if p.ndim > 1 else p, optax.apply_updates(position, updates))
        return position, optimizer

    start = descent.position(params), descent.optimizer
    position, optimizer = _on_minibatches(key, data, plan, reach, step, start)
    share = plan.num_steps / (plan.num_steps + _AVERAGED_SHARE * jnp.minimum(descent.steps, longest_memory))
    params = optax.incremental_update(position, params, share)
    return params, Descent(optimizer, optax.tree.sub(position, params), descent.steps + plan.num_steps, descent.noise)


def descend_from_start(key: Array, data: Data, plan: Plan, initial: Any, scale: Array | float) -> Any:
    """Takes steps from θ₀ on `scale` · (Σ loss + mλ‖θ − θ₀‖²/2), over all rows unless the plan has a batch size."""

    def step(carry: tuple[Any, Any], slope: Any) -> tuple[Any, Any]:
        params, optimizer = carry
        slope = jax.tree.map(lambda g, p, p0: scale * (g + plan.regularization * (p - p0)), slope, params, initial)
        updates, optimizer = plan.optimizer.update(slope, optimizer, params)
        return optax.apply_updates(params, updates), optimizer

    def sampled(carry: tuple[Any, Any], rows: Rows) -> tuple[Any, Any]:
        return step(carry, jax.grad(lambda p: data.weight * jnp.mean(data.losses(p, rows)))(carry[0]))

    start = initial, plan.optimizer.init(initial)
    if plan.batch_size:
        return _on_minibatches(key, data, plan, jnp.full(plan.batch_size, data.stored), sampled, start)[0]
    slope = _full_slope(data)
    return lax.fori_loop(0, plan.num_steps, lambda _, carry: step(carry, slope(carry[0])), start)[0]


def _on_minibatches(key: Array, data: Data, plan: Plan, reach: Array, step: Callable[..., Any], start: Any) -> Any:
    """Feeds `step` batches whose i-th row is drawn from the newest `reach[i]`. Several are drawn at once."""
    burst = _STEPS_DRAWN_AT_ONCE
    if isinstance(plan.num_steps, int):
        burst = min(burst, max(plan.num_steps, 1))

    def run(index: Array, carry: Any) -> Any:
        # A cipher's neighbouring keys are unrelated, and counting is cheaper than splitting.
        own_key = jax.random.wrap_key_data(key + jnp.uint32([0, 1]) * jnp.uint32(index), impl="threefry2x32")
        uniform = jax.random.uniform(own_key, (burst, len(reach)), jnp.float32)
        batches = data.rows(draw_ages(uniform, reach, data.discount))
        steps = jnp.minimum(plan.num_steps - index * burst, burst)
        return lax.fori_loop(0, steps, lambda i, carry: step(carry, jax.tree.map(lambda x: x[i], batches)), carry)

    return lax.fori_loop(0, -(-plan.num_steps // burst), run, start)


def _full_slope(data: Data) -> Callable[[Any], Any]:
    """Returns the summed loss's gradient as a function of θ. Its cost follows the rows stored."""
    size = min(_ROWS_AT_ONCE, data.replay.size)
    num_pieces = batch_max(-(-data.stored // size))

    def slope(params: Any) -> Any:
        def add(piece: Array, total: Any) -> Any:
            ages = piece * size + jnp.arange(size)
            weights = jnp.where(ages < data.stored, 1 if data.discount is None else data.discount**ages, 0)
            rows = data.rows(ages)
            return optax.tree.add(total, jax.grad(lambda p: jnp.sum(weights * data.losses(p, rows)))(params))

        return lax.fori_loop(0, num_pieces, add, optax.tree.zeros_like(params))

    return slope
