"""NeuralUCB. With f(x; θ) for the network and g for its gradient, a round is three equations.

    `_predict`   play the highest f(x; θ) + γ √(gᵀZ⁻¹g)
    `_learn`     Z ← Z + g gᵀ, by a Sherman–Morrison step whose gain also moves the last layer
    `_descend`   θ ← a few gradient steps on Σ loss(f, r) + c‖θ − anchor‖²/2, every `train_every` rewards

A reward takes this way: `Agent.update`, `rounds.observe`, `_learn`, and then `_train` if that is due. Until `_descend`
folds it into θ, what the gain has moved waits in `correction`. As the rows grow, `refit` computes the scales,
the penalty c and Z anew from the replay buffer.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.agents import ids, refit
from neuralucb_jax.agents.network import NetworkAgent
from neuralucb_jax.agents.state import Prediction, State
from neuralucb_jax.covariances import Features
from neuralucb_jax.covariances.base import deviation
from neuralucb_jax.networks import NTKMLP
from neuralucb_jax.networks.model import Model
from neuralucb_jax.training.replay import Rows, uniform_hash


class NeuralUCB(NetworkAgent):
    """Plays the highest f(x; θ) + exploration · γ · √(gᵀZ⁻¹g), where g is the gradient of the network f.

    It takes the settings of `Agent`, and these.

    Args:
        exploration: None is 0.3, or 0.1 if Z covers all of θ and is not diagonal, since such gradients are longer.
        regularization: λ, in Z and in the penalty on the weights. None is 1.
        network: a Linen module, a function from `nnx.Rngs` to an NNX module, or an `(init, apply)` pair. It maps one
            context to a number, or to `num_arms` numbers.
        trainable: paths below the network's "params", such as "head" or "encoder/layer_3", each with all below it.
            The rest never changes, and stays out of Z. None is all of them.
        covariance: "full", "dual" (as exact, for large networks), "last_layer" or "diagonal". "auto" is "last_layer"
            if the network ends in a dense layer, and otherwise "full" up to 2,000 parameters and "diagonal" beyond.
            It may also be an empty `covariances.Covariance`.
        bonus: a `bonuses.Bonus`, which `exploration` multiplies. By default γ · √(gᵀZ⁻¹g).
        loss: "squared" for any real reward, or "logistic" for rewards from 0 to 1.
        normalize: standardises features and rewards, from the past only.
        calibrate: lets the errors on new rewards set γ and the penalty. Otherwise γ is 1 in the units of the network's
            output, and the penalty is λ. None follows `normalize`.
        optimizer: a function from the learning rate to an optax optimiser. By default Adam with b1 = 0.7.
        learning_rate: what `optimizer` is called with, or an optax schedule over the gradient steps that gives it.
            None is 0.01.
        train_every: the observations between trainings.
        train_steps: the gradient steps in each training.
        batch_size: the rows in each step.
        buffer_size: the newest observations that are kept for training, and by the dual form. Training also has a
            weighted sample of the older ones, three quarters as large.
        tuning: a `Tuning` with other numbers for the learner's mechanisms, for an ablation. None has the defaults.
    """

    _kind = "NeuralUCB"

    @classmethod
    def paper(cls, width: int, depth: int, *, unit_norm: bool = True, **settings: Any) -> "NeuralUCB":
        """Returns the algorithm of Zhou, Li and Gu to the letter.

        It has their mirrored network, the full Z and their γ_t, and after every round it takes J full-batch steps from
        θ₀ on Σ (f − r)²/2 + mλ‖θ − θ₀‖²/2. Any setting of `NeuralUCB` may be passed, and these differ or are new.

        Args:
            width: m, which must be even.
            depth: L, the number of weight matrices.
            unit_norm: scales each context to length 1, as the theory assumes. That erases any signal in its length.
            radius: by default `ConfidenceRadius(noise=0.03, norm=0.1)`, since the theory's own values explore too much.
            learning_rate: η. None is the theory's 1/(mtL + mλ), at the current round t.
            train_steps: J, by default 200. None is t.
            batch_size: None for full batches, or the rows in each stochastic step.
            mean_loss: divides the loss by t, as the paper's experiments do. It matters only to an η that you give.
            optimization_term: adds (λ + C·tL)(1 − ηmλ)^(J/2) √(t/λ) to γ_t, which is enormous at any affordable J.
            optimization_constant: C.
        """
        from neuralucb_jax.agents.paper import PaperNeuralUCB

        if cls is not NeuralUCB:
            raise ValueError(f"The paper has no {cls.__name__}. For another rule, use NeuralUCB.paper(..., rule=...).")
        if "network" in settings:
            raise ValueError("NeuralUCB.paper builds its own network. For one of yours, use NeuralUCB(network=...).")
        return PaperNeuralUCB(network=NTKMLP(width, depth, mirrored=True, unit_norm=unit_norm)).replace(**settings)

    @classmethod
    def authors(cls, regularization: float = 1e-3, nu: float = 1.0, **settings: Any) -> "NeuralUCB":
        """Returns the algorithm of the authors' scripts (uclaml/NeuralUCB), which most papers use as their baseline.

        A network of 100 ReLU units sees each arm's context at length 1. Z is diagonal, and the bonus is √(λν Σ g²/Z).
        After each of the first 2,000 rounds, and then every 100, SGD goes on from the last weights with the weight
        decay λ. It takes single rows in a shuffled order, and stops after 1,000 steps or after a pass whose mean loss
        is at most 0.001. From round 2,000 on, the scripts store only the rows of the rounds in which they train. This
        stores every row, up to a `buffer_size` of 15,000.

        Args:
            regularization: λ.
            nu: ν.
            settings: those of `NeuralUCB`. With `num_arms`, the shared context is put into each arm's block of inputs.
        """
        from neuralucb_jax.agents.authors import AuthorsNeuralUCB

        if cls is not NeuralUCB:
            raise ValueError(f"The scripts have no {cls.__name__}. For another rule, use NeuralUCB.authors(rule=...).")
        return AuthorsNeuralUCB(regularization=regularization, nu=nu).replace(**settings)

    # Every round.

    def _predict(self, state: State, contexts: Any, heads: Array) -> Prediction:
        own, z, model, scale = state._own, state.covariance, self._model(state), state._own.scales.rewards
        inputs = own.scales.features(contexts)
        f, g = model.predict(state.params, inputs, heads), z.prepare(self._gradients(state, inputs, heads))
        if own.correction is not None:
            f += z.dot(own.correction, g)
        mean, uncertainty = scale.origin + scale.unit * f, deviation(z.variance(g))
        if own.ids is not None:
            uncertainty += ids.width(self, state, contexts, heads, mean)
        width = self.exploration * scale.unit * self.bonus.width(own.bonus, g, state.gamma / scale.unit * uncertainty)
        return Prediction(jnp.maximum(mean, scale.floor), width, uncertainty, g, parts=mean)  # it learns unfloored

    def _learn(self, state: State, row: Rows, played: Prediction, valid: Array, later: Any) -> State:
        own, z, scale, mean = state._own, state.covariance, state._own.scales.rewards, played.parts[0, 0]
        weight, error = self._loss.curvature(mean), scale.clipped(row.rewards[0]) - self._loss.expected(mean)
        bonus = tree_where(valid, self.bonus.update(own.bonus, played.features, error / scale.unit), own.bonus)
        if own.unfaded is not None and discount.fades(self.discount):  # Z is yet to fade, and this row should not
            weight *= discount.weight(self.discount, later - own.unfaded)
        g, correction = played.features.scaled(weight**0.5), own.correction
        if correction is None or not self.train_steps:
            z = z.add_if(g, valid)
        else:
            z, gain = z.add_with_gain(g, valid, keeps_log_det=bool(self.radius))
            step = gain * error / (scale.unit * weight**0.5)
            correction += jnp.where(jnp.isfinite(step), step, 0) * self._tuning.kalman
        replay, errors = own.replay.add(row, valid), own.errors
        if errors is not None:
            expected, num_rows = self._loss.expected(played.mean[0, 0]), replay.num_rows(self.discount)
            errors = self._tuning.calibration.observe(errors, scale, expected, row.rewards[0], valid, num_rows)
        counts, unfitted = own.ids and own.ids.add(row, valid), saturating_add(own.unfitted, valid)
        own = own.replace(
            replay=replay, errors=errors, correction=correction, ids=counts, bonus=bonus, unfitted=unfitted
        )
        state = state.replace(covariance=z, _own=own)
        return tree_where(valid, self._with_gamma(state), state) if self.radius else state

    def _add_to_z(self, state: State, row: Rows, played: Prediction, valid: Array) -> State:
        """Counts a pick of a batch or a slate, which has no reward yet."""
        z = state.covariance.add_if(self._weighted(played), valid)
        counts = state._own.ids and state._own.ids.add(row, valid)
        return state.replace(covariance=z, _own=state._own.replace(ids=counts))

    def _weighted(self, prediction: Prediction) -> Features:
        return prediction.features.scaled(self._loss.curvature(prediction.parts) ** 0.5)

    def _fade(self, state: State, count: Array) -> State:
        """Fading a Z over all of θ is costly, so it is put off until it matters."""
        if state._own.unfaded is None or not discount.fades(self.discount):
            return state
        unfaded = state._own.unfaded + count
        owed = discount.weight(self.discount, unfaded)
        is_due = (owed < self._least_owed) & (count > 0)
        own = state._own.replace(unfaded=jnp.where(is_due | (owed == 1), 0, unfaded))
        return state.replace(covariance=state.covariance.faded(jnp.where(is_due, owed, 1)), _own=own)

    # Every `train_every` rewards.

    def _train(self, state: State, is_due: Array, num_steps: Array | None = None) -> State:
        state = repeat(is_due & refit.is_due(self, state), lambda _, state: refit.refit(self, state), state)
        return self._descend_in_turns(state, is_due, num_steps)

    def _descend_in_turns(self, state: State, is_due: Array, num_steps: Array | None) -> State:
        """Splits a long training into ones of the usual length, between which the embeddings follow."""
        if num_steps is None:
            return self._descend(state, is_due, self.train_steps)
        each = max(self.train_steps, 1)

        def turn(index: Array, state: State) -> State:
            return self._descend(state, is_due, jnp.minimum(num_steps - index * each, each))

        return repeat(is_due * -(-num_steps // each), turn, state)

    def _descend(self, state: State, is_due: Array, num_steps: Any) -> State:
        own, model = state._own, self._model(state)
        theta = model.theta(state.params)
        moved = theta if own.correction is None else model.with_heads_moved(theta, own.correction)
        trained, trainer, diverged = self._minimise(state, model, own.trainer.tree, theta, moved, num_steps)
        diverged |= ~all_finite(trainer := own.trainer.holding(trainer))
        theta, trainer = tree_where(is_due & ~diverged, (trained, trainer), (theta, own.trainer))
        own = own.replace(trainer=trainer, correction=jax.tree.map(lambda x: jnp.where(is_due, 0, x), own.correction))
        counted = saturating_add(state.num_diverged, is_due & diverged)
        new = state.replace(params=model.with_theta(state.params, theta), num_diverged=counted, _own=own)
        if own.ids is not None:
            new = ids.fit_tables(self, state, new)
        return tree_where(is_due, self._with_gamma(new), new)

    def _minimise(
        self, state: State, model: Model, trainer: Any, theta: Any, moved: Any, num_steps: Any, resample: Any = None
    ) -> tuple[Any, Any, Array]:
        """Returns θ, the trainer's state and whether it diverged. `resample` may weigh the rows by their ages."""
        replay, scale = state._own.replay, state._own.scales.rewards
        first = (replay.count * 1009 + jnp.min(state._own.trainer.tree.steps)) * self.batch_size
        places = np.arange(self.batch_size, dtype=np.int32)

        def loss(theta: Any, step: Array) -> Array:
            ages = replay.draw(uniform_hash(first + step * self.batch_size + places), self.discount)
            rows, weights = self._inputs(state, replay.take(ages)), replay.importance(ages)
            losses = self._loss.function(self._means(state, model, theta, rows), rows.rewards, scale.unit)
            losses *= 1 if resample is None else resample(ages).astype(losses.dtype)
            return jnp.vdot(weights / jnp.maximum(jnp.sum(weights), sizes.LEAST_SCALE), losses)

        n = replay.num_rows(self.discount)
        averaged = self._tuning.averaged_share * jnp.minimum(trainer.steps, n * self.train_steps / self.train_every)
        penalties = trainer.penalties(penalty := self._penalty(state), self._tuning.stiffness, n)
        theta, trainer, diverged = self._descent.run(trainer, theta, moved, loss, penalties, num_steps, averaged)
        new_rows = num_steps * self.train_every / max(self.train_steps, 1)
        return theta, trainer.with_rows(theta, new_rows, replay, self.discount, penalty), diverged


class NTKUCB(NeuralUCB):
    """The NTK bandit: a trained network gives the mean, but Z is built from its gradients at θ₀.

    They are taken at the standardised context, which settles as the scales do. With `normalize=False` they never
    move. With `covariance="dual"` or `"full"`, their products are the whole network's tangent kernel.
    """

    _kind = "NTKUCB"
    _takes_gradients_at_start = True
