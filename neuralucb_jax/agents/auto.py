"""`Auto`: `NeuralUCB` beside a ridge regression that shares its replay buffer, its scales and its refits."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import vector
from neuralucb_jax.agents import refit
from neuralucb_jax.agents.blend import mixed
from neuralucb_jax.agents.network import NetworkState
from neuralucb_jax.agents.neural_ucb import NeuralUCB
from neuralucb_jax.agents.state import Prediction, State, row_of
from neuralucb_jax.agents.trained import TrainedAgent
from neuralucb_jax.covariances.base import deviation
from neuralucb_jax.covariances.features import Features
from neuralucb_jax.covariances.full import Full, LastLayer, normal_equations
from neuralucb_jax.training.calibration import faded_sums, in_new_units
from neuralucb_jax.training.losses import SQUARED
from neuralucb_jax.training.regression import regressors
from neuralucb_jax.training.replay import Rows


@saved_as(network="network", ridge="ridge", sums="sums", levels="levels")
class AutoState(struct.PyTreeNode):
    """`params` and `covariance` are pairs, of the regression's and the network's. `gamma` is the network's."""

    network: NetworkState
    ridge: Array  # [n], the λ of each of the regression's inputs
    sums: Array  # [2], those that `Regression.share` takes
    levels: Array  # [3], the regression's noise and its γ, and the network's share of the blend


