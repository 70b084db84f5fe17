"""The state of a network that is trained, and the parts that an agent's settings choose for it."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.packing import Packed, packed_like, unpacked
from neuralucb_jax.agents.state import State, row_of
from neuralucb_jax.agents.trained import TrainedAgent
from neuralucb_jax.covariances import Covariance, Diagonal, Features, Full, LastLayer
from neuralucb_jax.networks.fitting import fit_model
from neuralucb_jax.networks.mlp import sized_for
from neuralucb_jax.networks.model import Model
from neuralucb_jax.training.calibration import Errors
from neuralucb_jax.training.descent import Descent
from neuralucb_jax.training.embeddings import IdCounts, out_of_fold
from neuralucb_jax.training.losses import LOSSES, Loss
from neuralucb_jax.training.replay import Replay, Rows
from neuralucb_jax.training.scaling import Scales


@saved_as(
    replay="replay",
    scales="scales",
    trainer="trainer",
    errors="errors",
    correction="correction",
    ids="embeddings",
    bonus="bonus",
    initial="initial",
    unfitted="unfitted",
    unfaded="unfaded",
)
class NetworkState(struct.PyTreeNode):
    """What a network needs beside θ and Z. A part that an agent has no use for is None."""

    replay: Replay
    scales: Scales
    trainer: Any  # packed
    errors: Any
    correction: Any  # [heads, n], the Kalman steps on the last layer since the last training, which folds them into θ
    ids: Any
    bonus: Any
    initial: Any  # θ₀, if the gradients are taken there
    unfitted: Array  # the rows since the last refit
    unfaded: Any  # the rows since a discount last faded Z, unless the refit rebuilds it


class NetworkAgent(TrainedAgent, kw_only=True):
    """What `NeuralUCB` needs around its equations."""

    _takes_gradients_at_start: ClassVar[bool] = False
    _trains_by_epochs: ClassVar[bool] = True  # on a log that is too long for its buffer
    _is_published: ClassVar[bool] = False  # it keeps no sample of older rows, and one training fits all its rows

    def _start(self, key: Array, blank: State, variables: Any) -> State:
        row, model = row_of(blank), self._model(blank.replace(params=variables))
        params = model.init(jax.random.split(key)[0], variables)
        example = self._example(model, params)
        z: Any = self._prior(example, model)
        is_rebuilt = isinstance(z, LastLayer)
        trainer = self._first_trainer(key, model, model.theta(params), variables is not None)
        own = NetworkState(
            replay=Replay.create(self.buffer_size, row, not self._is_published, has_folds=model.has_tables),
            scales=self._in_use(Scales.create(row)),
            trainer=None if trainer is None else Packed.of(trainer, row.dtype),
            errors=Errors.create(row.dtype) if self._calibrates else None,
            correction=jnp.zeros_like(z.root[:, 0]) if is_rebuilt and not self._takes_gradients_at_start else None,
            ids=IdCounts.create(model) if model.has_tables else None,
            bonus=self.bonus.init(jax.random.fold_in(key, 2), example),
            initial=model.theta(params) if self._takes_gradients_at_start else None,
            unfitted=jnp.int32(0),
            unfaded=None if is_rebuilt else jnp.int32(0),
        )
        return self._with_gamma(blank.replace(params=params, covariance=z, _own=own))

    def _in_use(self, scales: Scales) -> Scales:
        """Leaves of the scales what its settings need. Calibration measures errors in the rewards' spread."""
        return scales if self.normalize else scales.only_measured() if self._calibrates else Scales()

    def _penalty(self, state: State) -> Array:
        """Returns c. A logit moves by 1/spread for each standard unit of the reward, so less holds it back."""
        own, regularization, scale = state._own, state.covariance.regularization, state._own.scales.rewards
        if own.errors is None:
            return regularization
        variances = own.scales.columns[2] if self.normalize else jnp.ones(row_of(state).size, state.gamma.dtype)
        fan_in = max(math.prod(x.shape[:-1]) for x in jax.tree.leaves(state.params))
        seen = min(fan_in / max(len(variances), 1), 1)  # a unit of a convolution sees only some of the columns
        energy = 1 + seen * jnp.sum(variances) + len(row_of(state).categories)
        c = self._tuning.calibration.penalty_on(own.errors, regularization, own.replay.num_rows(self.discount), energy)
        return c if self._loss.has_units else c * scale.spread

    def _with_gamma(self, state: State) -> State:
        errors, scale, z = state._own.errors, state._own.scales.rewards, state.covariance
        if self.radius or errors is None:
            gamma = scale.unit * (self.radius(z.log_det, z.regularization) if self.radius else 1)
        else:
            usual, count, heads = self._deviation(errors), state.num_observations, self._layout.num_heads
            gamma = self._tuning.calibration.gamma(errors, usual, scale.constancy, count, heads)
            gamma *= scale.spread if self._loss.has_units else 1
        return state.replace(gamma=jnp.asarray(gamma, state.gamma.dtype))

    def _model(self, state: State) -> Model:
        network = sized_for(self.network, state.params)
        return fit_model(network, self._layout.num_heads, row_of(state), self.trainable, embeds=True)

    def _form(self, model: Model) -> Covariance:
        if (given := self._given_form) is not None:
            return given
        if model.last_layer.is_complete:
            return LastLayer()
        return Full() if model.num_params <= sizes.LARGEST_FULL_Z else Diagonal()

    def _keeps_past_gradients(self, state: State) -> bool:
        """Says whether Z holds each g as it was when its row came, and is not rebuilt by the refit."""
        return state._own.unfaded is not None

    def _prior(self, example: Features, model: Model) -> Covariance:
        """Returns Z = λI."""
        return self._form(model).replace(regularization=jnp.asarray(self.regularization)).init(example)

    def _example(self, model: Model, params: Any) -> Features:
        """Returns the shapes of one arm's g."""
        head = jnp.zeros((1, 1), jnp.int32)
        return jax.eval_shape(functools.partial(self._gradients_at, model), params, model.context.zeros(1), head)

    def _gradients(self, state: State, inputs: Any, heads: Array) -> Features:
        model, initial = self._model(state), state._own.initial
        params = state.params if initial is None else model.with_theta(state.params, initial)
        return self._gradients_at(model, params, inputs, heads)

    def _gradients_at(self, model: Model, params: Any, inputs: Any, heads: Array) -> Features:
        return (model.head_gradients if self._form(model).covers_last_layer else model.gradients)(params, inputs, heads)

    def _inputs(self, state: State, rows: Rows, in_folds: bool = True) -> Rows:
        """Returns stored rows as training sees them."""
        scales = state._own.scales
        rows = rows._replace(contexts=scales.features(rows.contexts), rewards=scales.rewards.clipped(rows.rewards))
        return rows._replace(contexts=out_of_fold(state.params, rows)) if in_folds and rows.folds is not None else rows

    def _means(self, state: State, model: Model, theta: Any, rows: Rows) -> Array:
        """Returns what a θ predicts for rows that `_inputs` has prepared."""
        f = model.predict(model.with_theta(state.params, theta), rows.contexts, rows.heads(model.num_outputs))
        return state._own.scales.rewards.origin + state._own.scales.rewards.unit * f[:, 0]

    def _map_networks(self, state: State, function: Callable[[Any, State], State]) -> State:
        return function(self, state) if self._trains_by_epochs and self.train_steps else state

    def _first_trainer(self, key: Array, model: Model, theta: Any, is_pretrained: bool) -> Any:
        if is_pretrained:
            return self._descent.init(theta, anchor=theta)
        (leaves, structure), (per_head, shared, _) = jax.tree.flatten(theta), model.last_layer
        anchor = [(index not in per_head + shared) * self._tuning.anchoring * x for index, x in enumerate(leaves)]
        return self._descent.init(theta, anchor=jax.tree.unflatten(structure, anchor))

    def _deviation(self, errors: Errors) -> Any:
        return self._tuning.calibration.deviation(errors, self._layout.num_heads)

    @property
    def _descent(self) -> Descent:
        return Descent(self.optimizer, self.learning_rate)

    @property
    def _least_owed(self) -> float:
        return sizes.LEAST_OWED

    @property
    def _loss(self) -> Loss:
        return LOSSES[self.loss]

    def _clock(self, state: State) -> Array:
        return state._own.replay.count

    def _clipped(self, state: State, reward: Array) -> Array:
        scale = state._own.scales.rewards
        return jnp.where(scale.has_varied, scale.clipped(reward), reward)

    def _report(self, state: State) -> dict[str, Array]:
        return {"penalty": self._penalty(state)}

    def _sized_like(self, state: State) -> Self:
        return self.replace(network=sized_for(self.network, state.params))

    def _with_arms(self, state: State, like: State, change: ArmChange) -> State:
        params, own = change.resized((state.params, unpacked(state._own)), (like.params, unpacked(like._own)))
        if self._trains_by_epochs:  # a long log says nothing about a new arm
            fisher = change.resized(state._own.trainer.tree.fisher, like._own.trainer.tree.fisher, 0)
            own = own.replace(trainer=own.trainer.replace(fisher=fisher))
        own = packed_like(like._own, own)
        counts, replay = change.resized(state._own.ids, like._own.ids, 0), state._own.replay.with_arms(change)
        widening = {"widening": self._tuning.newcomer} if own.unfaded is None else {}
        z = state.covariance.with_arms(change, like.covariance, **widening)
        own = own.replace(ids=counts, replay=replay, unfitted=own.unfitted * (not change.added))  # a refit narrows it
        return state.replace(params=params, covariance=z, _own=own)
