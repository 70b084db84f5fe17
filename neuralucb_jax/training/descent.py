"""A training that goes on from where the last one ended, under a penalty and with a Polyak average of its iterates."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.protocols import returned
from neuralucb_jax.training.replay import Replay
from neuralucb_jax.training.trainers import Data, Objective, Trainer


@saved_as(trainer="optimizer", offset="offset", anchor="anchor", steps="steps", fisher="fisher", evidence="evidence")
class Descent(struct.PyTreeNode):
    """What one training hands on to the next."""

    trainer: Any  # the trainer's own state
    offset: Any  # its last iterate less θ, so that a θ which the user replaces is where training goes on
    anchor: Any  # toward which the penalty pulls
    steps: Array
    fisher: Any  # for each weight, the mean curvature of the loss over the rows of a long log
    evidence: Array  # how many rows the anchor stands for. It is 0 unless a log has been too long for the buffer

    @classmethod
    def create(cls, trainer: Trainer, key: Array, theta: Any, anchor: Any) -> Self:
        """Returns the state before any step."""
        zeros, dtype = optax.tree.zeros_like(theta), jax.tree.leaves(theta)[0].dtype
        own = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), trainer.init(key, theta))
        return cls(own, zeros, anchor, jnp.int32(0), zeros, jnp.zeros((), dtype))

    def penalties(self, penalty: Array, stiffness: Any, num_rows: Any) -> Any:
        """Returns each weight's penalty beside the mean loss of so many rows."""
        return jax.tree.map(lambda fisher: (penalty + stiffness * self.evidence * fisher) / num_rows, self.fisher)

    def run(
        self,
        trainer: Trainer,
        theta: Any,
        moved: Any,
        loss: Objective,
        penalties: Any,
        data: Data,
        num_steps: Any,
        averaged_steps: Any,
    ) -> tuple[Any, Self, Array]:
        """Returns θ and the state after `num_steps`, and whether the loss diverged. The state may be non-finite.

        Args:
            trainer: what takes the steps.
            theta: θ. Whatever the trainer leaves alone keeps this value, bit for bit.
            moved: θ after any Kalman steps, which is where the training starts.
            loss: the mean loss of a θ on a minibatch.
            penalties: for each weight, the c with which c(θ − anchor)²/2 is added to that.
            data: the minibatches.
            num_steps: a whole number, which may be traced.
            averaged_steps: the length of the Polyak average.
        """

        def objective(theta: Any, batch: Any) -> Array:
            squares = jax.tree.map(lambda c, x, anchor: c / 2 * jnp.square(x - anchor), penalties, theta, self.anchor)
            return loss(theta, batch) + optax.tree.sum(squares)

        start, first = optax.tree.add(moved, self.offset), data.batch(jnp.int32(0))
        result = trainer.run(self.trainer, start, objective, data, num_steps)
        advice = " Return both, in that order. The state must be like that of `init`, which by default is None."
        iterate, own = returned(trainer, "run", "(theta, state)", result, (start, self.trainer), advice)
        average = optax.incremental_update(iterate, moved, num_steps / jnp.maximum(num_steps + averaged_steps, 1))
        offset = jax.tree.map(
            lambda a, b, old, new: jnp.where(a == b, old, b - new), start, iterate, self.offset, average
        )
        average = jax.tree.map(lambda a, b, old, new: jnp.where(a == b, old, new), start, iterate, theta, average)
        self = self.replace(trainer=own, offset=offset, steps=jnp.minimum(self.steps, 2**30) + num_steps)
        return average, self, has_diverged(loss(start, first), loss(iterate, first))

    def with_rows(self, theta: Any, count: Any, replay: Replay, rate: Any, penalty: Array) -> Self:
        """Adds new rows to a long log's evidence, and moves the anchor by their share of what the buffer moves θ.

        The evidence is older than the recent rows, so a discount `rate` leaves only so much. Too little counts as none.
        """
        evidence = self.evidence + count * replay.mean_weight * (self.evidence > 0)
        share = jnp.minimum(count / replay.num_rows(rate), 1)
        if discount.fades(rate):
            evidence = jnp.minimum(evidence, replay.mean_weight * discount.weight(rate, replay.recent) / (1 - rate))

        def moved(anchor: Array, theta: Array, fisher: Array) -> Array:
            return anchor + share * (theta - anchor) * evidence * fisher / (evidence * fisher + penalty)

        anchor = jax.tree.map(moved, self.anchor, theta, self.fisher)
        return self.replace(
            anchor=anchor, evidence=jnp.where(evidence < replay.recent * replay.mean_weight, 0, evidence)
        )


def has_diverged(before: Array, after: Array) -> Array:
    """Judges a training by the mean loss of the same rows before and after it."""
    return ~(after <= sizes.DIVERGENCE * (1 + jnp.abs(before))) | jnp.isinf(after)
