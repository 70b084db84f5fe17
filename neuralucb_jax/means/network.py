"""A network that is trained on a replay buffer, and whose gradients enter Z."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.features import Features
from neuralucb_jax._core.loops import fori_loop, repeat
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.means.base import Batch, Prediction
from neuralucb_jax.means.losses import Loss
from neuralucb_jax.means.normalizer import Normalizer
from neuralucb_jax.means.replay import Replay
from neuralucb_jax.means.statistics import spread_over
from neuralucb_jax.means.training import Objective, Trainer
from neuralucb_jax.networks.model import Model, fit_model, row_of
from neuralucb_jax.widths.base import Covariance
from neuralucb_jax.widths.forms import Form


@saved_as(params="params", key="key", replay="replay", trainer="trainer", normalizer="normalizer", initial="initial")
class NetworkState(struct.PyTreeNode):
    """A network, with what its training needs."""

    params: Any  # θ
    key: Array  # raw Threefry key data, which every serialiser takes. Each training adds 1 to its first word
    replay: Replay
    trainer: Any
    normalizer: Any
    initial: Any  # θ₀, if the gradients are taken there


@dataclasses.dataclass(frozen=True)
class NetworkMean:
    """f(x; θ), with g = ∇f at the current θ, or at θ₀."""

    network: Any
    num_heads: int
    loss: Loss
    form: Callable[[Model], Form]
    normalizer: Normalizer
    trainer: Trainer
    discount: AnyDiscount
    train_every: int
    buffer_size: int
    sampled_rows: int  # the replay buffer's further slots, for a sample of the older rows
    gradients_at_start: bool

    def init(self, key: Array, context: jax.ShapeDtypeStruct, regularization: Array) -> tuple[NetworkState, Covariance]:
        model, (params_key, training_key) = fit_model(self.network, self.num_heads, context), jax.random.split(key)
        params = model.init(params_key)
        state = NetworkState(
            params=params,
            key=jax.random.bits(training_key, (2,), jnp.uint32),
            replay=Replay.create(self.buffer_size, context, self.sampled_rows),
            trainer=self.trainer.init(params, context.dtype),
            normalizer=self.normalizer.init(context),
            initial=params if self.gradients_at_start else None,
        )
        return state, self._prior(state, regularization)

    def predict(self, state: NetworkState, covariance: Covariance, contexts: Array, heads: Array) -> Prediction:
        mean, features = self._evaluate(state, contexts, heads)
        features = covariance.prepare(features).scaled(self.normalizer.lengths(state.normalizer, contexts))
        if self.loss.curvature is None:
            return Prediction(mean, features)
        root = jnp.sqrt(self.loss.curvature(mean))
        return Prediction(mean, features.scaled(root), 1 / root)

    def learn(self, state: NetworkState, covariance: Covariance, batch: Batch) -> tuple[NetworkState, Covariance]:
        priority = functools.partial(self.normalizer.priority, state.normalizer)
        kept = tuning.SAMPLE_KEPT * self.discount.weight(self.sampled_rows)
        state = state.replace(
            replay=state.replay.add_sampling(batch.rows, batch.valid, priority, kept),
            normalizer=self.normalizer.add(state.normalizer, batch),
        )
        return state, covariance.add(batch.features, batch.valid, batch.kept)

    def gamma(self, state: NetworkState, radius: Array | None) -> Array | float:
        return self.normalizer.gamma(state.normalizer, radius)

    def clipped(self, state: NetworkState, rewards: Array) -> Array:
        return self.normalizer.clipped(state.normalizer, rewards)

    def rounds_until_training(self, state: NetworkState) -> Array:
        return state.replay.rows_until_multiple(self.train_every)

    def trainings_due(self, before: NetworkState, state: NetworkState) -> Array:
        return self.trainings_for(self.train_every * state.replay.multiples_since(before.replay, self.train_every))

    def trainings_for(self, num_rows: Array) -> Array:
        count = (-(-num_rows // self.train_every)).astype(jnp.int32)
        return jnp.minimum(count, 1) if self.trainer.restarts else count

    def train(
        self, state: NetworkState, covariance: Covariance, count: Array, num_steps: Any
    ) -> tuple[NetworkState, Covariance, Array]:
        if num_steps is None and self.trainer.num_steps == 0:
            return state, covariance, jnp.bool(False)
        state, covariance, inputs = self._judged(state, covariance)
        ready = self._refitted(state, inputs, count)
        objective = Objective(
            model=self._model(state.replay.rows.contexts),
            loss=self.loss,
            replay=state.replay,
            discount=self.discount,
            standardise=functools.partial(self.normalizer.rows, ready.normalizer),
            offset=self.normalizer.offset(ready.normalizer),
            regularization=covariance.regularization,
            num_observations=count,
            restraint=functools.partial(self.normalizer.restraint, ready.normalizer),
        )
        fit = self.trainer.fit(state.key, objective, ready.params, ready.trainer, num_steps)
        before, after = objective.sample_loss(ready.params), objective.sample_loss(fit.last_iterate)
        diverged = ~all_finite((fit.params, fit.state, after)) | (after > tuning.DIVERGENCE * (1 + before))
        trained = ready.replace(params=fit.params, trainer=fit.state)
        state = tree_where(diverged, state, trained).replace(key=state.key + jnp.uint32([1, 0]))
        return state, covariance, diverged

    def _judged(self, state: NetworkState, covariance: Covariance) -> tuple[NetworkState, Covariance, Array]:
        """Takes in the newest errors. If they show that the past no longer holds, the buffer and Z both forget it.

        Also returns the inputs of the rows on which it judged the network.
        """
        contexts = state.replay.take(spread_over(jnp.maximum(state.replay.stored, 1), tuning.JUDGED_ROWS)).contexts
        inputs = self.normalizer.contexts(state.normalizer, contexts)
        normalizer, rows = self.normalizer.judge(state.normalizer, self._model(inputs).outputs(state.params, inputs))

        def forget(_: Array, old: tuple[Replay, Covariance]) -> tuple[Replay, Covariance]:
            return old[0].newest(rows), self._prior(state, old[1].regularization)

        replay, covariance = repeat(rows > 0, forget, (state.replay, covariance))
        return state.replace(normalizer=normalizer, replay=replay), covariance, inputs

    def _refitted(self, state: NetworkState, inputs: Array, count: Array) -> NetworkState:
        """Refits the normaliser, and moves the last layer so that the predictions stay where they were (PopArt)."""
        normalizer, (slope, shift) = self.normalizer.refit(state.normalizer, state.replay, count)
        model = self._model(inputs)

        def follow(_: Array, old: tuple[Any, Any]) -> tuple[Any, Any]:
            params, trainer = old
            trainer = self.trainer.rescaled(trainer, lambda change: model.rescaled(change, slope, 0))
            new = model.rescaled(params, slope, shift), trainer
            # That is exact only for a network that is linear in its last layer, and has a bias there.
            before, after = model.outputs(params, inputs), model.outputs(new[0], inputs)
            wanted = slope * before + shift
            return tree_where(jnp.sum((after - wanted) ** 2) < jnp.sum((before - wanted) ** 2), new, old)

        params, trainer = repeat((slope != 1) | (shift != 0), follow, (state.params, state.trainer))
        return state.replace(normalizer=normalizer, params=params, trainer=trainer)

    def rebuilt_covariance(self, state: NetworkState, regularization: Array) -> Covariance:
        """Returns the Z of the rows in the replay buffer, at the current θ."""
        stored, size = state.replay.stored, min(sizes.ROWS_ADDED, state.replay.size)

        def add(piece: Array, covariance: Covariance) -> Covariance:
            ages = stored - 1 - piece * size - jnp.arange(size)
            rows = state.replay.take(ages)
            features = self.predict(state, covariance, rows.contexts, rows.heads(self.num_heads)).features
            return covariance.add(features.scaled(self.discount.weight(ages) ** 0.5), ages >= 0, 1.0)

        return fori_loop(-(-stored // size), add, self._prior(state, regularization))

    def _prior(self, state: NetworkState, regularization: Array) -> Covariance:
        contexts = state.replay.rows.contexts[:1]
        example = self._evaluate(state, contexts, jnp.zeros((1, 1), jnp.int32))[1]
        return self.form(self._model(contexts)).create(example, regularization, self.buffer_size)

    def _model(self, contexts: Array) -> Model:
        return fit_model(self.network, self.num_heads, row_of(contexts))

    def _evaluate(self, state: NetworkState, contexts: Array, heads: Array) -> tuple[Array, Features]:
        model, contexts = self._model(contexts), self.normalizer.contexts(state.normalizer, contexts)
        features = self.form(model).gradients(
            state.initial if self.gradients_at_start else state.params, contexts, heads
        )
        return self.normalizer.predictions(state.normalizer, model.predict(state.params, contexts, heads)), features