class Auto(TrainedAgent, kw_only=True):
    """The agent to use when nothing is known: a blend of a ridge regression and `NeuralUCB`, for raw inputs.

    The regression sets its own λ, and becomes each arm's average where the context says nothing. So `Auto` behaves
    like an A/B test's bandit, like a linear one or like a network, whichever the rewards bear out. It takes the
    settings of `Agent`, and those of `NeuralUCB` for its network. `normalize` and `calibrate` hold for both members.

    Args:
        exploration: multiplies both members' usual bonus.
    """

    _kind = "Auto"

    exploration: float = 1.0
    regularization: float = 1.0

    def _defaults(self) -> dict[str, float]:
        return super()._defaults() | {"exploration": 1.0}

    def _start(self, key: Array, blank: State, variables: Any) -> State:
        state, row, heads = self._network._start(key, blank, variables), row_of(blank), self._layout.num_heads
        example = Features.in_blocks(
            regressors(row.zeros(1), heads, row.dtype)[:, None], jnp.zeros((1, 1), jnp.int32), heads
        )
        z = LastLayer(regularization=jnp.asarray(self.regularization)).init(example)
        ridge, levels = jnp.full(z.root.shape[-1], 10, row.dtype), jnp.array([1, 1, 0.5], row.dtype)
        own = AutoState(state._own, ridge, jnp.zeros(2, row.dtype), levels)
        return state.replace(
            params=(jnp.zeros_like(z.root[:, 0]), state.params), covariance=(z, state.covariance), _own=own
        )

    def _predict(self, state: State, contexts: Any, heads: Array) -> Prediction:
        (z, _), scale, (_, gamma, share) = state.covariance, state._own.network.scales.rewards, state._own.levels
        u = z.prepare(Features.in_blocks(_regressors(state, contexts)[:, None], heads, len(z.root)))
        mean, uncertainty = scale.center + scale.spread * z.dot(state.params[0], u), deviation(z.variance(u))
        linear = Prediction(mean, self.exploration * gamma * uncertainty, uncertainty, u)
        neural = self._network._predict(_inner(state), contexts, heads)
        return mixed((1 - share, share), (SQUARED, self._network._loss), (linear, neural))

    def _learn(self, state: State, row: Rows, played: Prediction, valid: Array, later: Any) -> State:
        (linear, neural), own, scale = played.parts, state._own, state._own.network.scales.rewards
        inner = self._network._learn(_inner(state), row, neural, valid, later)
        z, gain = state.covariance[0].add_with_gain(linear.features, valid, keeps_log_det=bool(self.radius))
        error = jnp.where(valid, scale.clipped(row.rewards[0]) - linear.mean[0, 0], 0) / scale.spread
        gap = (self._network._loss.expected(neural.mean[0, 0]) - linear.mean[0, 0]) / scale.spread
        num_rows = inner._own.replay.num_rows(self.discount)
        own = own.replace(sums=faded_sums(own.sums, [error * gap, gap**2], valid & scale.has_varied, num_rows))
        return _outer(inner, state.params[0] + gain * error, z, own)

    def _add_to_z(self, state: State, row: Rows, played: Prediction, valid: Array) -> State:
        inner = self._network._add_to_z(_inner(state), row, played.parts[1], valid)
        return _outer(inner, state.params[0], state.covariance[0].add_if(played.parts[0].features, valid), state._own)

    def _fade(self, state: State, count: Array) -> State:
        faded = self._network._fade(inner := _inner(state), count)
        return state if faded is inner else _outer(faded, state.params[0], state.covariance[0], state._own)

    def _train(self, state: State, is_due: Array, num_steps: Array | None = None) -> State:
        state = repeat(is_due & refit.is_due(self._network, _inner(state)), lambda _, state: self._refit(state), state)
        inner, own, tuning = self._network._descend_in_turns(_inner(state), is_due, num_steps), state._own, self._tuning
        noise, errors, count, heads = own.levels[0], inner._own.errors, state.num_observations, self._layout.num_heads
        if self.radius:
            gamma = noise * self.radius(state.covariance[0].log_det, state.covariance[0].regularization)
        elif errors is None:
            gamma = tuning.regression.exploration * noise
        else:
            terms = tuning.regression.exploration * noise, inner._own.scales.rewards.constancy, count, heads
            gamma = tuning.calibration.gamma(errors, *terms)
        share = tuning.regression.share(own.sums, noise, noise if errors is None else errors.noise)
        levels = vector(noise, inner._own.scales.rewards.spread * gamma, share)
        return _outer(
            inner, state.params[0], state.covariance[0], own.replace(levels=jnp.where(is_due, levels, own.levels))
        )

    def _refit(self, old: State) -> State:
        inner = refit.refit(self._network, _inner(old))
        sums = in_new_units(old._own.sums, old._own.network.scales.rewards, inner._own.scales.rewards)
        return self._with_regression(_outer(inner, old.params[0], old.covariance[0], old._own.replace(sums=sums)))

    def _with_regression(self, state: State) -> State:
        """Solves the regression anew on the replay buffer."""
        z, own, scale = state.covariance[0], state._own, state._own.network.scales.rewards

        def add(sums: Any, rows: Rows, weights: Array) -> Any:
            y, heads = scale.standard(rows.rewards), rows.heads(len(z.root))[:, 0]
            equations = normal_equations(sums[:2], _regressors(state, rows.contexts), heads, weights, weights * y)
            return *equations, sums[2] + jnp.sum(weights * y**2)

        zeros = jnp.zeros_like(z.root), jnp.zeros_like(state.params[0]), jnp.zeros_like(state.gamma)
        gram, moments, squares = own.network.replay.reduce(add, zeros, self.discount)
        z, weights, ridge, noise = self._tuning.regression.fit(z, own.ridge, gram, moments, squares, bool(self.radius))
        return _outer(_inner(state), weights, z, own.replace(ridge=ridge, levels=own.levels.at[0].set(noise)))

    def _with_arms(self, state: State, like: State, change: ArmChange) -> State:
        inner = self._network._with_arms(_inner(state), _inner(like), change)
        if like._own.ridge.shape != state._own.ridge.shape:  # the regression takes another number of columns now
            share = jnp.where(inner._own.replay.stored > 0, state._own.levels[2], 1)  # without rows it predicts nothing
            own = state._own.replace(ridge=like._own.ridge, levels=state._own.levels.at[2].set(share))
            return self._with_regression(_outer(inner, like.params[0], like.covariance[0], own))
        z = state.covariance[0].with_arms(change, like.covariance[0])
        return _outer(inner, change.resized(state.params[0], like.params[0]), z, state._own)

    def _map_networks(self, state: State, function: Callable[[Any, State], State]) -> State:
        inner = self._network._map_networks(_inner(state), function)
        return _outer(inner, state.params[0], state.covariance[0], state._own)

    def _report(self, state: State) -> dict[str, Array]:
        ridge, share = state.covariance[0].regularization * jnp.median(state._own.ridge), state._own.levels[2]
        return {"penalty": vector(ridge, self._network._penalty(_inner(state))), "weights": vector(1 - share, share)}

    def _clock(self, state: State) -> Array:
        return state._own.network.replay.count

    def _clipped(self, state: State, reward: Array) -> Array:
        return self._network._clipped(_inner(state), reward)

    def _sized_like(self, state: State) -> Self:
        return self.replace(network=self._network._sized_like(_inner(state)).network)

    @property
    def _network(self) -> NeuralUCB:
        settings: dict[str, Any] = {field.name: getattr(self, field.name) for field in dataclasses.fields(TrainedAgent)}
        del settings["exploration"]
        usual = NeuralUCB(**settings)
        return usual.replace(exploration=self.exploration * usual.exploration)


def _regressors(state: State, contexts: Any) -> Array:
    return regressors(state._own.network.scales.features(contexts), len(state.params[0]), state.gamma.dtype)


def _inner(state: State) -> State:
    """Returns the network's state."""
    return state.replace(params=state.params[1], covariance=state.covariance[1], _own=state._own.network)


def _outer(inner: State, weights: Array, z: Full, own: AutoState) -> State:
    return inner.replace(
        params=(weights, inner.params), covariance=(z, inner.covariance), _own=own.replace(network=inner._own)
    )
