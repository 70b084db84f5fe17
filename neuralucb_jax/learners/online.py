"""The default's recipe: a few gradient steps from the last θ, under a penalty and a γ that follow the errors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.packing import Packed
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax._core.trees import all_finite, take, tree_where
from neuralucb_jax.learners import ids
from neuralucb_jax.learners.base import Due
from neuralucb_jax.learners.neural import Neural, NeuralState, Recipe
from neuralucb_jax.learners.state import State
from neuralucb_jax.networks.model import Model
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.training.calibration import Errors
from neuralucb_jax.training.descent import Descent
from neuralucb_jax.training.replay import Rows, uniform_hash
from neuralucb_jax.training.trainers import Data, Trainer
from neuralucb_jax.training.tuning import Tuning


@saved_as(errors="errors", correction="correction", ids="embeddings", flags="flags", level="level", unfitted="unfitted")
class AdaptiveState(NeuralState):
    """A part that a learner has no use for is None."""

    errors: Any  # if it calibrates
    correction: Any  # [heads, n], the Kalman steps since the last training
    ids: Any  # if its network embeds categories
    flags: Any  # if it calibrates, and Z leaves out the weights of the context's numbers
    level: Any  # that all arms share, if it calibrates
    unfitted: Array  # the rows since the last refit


OnlineState = State[AdaptiveState]
OnlineLearner = Neural[AdaptiveState]


class Turn(NamedTuple):
    """One run of the trainer."""

    is_due: Array  # otherwise it changes nothing
    num_steps: Any  # if it is traced, then up to `train_steps`
    batch_size: int
    rows_per_step: Any  # the new rows that each step stands for


class Online(Recipe[AdaptiveState]):
    """`NeuralUCB` documents its settings."""

    trainer: Trainer
    tuning: Tuning
    radius: ConfidenceRadius | None
    calibrates: bool = static()
    train_steps: int = static()
    batch_size: int = static()

    def gamma(self, learner: OnlineLearner, state: OnlineState) -> Array:
        own, scale, z, heads = state.learner, state.learner.scales.rewards, state.covariance, learner.network.num_heads
        if self.radius or not self.calibrates:
            return scale.unit * (self.radius(z.log_det, z.regularization) if self.radius else 1)
        gamma = self.calibrated(learner, state, self.deviation(own.errors, heads))
        return gamma * scale.spread if learner.loss.has_units else gamma

    def calibrated(self, learner: OnlineLearner, state: OnlineState, deviation: Any) -> Array:
        """Returns γ in standard units, for a model whose usual one is `deviation`."""
        own, heads = state.learner, learner.network.num_heads
        count = state.num_observations * own.replay.mean_weight
        return self.tuning.calibration.gamma(own.errors, deviation, own.scales.rewards.constancy, count, heads)

    def deviation(self, errors: Errors, num_heads: int) -> Any:
        """Returns the network's usual γ."""
        return self.tuning.calibration.deviation(errors, num_heads)

    def penalty(self, learner: OnlineLearner, state: OnlineState) -> Array:
        """A logit moves by 1/spread for each standard unit of the reward, so less holds it back."""
        own, regularization = state.learner, state.covariance.regularization
        if not self.calibrates:
            return regularization
        variances = own.scales.columns[2] if learner.normalize else jnp.ones(state.row.size, state.gamma.dtype)
        fan_in = max(math.prod(x.shape[:-1]) for x in jax.tree.leaves(state.params))
        seen = min(fan_in / max(len(variances), 1), 1)  # a unit of a convolution sees only some of the columns
        energy, n = 1 + seen * jnp.sum(variances) + len(state.row.categories), own.replay.total_weight(learner.discount)
        c = self.tuning.calibration.penalty_on(own.errors, regularization, n, energy)
        return c if learner.loss.has_units else c * own.scales.rewards.spread

    def init(self, key: Array, model: Model, theta: Any, is_pretrained: bool) -> Packed:
        (leaves, structure), (per_head, shared, _) = jax.tree.flatten(theta), model.last_layer
        shrunk = [(index not in per_head + shared) * self.tuning.anchoring * x for index, x in enumerate(leaves)]
        anchor = theta if is_pretrained else jax.tree.unflatten(structure, shrunk)
        return Packed.of(Descent.create(self.trainer, jax.random.fold_in(key, 3), theta, anchor), model.context.dtype)

    def train(self, learner: OnlineLearner, state: OnlineState, due: Due) -> OnlineState:
        """A long training is split into turns of the usual length, between which the embeddings follow.

        After a batch, d trainings become √d turns on larger minibatches, which matrix products take far more cheaply.
        """
        each = max(self.train_steps, 1)
        usual = Turn(due.times > 0, self.train_steps, self.batch_size, learner.train_every / each)

        def run(turn_at: Callable[[Array], Turn]) -> Callable[[Array, OnlineState], OnlineState]:
            return lambda index, state: self.turn(learner, state, turn_at(index))

        if (asked := due.num_steps) is not None:
            step = run(lambda index: usual._replace(num_steps=jnp.minimum(asked - index * each, each)))
            return repeat(usual.is_due * -(-asked // each), step, state)
        if due.most == 1:
            return self.turn(learner, state, usual)
        most = min(math.ceil(due.most**0.5), sizes.MOST_TRAININGS)
        size = self.batch_size * min(max(most // 2, 1), sizes.WIDEST_STEP)
        num_rows = due.times.astype(state.gamma.dtype) * usual.rows_per_step
        if due.is_nearly_most and not learner.model(state).has_tables:  # one turn of a fixed length does it all
            usual = usual._replace(num_steps=most * self.train_steps, batch_size=size, rows_per_step=num_rows / most)
            return self.turn(learner, state, usual)
        count = jnp.sum(np.arange(most, dtype=np.int32) ** 2 < due.times, dtype=jnp.int32)
        usual = usual._replace(batch_size=size, rows_per_step=num_rows / jnp.maximum(count, 1))
        return repeat(count, run(lambda _: usual), state)

    def turn(self, learner: OnlineLearner, state: OnlineState, turn: Turn) -> OnlineState:
        """Runs the trainer once, from a θ into which the Kalman steps have been folded."""
        own, model = state.learner, learner.model(state)
        theta = model.theta(state.params)
        moved = theta if own.correction is None else model.with_heads_moved(theta, own.correction)
        trained, descent, diverged = self.minimise(learner, state, model, own.trainer.tree, theta, moved, turn)
        diverged |= ~all_finite(descent := own.trainer.holding(descent))
        theta, descent = tree_where(turn.is_due & ~diverged, (trained, descent), (theta, own.trainer))
        own = own.replace(
            trainer=descent, correction=jax.tree.map(lambda x: jnp.where(turn.is_due, 0, x), own.correction)
        )
        counted = saturating_add(state.num_diverged, turn.is_due & diverged)
        new = state.replace(params=model.with_theta(state.params, theta), num_diverged=counted, learner=own)
        if model.has_tables:
            new = ids.fit_tables(learner, self.tuning.embedding, state, new)
        return tree_where(turn.is_due, learner.with_gamma(new), new)

    def minimise(
        self,
        learner: OnlineLearner,
        state: OnlineState,
        model: Any,
        descent: Descent,
        theta: Any,
        moved: Any,
        turn: Turn,
    ) -> tuple[Any, Descent, Array]:
        """Returns θ, what the next training goes on from, and whether this one diverged."""
        return self.descend(learner, state, model, descent, theta, moved, turn, lambda ages: 1.0)

    def descend(
        self,
        learner: OnlineLearner,
        state: OnlineState,
        model: Model,
        descent: Descent,
        theta: Any,
        moved: Any,
        turn: Turn,
        resample: Callable[[Array], Any],
    ) -> tuple[Any, Descent, Array]:
        """Does `minimise` for one network, whose rows have the further weights that `resample` gives their ages."""
        replay, rate, size = state.learner.replay, learner.discount, turn.batch_size
        first = (replay.count * 1009 + jnp.min(state.learner.trainer.tree.steps)) * size
        most_steps = max(turn.num_steps if isinstance(turn.num_steps, int) else self.train_steps, 1)
        places = np.arange(most_steps * size, dtype=np.int32).reshape(-1, size)
        ages, weights = replay.sample(uniform_hash(first + places), rate)
        weights *= resample(ages) / jnp.maximum(jnp.sum(weights, axis=1, keepdims=True), sizes.LEAST_SCALE)
        # Less than one row in all shrinks the loss. Growing the penalty instead would stun an adaptive optimiser.
        total = replay.total_weight(rate)
        weights, total = weights * jnp.minimum(total, 1), jnp.maximum(total, 1)

        def batch(index: Array) -> tuple[Rows, Array]:
            return learner.standardised(state, replay.take(take(ages, index))), take(weights, index)

        def loss(theta: Any, batch: tuple[Rows, Array]) -> Array:
            return jnp.vdot(batch[1], learner.losses(state, model, theta, batch[0]))

        data, penalty = Data(batch, total, descent.steps), self.penalty(learner, state)
        # A long log's rows lengthen the average too, or the iterates' jitter would blur what that log has taught.
        behind = replay.num_rows(rate) + descent.evidence / jnp.maximum(replay.mean_weight, sizes.LEAST_SCALE)
        averaged = self.tuning.averaged_share * jnp.minimum(descent.steps, behind / turn.rows_per_step)
        penalties = descent.penalties(penalty, self.tuning.stiffness, data.size)
        theta, descent, diverged = descent.run(
            self.trainer, theta, moved, loss, penalties, data, turn.num_steps, averaged
        )
        return theta, descent.with_rows(theta, turn.num_steps * turn.rows_per_step, replay, rate, penalty), diverged
