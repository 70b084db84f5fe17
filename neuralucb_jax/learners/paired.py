"""The learner of `Auto`: the default one beside a ridge regression that shares its rows, its scales and its refits."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax._core.trees import vector
from neuralucb_jax.contexts.structure import categories_of
from neuralucb_jax.covariances.base import measured
from neuralucb_jax.covariances.features import Features
from neuralucb_jax.covariances.full import LastLayer, normal_equations
from neuralucb_jax.learners.adaptive import Adaptive
from neuralucb_jax.learners.base import Due, Encoding, Feedback, Learner, Prediction
from neuralucb_jax.learners.mixture import mixed, weights_for
from neuralucb_jax.learners.online import AdaptiveState, OnlineState
from neuralucb_jax.learners.refit import targets
from neuralucb_jax.learners.state import State
from neuralucb_jax.networks.inputs import places_of
from neuralucb_jax.training.calibration import faded_sums, in_new_units
from neuralucb_jax.training.effects import IdEffects
from neuralucb_jax.training.level import in_reward_units
from neuralucb_jax.training.losses import SQUARED
from neuralucb_jax.training.regression import regressors
from neuralucb_jax.training.replay import Rows


@saved_as(network="network", ridge="ridge", sums="sums", levels="levels", effects="effects")
class PairedState(struct.PyTreeNode):
    """`params` and `covariance` are pairs, of the regression's and the network's. `gamma` is the network's."""

    network: AdaptiveState
    ridge: Array  # [n], the λ of each of the regression's inputs
    # For the regression's error e and the network's distance d from it, the squared errors differ by 2ed − d².
    sums: Array  # [2], the fading sums of e·d and d²
    levels: Array  # [4], the regression's noise and its γ, the network's share of the blend, and the doubt about that
    effects: Any = None  # of the large categories in the regression, if there are any


AutoState = State[PairedState]


