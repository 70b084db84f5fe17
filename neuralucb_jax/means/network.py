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
from neuralucb_jax._core.loops import fori_loop
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.means.base import Batch, Prediction
from neuralucb_jax.means.losses import Loss
from neuralucb_jax.means.normalizer import Normalizer
from neuralucb_jax.means.replay import Replay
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
    gradients_at_start: bool

    def init(self, key: Array, context: jax.ShapeDtypeStruct, regularization: Array) -> tuple[NetworkState, Covariance]:
        model, (params_key, training_key) = fit_model(self.network, self.num_heads, context), jax.random.split(key)
        params = model.init(params_key)
        state = NetworkState(
            params=params,
            key=jax.random.bits(training_key, (2,), jnp.uint32),
            replay=Replay.create(self.buffer_size, context),
            trainer=self.trainer.init(params, context.dtype),
            normalizer=self.normalizer.init(context),
            initial=params if self.gradients_at_start else None,
        )
        return state, self._prior(state, regularization)

    def predict(self, state: NetworkState, covariance: Covariance, contexts: Array, heads: Array) -> Prediction:
        mean, features = self._evaluate(state, contexts, heads)
        return Prediction(mean, covariance.prepare(features))

    def learn(self, state: NetworkState, covariance: Covariance, batch: Batch) -> tuple[NetworkState, Covariance]:
        state = state.replace(
            replay=state.replay.add(batch.rows, batch.valid),
            normalizer=self.normalizer.add(state.normalizer, batch.rows, batch.valid),
        )
        return state, covariance.add(batch.features, batch.valid, batch.kept)

    def gamma(self, state: NetworkState, radius: Array | None) -> Array | float:
        return self.normalizer.gamma(state.normalizer, radius)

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
        normalizer = self.normalizer.refit(state.normalizer, count, self.discount.weight(self.train_every))
        objective = Objective(
            model=self._model(state.replay.rows.contexts),
            loss=self.loss,
            replay=state.replay,
            discount=self.discount,
            standardise=functools.partial(self.normalizer.rows, normalizer),
            regularization=covariance.regularization,
            num_observations=count,
            is_open_ended=self.normalizer.is_open_ended(normalizer),
        )
        fit = self.trainer.fit(state.key, objective, state.params, state.trainer, num_steps)
        before, after = (jnp.mean(objective.sample_losses(params)) for params in (state.params, fit.last_iterate))
        diverged = ~all_finite((fit.params, fit.state, after)) | (after > tuning.DIVERGENCE * (1 + before))
        trained = state.replace(params=fit.params, trainer=fit.state, normalizer=normalizer)
        state = tree_where(diverged, state, trained).replace(key=state.key + jnp.uint32([1, 0]))
        return state, covariance, diverged

    def rebuilt_covariance(self, state: NetworkState, regularization: Array) -> Covariance:
        """Returns the Z of the rows in the replay buffer, at the current θ."""
        stored, size = jnp.minimum(state.replay.count, state.replay.size), min(sizes.ROWS_ADDED, state.replay.size)

        def add(piece: Array, covariance: Covariance) -> Covariance:
            ages = stored - 1 - piece * size - jnp.arange(size)
            contexts, heads, _ = state.replay.take(ages)
            features = self.predict(state, covariance, contexts, heads[:, None]).features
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
