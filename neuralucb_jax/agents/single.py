"""The posterior of one mean and one width."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.discount import AnyDiscount, NoDiscount
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax.agents.posterior import JointPicks, Member, Picks
from neuralucb_jax.agents.state import Signature, State, blank_state, mean_state, with_mean_state
from neuralucb_jax.means.base import Batch, FeatureLearner, Mean, Prediction, Pretrainable, Rows, TrainedMean
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.widths.ids import IdScratch


@dataclasses.dataclass(frozen=True)
class MeanAndWidth:
    """Gives each arm a mean, and the width exploration · γ · √(gᵀZ⁻¹g)."""

    mean: Mean
    exploration: Any
    regularization: Any
    radius: ConfidenceRadius | None
    discount: AnyDiscount
    optimization_error: Callable[[Array, Array], Array] | None = None  # added to γ, given the observations and λ

    def init(self, key: Array, signature: Signature, dtype: Any, variables: Any) -> State:
        start = self.mean.starting_from(variables) if isinstance(self.mean, Pretrainable) else self.mean
        mean, covariance = start.init(key, signature.row(dtype), jnp.asarray(self.regularization))
        return self.with_gamma(with_mean_state(blank_state(signature, dtype), mean).replace(covariance=covariance))

    @property
    def has_network(self) -> bool:
        return isinstance(self.mean, Pretrainable) and self.mean.has_network

    def predict(self, state: State, contexts: Any, heads: Array) -> Prediction:
        return self.mean.predict(mean_state(state), state.covariance, contexts, heads)

    def models(self, state: State, prediction: Prediction | None = None) -> list[Member]:
        return [Member(self, state, prediction, 1.0)]

    def vectors(self, prediction: Prediction) -> Array:
        if prediction.features.kernel is not None:
            raise ValueError("This agent works with a kernel, so it has no finite vectors to return.")
        features = prediction.features
        return (features if prediction.stretch is None else features.scaled(prediction.stretch)).flat()

    def scratch(self, state: State, prediction: Prediction, num_picks: int) -> Picks:
        z, features = state.covariance, prediction.features
        own = _OnePick(z.variance(features)) if num_picks == 1 else z.scratch(features, num_picks)
        return JointPicks((own, *(IdScratch.create(ids, num_picks) for ids in prediction.ids)))

    def with_picks(self, state: State, rows: Rows, prediction: Prediction, valid: Array) -> State:
        if prediction.ids and isinstance(self.mean, FeatureLearner):
            state = with_mean_state(state, self.mean.with_ids(mean_state(state), rows, valid))
        return state.replace(covariance=state.covariance.add(prediction.features, valid, 1.0))

    def in_order(self, state: State, prediction: Prediction, counts: Array) -> Prediction:
        if isinstance(self.discount, NoDiscount) or self.steady_rounds == 1:
            return prediction
        return self._trained.in_order(mean_state(state), prediction, counts)

    def width(self, state: State, prediction: Prediction, picks: JointPicks, row: Any) -> Array:
        return self.exploration * state.gamma * self.uncertainty(prediction, picks, row)

    def uncertainty(self, prediction: Prediction, picks: Any, row: Any) -> Array:
        """Returns the widths [arms] of one row, without their multipliers."""
        own, *categories = picks.members
        # Widths are added, and not variances, so that one which all arms share does not drown their differences.
        width = sum((ids.width(row) for ids in categories), _root(own.variance(row)))
        return width if prediction.stretch is None else width * prediction.stretch[row]

    def in_reward_units(self, mean: Array, width: Array) -> tuple[Array, Array]:
        return self.mean.loss.in_reward_units(mean, width)

    def accepts(self, state: State, prediction: Prediction, rewards: Array | None) -> Array:
        longest = jnp.finfo(state.gamma.dtype).max / sizes.OVERFLOW_MARGIN
        is_short = prediction.features.squared_norm() <= longest * jnp.minimum(state.covariance.regularization, 1)
        return is_short if rewards is None else is_short & self.mean.loss.accepts(rewards)

    def clipped(self, state: State, rewards: Array) -> Array:
        return self._trained.clipped(mean_state(state), rewards) if self.is_trained else rewards

    def learn(self, state: State, rows: Rows, prediction: Prediction, valid: Array) -> State:
        total = jnp.sum(valid)
        factors = self.discount.weight(total - jnp.cumsum(valid)) ** 0.5
        features = prediction.features.scaled(factors)
        batch = Batch(rows, valid, prediction.mean[:, 0], features, factors, self.discount.weight(total))
        mean, covariance = self.mean.learn(mean_state(state), state.covariance, batch)
        state = with_mean_state(state, mean).replace(covariance=covariance)
        return state.replace(gamma=jnp.where(jnp.any(valid), self.with_gamma(state).gamma, state.gamma))

    def hidden_share(self, state: State) -> Array | float:
        count = state.num_observations.astype(state.gamma.dtype)
        return self._trained.hidden_share(mean_state(state), count) if self.is_trained else 0.0

    def with_arms(self, state: State, new: Self, like: State, change: ArmChange) -> State:
        mean = self.mean.with_arms(mean_state(state), mean_state(like), change)
        # The exploration of a blend's own network follows the number of arms, but the bonuses must not jump.
        ratio = jnp.where(self.exploration == new.exploration, 1, self.exploration / jnp.asarray(new.exploration))
        covariance = state.covariance.with_arms(change, like.covariance)
        return with_mean_state(state, mean).replace(covariance=covariance, gamma=state.gamma * ratio)

    def merge(self, function: Callable[[Any, State, State], State], state: State, other: State) -> State:
        return function(self, state, other)

    @property
    def is_trained(self) -> bool:
        return isinstance(self.mean, TrainedMean)

    @property
    def steady_rounds(self) -> int:
        moves = self.radius or self.optimization_error  # γ then follows Z
        return self._trained.train_every if self.is_trained and not moves else 1

    def steady_rounds_left(self, state: State) -> Array:
        left, headroom = self._trained.steady_rounds_left(mean_state(state)), state.covariance.headroom()
        return left if headroom is None else jnp.minimum(left, headroom + 1)

    def trainings_due(self, before: State, state: State) -> Array:
        return self._trained.trainings_due(mean_state(before), mean_state(state))

    def trainings_for(self, num_rows: Array) -> Array:
        return self._trained.trainings_for(num_rows)

    def train(self, state: State, num_steps: Any) -> State:
        own, count = mean_state(state), state.num_observations
        own, covariance, diverged = self._trained.train(own, state.covariance, count, num_steps)
        state = state.replace(covariance=covariance, num_diverged=saturating_add(state.num_diverged, diverged))
        return self.with_gamma(with_mean_state(state, own))

    @property
    def _trained(self) -> TrainedMean:
        assert isinstance(self.mean, TrainedMean)
        return self.mean

    def with_gamma(self, state: State) -> State:
        """Brings γ up to date."""
        covariance = state.covariance
        radius = self.radius(covariance.log_det, covariance.regularization) if self.radius else None
        gamma = self.mean.gamma(mean_state(state), radius)
        if self.optimization_error:
            gamma += self.optimization_error(state.num_observations, covariance.regularization)
        return state.replace(gamma=jnp.asarray(gamma, state.gamma.dtype))


@jax.custom_jvp
def _root(variance: Array) -> Array:
    """Returns the square root, whose derivative at 0 is taken to be 0."""
    return jnp.sqrt(variance)


_root.defjvps(lambda change, root, variance: change * jnp.where(root > 0, 0.5 / root, 0))


class _OnePick(NamedTuple):
    """A scratch Z for a pick that no other follows, so that nothing needs counting."""

    variances: Array  # [rows, arms]

    def variance(self, row: Array) -> Array:
        return self.variances[row]

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:  # type: ignore[override]
        return self
