"""A few steps of an optax optimiser, from where the last training ended."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.loops import fori_loop
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.training import optimizers
from neuralucb_jax.training.replay import Replay


@saved_as(optimizer="optimizer", offset="offset", anchor="anchor", steps="steps", fisher="fisher", evidence="evidence")
class DescentState(struct.PyTreeNode):
    """What one training hands on to the next."""

    optimizer: Any
    offset: Any  # the optimiser's last iterate less θ, so that a θ which the user replaces is where training goes on
    anchor: Any  # toward which the penalty pulls
    steps: Array
    fisher: Any  # for each weight, the mean curvature of the loss over the rows of a long log
    evidence: Array  # how many rows the anchor stands for. It is 0 unless a log has been too long for the buffer

    def penalties(self, penalty: Array, stiffness: Any, num_rows: Any) -> Any:
        """Returns each weight's penalty beside the mean loss of so many rows."""
        return jax.tree.map(lambda fisher: (penalty + stiffness * self.evidence * fisher) / num_rows, self.fisher)

    def with_rows(self, theta: Any, count: Any, replay: Replay, rate: Any, penalty: Array) -> Self:
        """Adds new rows to a long log's evidence, and moves the anchor by their share of what the buffer moves θ.

        The evidence is older than the recent rows, so a discount `rate` leaves only so much. Too little counts as none.
        """
        evidence, share = self.evidence + count * (self.evidence > 0), jnp.minimum(count / replay.num_rows(rate), 1)
        if discount.fades(rate):
            evidence = jnp.minimum(evidence, discount.weight(rate, replay.recent) / (1 - rate))

        def moved(anchor: Array, theta: Array, fisher: Array) -> Array:
            return anchor + share * (theta - anchor) * evidence * fisher / (evidence * fisher + penalty)

        anchor = jax.tree.map(moved, self.anchor, theta, self.fisher)
        return self.replace(anchor=anchor, evidence=jnp.where(evidence < replay.recent, 0, evidence))


class Descent(NamedTuple):
    """Descends a penalised loss, and keeps θ as a Polyak average of the iterates."""

    optimizer: Callable[[Any], optax.GradientTransformation]
    learning_rate: Any  # a number or a schedule

    def init(self, theta: Any, anchor: Any) -> DescentState:
        """Returns the state before any step."""
        optimizer = self._at(jnp.int32(0), theta).init(theta)
        if callable(self.learning_rate) and optax.tree.get_all_with_path(optimizer, "hyperparams"):
            raise ValueError(
                "optax.inject_hyperparams would keep the schedule's first rate for good. "
                "Leave it out, or give it the schedule inside `optimizer`."
            )
        zeros, dtype = optax.tree.zeros_like(theta), jax.tree.leaves(theta)[0].dtype
        return DescentState(optimizer, zeros, anchor, jnp.int32(0), zeros, jnp.zeros((), dtype))

    def run(
        self,
        state: DescentState,
        theta: Any,
        moved: Any,
        loss: Callable[[Any, Array], Array],
        penalty: Any,
        num_steps: Any,
        averaged_steps: Any,
    ) -> tuple[Any, DescentState, Array]:
        """Returns θ and the state after `num_steps`, and whether the loss diverged. The state may be non-finite.

        Args:
            state: from the last training.
            theta: θ. Whatever the optimiser leaves alone keeps this value, bit for bit.
            moved: θ after any Kalman steps, which is where the training starts.
            loss: the mean loss of a θ on the minibatch with this index.
            penalty: for each weight, the c with which c(θ − anchor)²/2 is added to that.
            num_steps: a whole number, which may be traced.
            averaged_steps: the length of the Polyak average.
        """

        def force(theta: Any) -> Any:
            return optax.tree.mul(penalty, optax.tree.sub(theta, state.anchor))

        def pull(theta: Any) -> Array:
            return optax.tree.sum(optax.tree.mul(force(theta), optax.tree.sub(theta, state.anchor))) / 2

        def step(index: Array, carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
            iterate, optimizer_state, first = carry
            plain, slope = jax.value_and_grad(loss)(iterate, index)
            slope = optax.tree.add(slope, force(iterate))
            extras = {"value": plain + pull(iterate), "grad": slope, "value_fn": lambda x: loss(x, index) + pull(x)}
            optimizer = self._at(state.steps + jnp.asarray(index, jnp.int32), theta)
            updates, optimizer_state = optimizers.update(optimizer, slope, optimizer_state, iterate, **extras)
            return optax.apply_updates(iterate, updates), optimizer_state, jnp.where(index == 0, plain, first)

        start = optax.tree.add(moved, state.offset)
        zero = jnp.zeros_like(state.evidence)
        iterate, optimizer_state, before = fori_loop(num_steps, step, (start, state.optimizer, zero))
        after = loss(iterate, jnp.int32(0))
        diverged = ~(after <= sizes.DIVERGENCE * (1 + before)) | jnp.isinf(after)
        average = optax.incremental_update(iterate, moved, num_steps / jnp.maximum(num_steps + averaged_steps, 1))
        offset = jax.tree.map(
            lambda a, b, old, new: jnp.where(a == b, old, b - new), start, iterate, state.offset, average
        )
        average = jax.tree.map(lambda a, b, old, new: jnp.where(a == b, old, new), start, iterate, theta, average)
        steps = jnp.minimum(state.steps, 2**30) + num_steps
        return average, state.replace(optimizer=optimizer_state, offset=offset, steps=steps), diverged

    def _at(self, steps: Array, theta: Any) -> optax.GradientTransformationExtraArgs:
        rate = self.learning_rate(steps) if callable(self.learning_rate) else self.learning_rate
        return optimizers.build(self.optimizer, jnp.asarray(rate, jax.tree.leaves(theta)[0].dtype))