class Paired(Learner[PairedState]):
    """The two are weighed as the members of a `Mixture` are, at each training."""

    network: Adaptive
    exploration: float  # of the regression

    def init(self, key: Array, blank: State[Any], variables: Any) -> AutoState:
        inner = self.network.init(key, blank if blank.learner is None else _inner(blank), variables)
        row, heads = blank.row, self.network.network.num_heads
        example = regressors(row.zeros(1), heads, row.dtype)[:, None]
        z = LastLayer(regularization=jnp.asarray(self.network.regularization))
        z = z.init(Features.in_blocks(example, jnp.zeros((1, 1), jnp.int32), heads))
        ridge, levels = jnp.full(z.root.shape[-1], 10, row.dtype), jnp.array([1, 1, 0.5, 0], row.dtype)
        own = PairedState(inner.learner, ridge, jnp.zeros(2, row.dtype), levels, IdEffects.create(row, heads))
        return _with_inner(blank.replace(params=(jnp.zeros_like(z.root[:, 0]),), covariance=(z,), learner=own), inner)

    def encode(self, state: AutoState, contexts: Any, heads: Array) -> Encoding:
        u = Features.in_blocks(_regressors(state, contexts)[:, None], heads, len(state.params[0]))
        effects = None
        if state.learner.effects:  # only a training changes them
            found = (jnp.sum(x, axis=0) for x in state.learner.effects.posterior(_places(contexts), _noise(state)))
            effects = tuple(jnp.take_along_axis(x, heads, axis=1) for x in found)
        return Encoding(u, (self.network.encode(_inner(state), contexts, heads), effects))

    def predict(self, state: AutoState, encoding: Encoding) -> Prediction:
        z, scale = state.covariance[0], state.learner.network.scales.rewards
        _, gamma, share, doubt = state.learner.levels
        u, uncertainty = measured(z, encoding.features)
        mean = self._centre(state) + scale.spread * z.dot(state.params[0], u)
        linear = Prediction(mean, self.exploration * gamma * uncertainty, uncertainty, u)
        if effects := encoding.parts[1]:
            linear = linear._replace(mean=mean + effects[0], width=linear.width + self.exploration * effects[1] ** 0.5)
        neural = self.network.predict(_inner(state), encoding.parts[0])
        blend = mixed((1 - share, share), (SQUARED, self.network.loss), (linear, neural))
        if len(state.params[0]) > 1:
            return blend
        # One line through all arms' features may point away from the best, and the played arms would never show it.
        gap = self.network.loss.expected(neural.mean) - linear.mean
        hope = jnp.maximum(jnp.minimum(doubt, 1 - share) * gap, -jnp.minimum(doubt, share) * gap)
        return blend._replace(width=blend.width + self.exploration * hope)

    def reserve(self, state: AutoState, picks: Feedback, seen: Prediction) -> AutoState:
        state = _with_inner(state, self.network.reserve(_inner(state), picks, seen.parts[1]))
        return _with_regression(
            state, state.params[0], state.covariance[0].add_picks(seen.parts[0].features, picks.valid)
        )

    def fade(self, state: AutoState, count: Array) -> AutoState:
        faded = self.network.fade(inner := _inner(state), count)
        return state if faded is inner else _with_inner(state, faded)

    def observe(self, state: AutoState, feedback: Feedback, seen: Prediction) -> AutoState:
        (linear, neural), (rows, valid, weights, _), before = seen.parts, feedback, state.learner.network
        centre = self._centre(state)
        state, scale = _with_inner(state, self.network.observe(_inner(state), feedback, neural)), before.scales.rewards
        errors = (scale.clipped(rows.rewards) - linear.mean[:, 0] - (self._centre(state) - centre)) / scale.spread
        gaps = (self.network.loss.expected(neural.mean[:, 0]) - linear.mean[:, 0]) / scale.spread
        u, keeps_log_det = linear.features.scaled(weights**0.5), bool(self.network.recipe.radius)
        z, step = state.covariance[0].regress(u, valid, weights**0.5 * errors, keeps_log_det)
        weights, numbers = (
            weights / state.learner.network.replay.mean_weight,
            before.replay.num_rows_after(valid, self.network.discount),
        )
        sums = faded_sums(state.learner.sums, [errors * gaps, gaps**2], valid & scale.has_varied, weights, numbers)
        if effects := state.learner.effects:
            effects = effects.replace(new=saturating_add(effects.new, valid))
        return _with_regression(state, state.params[0] + step, z, sums=sums, effects=effects)

    def train(self, state: AutoState, due: Due) -> AutoState:
        network, is_due = self.network, due.times > 0
        state = repeat(is_due & network.needs_refit(_inner(state)), lambda _, state: self._refitted(state), state)
        state = self._with_effects(state, is_due) if state.learner.effects else state
        return self._weighed(_with_inner(state, network.recipe.train(network, _inner(state), due)), is_due)

    def resize(self, state: AutoState, like: AutoState, change: ArmChange) -> AutoState:
        state = _with_inner(state, self.network.resize(_inner(state), _inner(like), change))
        state = state.replace(
            learner=state.learner.replace(effects=change.resized(state.learner.effects, like.learner.effects, 0))
        )
        if like.learner.ridge.shape == state.learner.ridge.shape:
            z = state.covariance[0].with_arms(change, like.covariance[0])
            return _with_regression(state, change.resized(state.params[0], like.params[0]), z)
        # The regression takes another number of columns now. Without rows it predicts nothing.
        own = state.learner
        levels = own.levels.at[2].set(jnp.where(own.network.replay.stored > 0, own.levels[2], 1))
        return self._solved(
            _with_regression(state, like.params[0], like.covariance[0], ridge=like.learner.ridge, levels=levels)
        )

    def refreshed(self, state: AutoState) -> AutoState:
        state = self._refitted(state)
        return self._weighed(_with_inner(state, self.network.with_gamma(_inner(state))), True)

    def simplified(self, state: AutoState) -> AutoState:
        return _with_inner(state, self.network.simplified(_inner(state)))

    def defer(self, state: AutoState, encoding: Encoding) -> tuple[AutoState, Encoding]:
        inner, parts = self.network.defer(_inner(state), encoding.parts[0])
        return _with_inner(state, inner), encoding._replace(parts=(parts, encoding.parts[1]))

    def settle(self, state: AutoState) -> AutoState:
        return _with_inner(state, self.network.settle(_inner(state)))

    def map_networks(self, state: AutoState, function: Callable[[Any, State[Any]], State[Any]]) -> AutoState:
        return _with_inner(state, self.network.map_networks(_inner(state), function))

    def report(self, state: AutoState) -> dict[str, Array]:
        ridge, share = state.covariance[0].regularization * jnp.median(state.learner.ridge), state.learner.levels[2]
        penalty = self.network.report(_inner(state))["penalty"]
        return {"penalty": vector(ridge, penalty), "weights": vector(1 - share, share)}

    def accepts(self, rewards: Array) -> Array:
        return self.network.accepts(rewards)

    def clipped(self, state: AutoState, rewards: Array) -> Array:
        return self.network.clipped(_inner(state), rewards)

    def clock(self, state: AutoState) -> Array:
        return self.network.clock(_inner(state))

    @property
    def period(self) -> int:
        return self.network.period

    @property
    def has_network(self) -> bool:
        return True

    def _centre(self, state: AutoState) -> Array:
        """Returns the reward that a regression without weights would predict."""
        own, scale = state.learner.network, state.learner.network.scales.rewards
        return scale.center + (0 if own.level is None else in_reward_units(own.level, self.network.loss, scale))

    def _with_effects(self, state: AutoState, only_if: Array) -> AutoState:
        """Shows the large categories the regression's residuals on the new rows."""
        own, replay, size = state.learner, state.learner.network.replay, sizes.NEW_ID_ROWS
        new = jnp.minimum(own.effects.new, jnp.minimum(replay.stored, replay.recent)) * only_if

        def add(index: Array, effects: IdEffects) -> IdEffects:
            ages = index * size + jnp.arange(size, dtype=jnp.int32)
            rows, weights = replay.take(ages), jnp.where(ages < new, replay.importance(ages), 0)
            heads = rows.heads(len(state.params[0]))[:, 0]
            errors = targets(self.network, _inner(state), rows)
            errors -= jnp.sum(_regressors(state, rows.contexts) * state.params[0][heads], axis=1)
            errors = jnp.where(ages < new, own.network.scales.rewards.spread * errors, 0)
            return effects.add(_places(rows.contexts), heads, errors, weights, _noise(state))

        effects = repeat(-(-new // size), add, own.effects)
        return state.replace(learner=own.replace(effects=effects.replace(new=jnp.where(only_if, 0, effects.new))))

    def _weighed(self, state: AutoState, only_if: Any) -> AutoState:
        """Sets the regression's γ and the members' shares."""
        inner, own, z, recipe = _inner(state), state.learner, state.covariance[0], self.network.recipe
        part = recipe.tuning.regression
        noise = own.levels[0]
        if recipe.radius:
            gamma = noise * recipe.radius(z.log_det, z.regularization)
        else:
            gamma = part.exploration * noise
            gamma = recipe.calibrated(self.network, inner, gamma) if recipe.calibrates else gamma
        other = inner.learner.errors.noise if recipe.calibrates else noise
        errors = vector(2 * own.sums[0], own.sums[1]) + part.prior_rows * vector(noise, other) ** 2
        share = weights_for(errors, jnp.minimum(noise, other) ** 2)[1]
        doubt = part.doubt * other / jnp.sqrt(own.sums[1] + part.prior_rows * other**2)
        levels = vector(noise, inner.learner.scales.rewards.spread * gamma, share, doubt)
        return state.replace(learner=own.replace(levels=jnp.where(only_if, levels, own.levels)))

    def _refitted(self, old: AutoState) -> AutoState:
        state = _with_inner(old, self.network.refitted(_inner(old)))
        sums = in_new_units(old.learner.sums, *(x.learner.network.scales.rewards for x in (old, state)))
        if (effects := old.learner.effects) and discount.fades(rate := self.network.discount):
            effects = effects.faded(discount.weight(rate, old.learner.network.unfitted))
        return self._solved(state.replace(learner=state.learner.replace(sums=sums, effects=effects)))

    def _solved(self, state: AutoState) -> AutoState:
        """Solves the regression anew on the replay buffer."""
        z, own, recipe = state.covariance[0], state.learner, self.network.recipe

        def add(sums: Any, rows: Rows, weights: Array) -> Any:
            y, heads = targets(self.network, _inner(state), rows), rows.heads(len(z.root))[:, 0]
            equations = normal_equations(sums[:2], _regressors(state, rows.contexts), heads, weights, weights * y)
            return *equations, sums[2] + jnp.sum(weights * y**2)

        zeros = jnp.zeros_like(z.root), jnp.zeros_like(state.params[0]), jnp.zeros_like(state.gamma)
        gram, moments, squares = own.network.replay.reduce(add, zeros, self.network.discount)
        z, weights, ridge, noise = recipe.tuning.regression.fit(
            z, own.ridge, gram, moments, squares, bool(recipe.radius)
        )
        return _with_regression(state, weights, z, ridge=ridge, levels=own.levels.at[0].set(noise))


def _places(contexts: Any) -> list[Array]:
    return list(map(places_of, categories_of(contexts)))


def _noise(state: AutoState) -> Array:
    """Returns the variance of the regression's errors."""
    return (state.learner.levels[0] * state.learner.network.scales.rewards.spread) ** 2


def _regressors(state: AutoState, contexts: Any) -> Array:
    return regressors(state.learner.network.scales.features(contexts), len(state.params[0]), state.gamma.dtype)


def _inner(state: State[Any]) -> OnlineState:
    """Returns the network's state."""
    return state.replace(params=state.params[1], covariance=state.covariance[1], learner=state.learner.network)


def _with_inner(state: AutoState, inner: State[Any]) -> AutoState:
    params, covariance = (state.params[0], inner.params), (state.covariance[0], inner.covariance)
    return inner.replace(params=params, covariance=covariance, learner=state.learner.replace(network=inner.learner))


def _with_regression(state: AutoState, weights: Array, z: Any, **own: Any) -> AutoState:
    params, covariance = (weights, state.params[1]), (z, state.covariance[1])
    return state.replace(params=params, covariance=covariance, learner=state.learner.replace(**own))
