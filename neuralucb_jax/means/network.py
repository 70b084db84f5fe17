"""A network that is trained on a replay buffer, and whose gradients enter Z."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.discount import AnyDiscount, NoDiscount
from neuralucb_jax._core.features import Features
from neuralucb_jax._core.loops import fori_loop, repeat
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.means.base import Batch, Prediction, Rows
from neuralucb_jax.means.embeddings import Embeddings
from neuralucb_jax.means.losses import Loss
from neuralucb_jax.means.normalizer import Normalizer
from neuralucb_jax.means.replay import Replay
from neuralucb_jax.means.statistics import spread_over
from neuralucb_jax.means.training import Objective, Trainer
from neuralucb_jax.networks.committee import Committee
from neuralucb_jax.networks.fitting import fit_model
from neuralucb_jax.networks.model import Model
from neuralucb_jax.widths.base import Covariance
from neuralucb_jax.widths.forms import Form
from neuralucb_jax.widths.ids import Ids


@saved_as(
    params="params",
    key="key",
    replay="replay",
    trainer="trainer",
    normalizer="normalizer",
    initial="initial",
    embeddings="embeddings",
    newness="newness",
    unfaded="unfaded",
)
class NetworkState(struct.PyTreeNode):
    """A network, with what its training needs."""

    params: Any  # its variables, θ among them
    key: Array  # raw Threefry key data, which every serialiser takes. Each training adds 1 to its first word
    replay: Replay
    trainer: Any
    normalizer: Any
    initial: Any  # θ₀, if the gradients are taken there
    embeddings: Any  # if the network has tables
    newness: Any  # [heads], 1 for an arm that was just added, and then fading. None if the arms have no heads
    unfaded: Array  # the rows since a discount last faded Z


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
    has_arm_rows: bool  # each arm has a context of its own
    trainable: tuple[str, ...] | None
    gradients_at_start: bool = False
    least_owed: float = tuning.LEAST_OWED  # Z is faded once the discount would leave less than this share of it
    num_members: int | None = None  # of an ensemble, whose Z holds only the rows since the last training
    variables: Any = None  # from which `init` starts, unless they are to be drawn

    has_network: ClassVar[bool] = True

    @property
    def keeps_rows_in_z(self) -> bool:
        return not self.num_members

    def starting_from(self, variables: Any) -> Self:
        return dataclasses.replace(self, variables=variables)

    def init(self, key: Array, context: Structure, regularization: Array) -> tuple[NetworkState, Covariance]:
        model, (params_key, training_key) = self._fitted(context), jax.random.split(key)
        params = model.init(params_key, self.variables)
        state = NetworkState(
            params=params,
            key=jax.random.bits(training_key, (2,), jnp.uint32),
            replay=Replay.create(self.buffer_size, context, self.sampled_rows, model.has_tables),
            trainer=self.trainer.init(model.theta(params), context.dtype, self.variables is not None),
            normalizer=self.normalizer.init(context),
            initial=model.theta(params) if self.gradients_at_start else None,
            embeddings=self._embeddings(model).init() if model.has_tables else None,
            newness=None if self.has_arm_rows else jnp.zeros(self.num_heads, context.dtype),
            unfaded=jnp.int32(0),
        )
        return state, self._prior(state, regularization)

    def predict(self, state: NetworkState, covariance: Covariance, contexts: Any, heads: Array) -> Prediction:
        mean, features = self._evaluate(state, contexts, heads)
        features = covariance.prepare(features).scaled(self.normalizer.lengths(state.normalizer, contexts))
        weights, usual_weight = jnp.ones_like(mean[:, :1]), jnp.ones((), mean.dtype)
        if (curvature := self.loss.curvature) is not None:
            weights, usual_weight = curvature(mean), curvature(usual_weight * self.normalizer.offset(state.normalizer))
            features = features.scaled(jnp.sqrt(weights))
        stretch = jax.lax.rsqrt(weights)
        ids: tuple[Ids, ...] = ()
        if state.embeddings is not None:
            tables, gamma = self._embeddings(self._model(state)), self.gamma(state, None)
            ids = tables.ids(state.embeddings, contexts, heads, gamma, weights, usual_weight)
        if state.newness is not None:
            stretch *= 1 + tuning.NEWCOMER_OPTIMISM * state.newness[heads]
        return Prediction(mean, features, stretch, ids)

    def learn(self, state: NetworkState, covariance: Covariance, batch: Batch) -> tuple[NetworkState, Covariance]:
        if state.embeddings is not None:
            batch = batch._replace(rows=state.replay.in_folds(batch.rows, batch.valid))
            state = state.replace(embeddings=self._embeddings(self._model(state)).add(state.embeddings, batch))
        priority = functools.partial(self.normalizer.priority, state.normalizer)
        kept = tuning.SAMPLE_KEPT * self.discount.weight(self.sampled_rows)
        state = state.replace(
            replay=state.replay.add_sampling(batch.rows, batch.valid, priority, kept),
            normalizer=self.normalizer.add(state.normalizer, batch),
        )
        if isinstance(self.discount, NoDiscount):
            return state, covariance.add(batch.features, batch.valid, 1.0)
        # Fading Z is costly, so it is put off, and new rows are scaled up meanwhile. Only λI is then too large.
        unfaded = state.unfaded + jnp.sum(batch.valid, dtype=jnp.int32)
        owed = self.discount.weight(unfaded)
        is_due = (owed < self.least_owed) & jnp.any(batch.valid)
        features = batch.features.scaled(jnp.where(is_due, 1, jax.lax.rsqrt(jnp.maximum(owed, self.least_owed))))
        state = state.replace(unfaded=jnp.where(is_due | (owed == 1), 0, unfaded))
        return state, covariance.add(features, batch.valid, jnp.where(is_due, owed, 1))

    def with_ids(self, state: NetworkState, rows: Rows, valid: Array) -> NetworkState:
        batch = Batch(rows, valid, rows.rewards, None, 1.0, 1.0)  # type: ignore[arg-type]
        return state.replace(embeddings=self._embeddings(self._model(state)).add(state.embeddings, batch))

    def gamma(self, state: NetworkState, radius: Array | None) -> Array | float:
        return self.normalizer.gamma(state.normalizer, radius)

    def with_arms(self, state: NetworkState, like: NetworkState, change: ArmChange) -> NetworkState:
        newness = change.resized(state.newness, like.newness, 1)
        embeddings, replay = change.resized(state.embeddings, like.embeddings, 0), state.replay.with_arms(change)
        return change.resized(state, like).replace(replay=replay, embeddings=embeddings, newness=newness)

    def hidden_share(self, state: NetworkState, count: Array) -> Array | float:
        return self.normalizer.hidden_share(state.normalizer, count)

    def clipped(self, state: NetworkState, rewards: Array) -> Array:
        return self.normalizer.clipped(state.normalizer, rewards)

    def penalty(self, state: NetworkState, regularization: Array) -> Array:
        rows = self.discount.total(jnp.maximum(state.replay.stored, 1).astype(regularization.dtype))
        return self.trainer.penalty(self.normalizer.restraint(state.normalizer, regularization, rows), regularization)

    def steady_rounds_left(self, state: NetworkState) -> Array:
        left = state.replay.rows_until_multiple(self.train_every)
        if isinstance(self.discount, NoDiscount):
            return left
        owed = self.discount.weight(state.unfaded + jnp.arange(1, min(self.train_every, sizes.ROUNDS_AT_FIXED_PARAMS)))
        # The counts of ids fade with every row.
        return jnp.minimum(
            left, 1 + jnp.sum(owed >= (self.least_owed if state.embeddings is None else 1), dtype=jnp.int32)
        )

    def in_order(self, state: NetworkState, prediction: Prediction, counts: Array) -> Prediction:
        if prediction.ids:
            return prediction
        roots = jnp.maximum(self.discount.weight(state.unfaded + counts), self.least_owed) ** 0.5
        return prediction._replace(
            features=prediction.features.scaled(1 / roots), stretch=prediction.stretch * roots[:, None]
        )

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
        if num_steps is None or state.embeddings is None:
            return self._train_once(state, covariance, count, num_steps)

        def take_turns(turn: Array, old: tuple[NetworkState, Covariance, Array]) -> Any:
            steps = jnp.minimum(num_steps - turn * tuning.ID_STEP_EVERY, tuning.ID_STEP_EVERY)
            state, covariance, diverged = self._train_once(old[0], old[1], count, steps)
            return state, covariance, diverged | old[2]

        return fori_loop(-(-num_steps // tuning.ID_STEP_EVERY), take_turns, (state, covariance, jnp.bool(False)))

    def _train_once(
        self, state: NetworkState, covariance: Covariance, count: Array, num_steps: Any
    ) -> tuple[NetworkState, Covariance, Array]:
        state, covariance, inputs = self._judged(state, covariance)
        model, (normalizer, start, trainer) = self._model(state), self._refitted(state, inputs, count)
        objective = plain = Objective(
            model=model,
            params=state.params,
            loss=self.loss,
            replay=state.replay,
            discount=self.discount,
            standardise=functools.partial(self.normalizer.rows, normalizer),
            offset=self.normalizer.offset(normalizer),
            regularization=covariance.regularization,
            num_observations=count,
            restraint=functools.partial(self.normalizer.restraint, normalizer),
        )
        if model.has_tables:
            objective = self._embeddings(model).out_of_fold(plain)
        fit, old = self.trainer.fit(state.key, objective, start, trainer, num_steps), model.theta(state.params)
        before, after = objective.sample_loss(start), objective.sample_loss(fit.last_iterate)
        diverged = ~all_finite((fit.params, fit.state, after)) | (after > tuning.DIVERGENCE * (1 + before))
        # Parameters that the optimiser did not change keep their values from before the rescaling.
        theta = jax.tree.map(lambda a, b, old: jnp.where(a == b, old, a), fit.params, start, old)
        trained = theta, fit.state, normalizer
        theta, trainer, normalizer = tree_where(diverged, (old, state.trainer, state.normalizer), trained)
        state = state.replace(params=model.with_theta(state.params, theta), trainer=trainer, normalizer=normalizer)
        if model.has_tables:
            tables, means = self._embeddings(model), functools.partial(self.normalizer.predictions, normalizer)
            embeddings, params = tables.fit(state.key, state.embeddings, state.params, plain)
            state = state.replace(params=params, embeddings=tables.measured(embeddings, params, inputs, means))
        if not self.keeps_rows_in_z:
            covariance = self._prior(state, covariance.regularization)
        newness = jax.tree.map(lambda x: x * jnp.exp(-self.train_every / tuning.NEWCOMER_ROWS), state.newness)
        return state.replace(key=state.key + jnp.uint32([1, 0]), newness=newness), covariance, diverged

    def _judged(self, state: NetworkState, covariance: Covariance) -> tuple[NetworkState, Covariance, Any]:
        """Takes in the newest errors. If they show that the past no longer holds, the buffer and Z both forget it.

        Also returns the inputs of the rows on which it judged the network.
        """
        contexts = state.replay.take(spread_over(jnp.maximum(state.replay.stored, 1), tuning.JUDGED_ROWS)).contexts
        inputs = self.normalizer.contexts(state.normalizer, contexts)
        normalizer, rows = self.normalizer.judge(state.normalizer, self._model(state).outputs(state.params, inputs))

        def forget(_: Array, old: tuple[Replay, Covariance]) -> tuple[Replay, Covariance]:
            return old[0].newest(rows), self._prior(state, old[1].regularization)

        replay, covariance = repeat(rows > 0, forget, (state.replay, covariance), most=1)
        return state.replace(normalizer=normalizer, replay=replay), covariance, inputs

    def _refitted(self, state: NetworkState, inputs: Any, count: Array) -> tuple[Any, Any, Any]:
        """Refits the normaliser, and moves the last layer so that the predictions stay where they were (PopArt).

        Returns the normaliser's state, θ and the trainer's state.
        """
        normalizer, (slope, shift) = self.normalizer.refit(state.normalizer, state.replay, count)
        model = self._model(state)

        def follow(_: Array, old: tuple[Any, Any]) -> tuple[Any, Any]:
            trainer = self.trainer.rescaled(old[1], lambda change: model.rescaled(change, slope, 0))
            new = model.rescaled(old[0], slope, shift), trainer
            # That is exact only for a network that is linear in its last layer, and has a bias there.
            before, after = (model.outputs(model.with_theta(state.params, theta), inputs) for theta, _ in (old, new))
            wanted = slope * before + shift
            return tree_where(jnp.sum((after - wanted) ** 2) < jnp.sum((before - wanted) ** 2), new, old)

        has_moved = (slope != 1) | (shift != 0)
        return normalizer, *repeat(has_moved, follow, (model.theta(state.params), state.trainer), most=1)

    def rebuilt_covariance(self, state: NetworkState, regularization: Array) -> Covariance:
        stored, size = state.replay.stored, min(sizes.ROWS_ADDED, state.replay.size)

        def add(piece: Array, covariance: Covariance) -> Covariance:
            ages = stored - 1 - piece * size - jnp.arange(size)
            rows = state.replay.take(ages)
            features = self.predict(state, covariance, rows.contexts, rows.heads(self.num_heads)).features
            return covariance.add(features.scaled(self.discount.weight(ages) ** 0.5), ages >= 0, 1.0)

        return fori_loop(-(-stored // size), add, self._prior(state, regularization))

    def _prior(self, state: NetworkState, regularization: Array) -> Covariance:
        model = self._model(state)
        example = self._evaluate(state, model.context.zeros(1), jnp.zeros((1, 1), jnp.int32))[1]
        return self.form(model).create(example, regularization, self.buffer_size)

    def _fitted(self, context: Structure) -> Model:
        model = fit_model(self.network, self.num_heads, context, self.trainable, embeds=not self.num_members)
        return Committee.of(model, self.num_members) if self.num_members else model

    def _model(self, state: NetworkState) -> Model:
        return self._fitted(Structure.of(state.replay.rows.contexts, state.replay.rows.rewards.dtype))

    def _embeddings(self, model: Model) -> Embeddings:
        return Embeddings(model, self.discount, self.has_arm_rows, self.loss.defaults.exploration)

    def _evaluate(self, state: NetworkState, contexts: Any, heads: Array) -> tuple[Array, Features]:
        model, contexts = self._model(state), self.normalizer.contexts(state.normalizer, contexts)
        at = model.with_theta(state.params, state.initial) if self.gradients_at_start else state.params
        features = self.form(model).gradients(at, contexts, heads)
        return self.normalizer.predictions(state.normalizer, model.predict(state.params, contexts, heads)), features
