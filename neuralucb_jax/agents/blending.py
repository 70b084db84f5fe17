"""Mixes several posteriors, each weighted by how well it predicted rewards before it learned from them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.loops import scan
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import add_up, saturating_add
from neuralucb_jax._core.trees import tree_where, zeroed
from neuralucb_jax.agents.posterior import JointPicks, Member, Picks, Posterior
from neuralucb_jax.agents.state import Signature, State, blank_state, mean_state, with_mean_state
from neuralucb_jax.means.base import Prediction, Rows


@saved_as(errors="errors", total="total", weights="weights", doubt="doubt")
class Record(NamedTuple):
    """How well each member has predicted the recent rewards."""

    errors: Array  # [members], the weighted mean of the squared errors
    total: Array  # the sum of the rows' weights in that mean
    weights: Array  # [members], which follow the errors whenever a member's mean moves
    doubt: Array  # the share of the bonuses' weight that is spread evenly, since errors say nothing of hidden rewards


@saved_as(params="params", means="members", gammas="gammas", record="record")
class BlendState(struct.PyTreeNode):
    """The members' own states. The tuple of their Z is the blend's `covariance`."""

    params: Any
    means: tuple[Any, ...]  # each less its `params`
    gammas: Array  # [members]
    record: Record


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Its mean and its width are the weighted sums of the members' means and bonuses, in the reward's units.

    A member with the summed squared error L has a weight in proportion to exp(−L/(Tσ²)), where σ² is the best
    member's mean squared error and T is `tuning.BLEND_TEMPERATURE`. The `features` of its predictions are the members'
    predictions.
    """

    members: tuple[Posterior, ...]
    num_heads: int
    exploration: Any
    discount: AnyDiscount

    def init(self, key: Array, signature: Signature, dtype: Any, variables: Any) -> State:
        size = len(self.members)
        keyed = zip(self.members, jax.random.split(key, size), strict=True)
        states = [member.init(key, signature, dtype, variables) for member, key in keyed]
        zero = jnp.zeros((), dtype)
        record = Record(jnp.zeros(size, dtype), zero, jnp.full(size, 1 / size, dtype), zero)
        return _packed(blank_state(signature, dtype), states, record)

    @property
    def has_network(self) -> bool:
        return any(member.has_network for member in self.members)

    def predict(self, state: State, contexts: Any, heads: Array) -> Prediction:
        predictions = tuple(member.predict(own, contexts, heads) for member, own in self._each(state))
        means = [_expected(member, p.mean) for member, p in zip(self.members, predictions, strict=True)]
        return Prediction(_mixed(mean_state(state).record.weights, means), predictions)

    def models(self, state: State, prediction: Prediction | None = None) -> list[Member]:
        predictions = [None] * len(self.members) if prediction is None else prediction.features
        return [
            inner._replace(weight=weight * inner.weight)
            for member, own, predicted, weight in self._each(state, predictions, mean_state(state).record.weights)
            for inner in member.models(own, predicted)
        ]

    def vectors(self, prediction: Prediction) -> Array:
        raise ValueError("A blend has a Z for each member, so it has no single vector for an arm.")

    def scratch(self, state: State, prediction: Prediction, num_picks: int) -> Picks:
        return JointPicks(tuple(m.scratch(s, p, num_picks) for m, s, p in self._each(state, prediction.features)))

    def with_picks(self, state: State, rows: Rows, prediction: Prediction, valid: Array) -> State:
        states = [member.with_picks(own, rows, p, valid) for member, own, p in self._each(state, prediction.features)]
        return _packed(state, states, mean_state(state).record)

    def in_order(self, state: State, prediction: Prediction, counts: Array) -> Prediction:
        each = self._each(state, prediction.features)
        return prediction._replace(features=tuple(member.in_order(own, p, counts) for member, own, p in each))

    def width(self, state: State, prediction: Prediction, picks: JointPicks, row: Any) -> Array:
        bonuses = [
            member.in_reward_units(predicted.mean[row], member.width(own, predicted, own_picks, row))[1]
            for member, own, predicted, own_picks in self._each(state, prediction.features, picks.members)
        ]
        *_, weights, doubt = mean_state(state).record
        return self.exploration * _mixed(weights + doubt * (1 / len(weights) - weights), bonuses)

    def in_reward_units(self, mean: Array, width: Array) -> tuple[Array, Array]:
        return mean, width

    def accepts(self, state: State, prediction: Prediction, rewards: Array | None) -> Array:
        each = (member.accepts(own, p, rewards) for member, own, p in self._each(state, prediction.features))
        return functools.reduce(jnp.logical_and, each)

    def clipped(self, state: State, rewards: Array) -> Array:
        for member, own in self._each(state):
            rewards = member.clipped(own, rewards)
        return rewards

    def learn(self, state: State, rows: Rows, prediction: Prediction, valid: Array) -> State:
        results = [self._learn(m, own, rows, p, valid) for m, own, p in self._each(state, prediction.features)]
        states, means = zip(*results, strict=True)
        record = self._recorded(state, jnp.stack(means, axis=1), rows.rewards, valid)
        learned = _packed(state, states, record)
        # Between trainings the weights stand still like the means, so that a rollout can play those rounds at once.
        is_due = self.trainings_due(state, learned) > 0 if all(m.is_trained for m in self.members) else jnp.any(valid)
        reweighted = _reweighted(record)._replace(doubt=self.hidden_share(learned))
        return _packed(state, states, tree_where(is_due, reweighted, record))

    def hidden_share(self, state: State) -> Array:
        shares = jnp.array([member.hidden_share(own) for member, own in self._each(state)], state.gamma.dtype)
        return jnp.clip(jnp.nan_to_num(jnp.min(shares)), 0, 1)

    def with_arms(self, state: State, new: Any, like: State, change: ArmChange) -> State:
        each = self._each(state, new.members, _unpacked(like))
        return _packed(state, [member.with_arms(*rest, change) for member, *rest in each], mean_state(state).record)

    def merge(self, function: Callable[[Any, State, State], State], state: State, other: State) -> State:
        states = [member.merge(function, own, theirs) for member, own, theirs in self._each(state, _unpacked(other))]
        return _packed(state, states, mean_state(state).record)

    @property
    def steady_rounds(self) -> int:
        return min(member.steady_rounds for member in self.members)

    @property
    def is_trained(self) -> bool:
        return any(member.is_trained for member in self.members)

    def steady_rounds_left(self, state: State) -> Array:
        return functools.reduce(jnp.minimum, (member.steady_rounds_left(own) for member, own in self._each(state)))

    def trainings_due(self, before: State, state: State) -> Array:
        due = (m.trainings_due(old, own) for m, own, old in self._each(state, _unpacked(before)) if m.is_trained)
        return functools.reduce(jnp.maximum, due)

    def trainings_for(self, num_rows: Array) -> Array:
        return functools.reduce(jnp.maximum, (m.trainings_for(num_rows) for m in self.members if m.is_trained))

    def train(self, state: State, num_steps: Any) -> State:
        states = [member.train(own, num_steps) if member.is_trained else own for member, own in self._each(state)]
        return _packed(state, states, mean_state(state).record)

    def _each(self, state: State, *others: Sequence[Any]) -> Any:
        """Yields each member with its state, and its entry of each of the `others`."""
        return zip(self.members, _unpacked(state), *others, strict=True)

    def _learn(
        self, member: Posterior, state: State, rows: Rows, prediction: Prediction, valid: Array
    ) -> tuple[State, Array]:
        """Returns a member's new state, and the reward [rows] that it expected just before it learned each row."""
        if member.is_trained or len(valid) == 1:
            return member.learn(state, rows, prediction, valid), _expected(member, prediction.mean[:, 0])

        def one(state: State, row: tuple[Rows, Array]) -> tuple[State, Array]:
            """A closed-form mean moves with every row, so each needs a new prediction."""
            rows, valid = jax.tree.map(lambda x: x[None], row)
            prediction = zeroed(member.predict(state, rows.contexts, rows.heads(self.num_heads)), unless=valid)
            state, expected = self._learn(member, state, rows, prediction, valid)
            return state, expected[0]

        return scan(one, state, (rows, valid))

    def _recorded(self, state: State, means: Array, rewards: Array, valid: Array) -> Record:
        """Takes in the errors of the members' `means` [rows, members].

        After n rows the i-th has the weight (i/n)ᵖ, so the record covers a constant share of the rounds so far.
        """
        record, later = mean_state(state).record, jnp.sum(valid) - jnp.cumsum(valid)
        errors = (self.clipped(state, rewards)[:, None] - means) ** 2
        index = jnp.clip(state.num_observations - later, 1, tuning.BLEND_LONGEST).astype(means.dtype)
        fading = jnp.where(valid, tuning.RECENCY * jnp.log1p(1 / index), 0)
        # Within a batch a trained member stands still. It is not judged on more rows than it has learned from.
        fair = state.num_observations - jnp.sum(valid) if self.is_trained else len(valid)
        judged = valid & (jnp.cumsum(valid) <= jnp.maximum(fair, max(self.steady_rounds, tuning.BLEND_FIRST_ROWS)))
        shares = jnp.where(judged, jnp.exp(jnp.cumsum(fading) - jnp.sum(fading)) * self.discount.weight(later), 0)
        total = record.total * jnp.exp(-jnp.sum(fading)) * self.discount.weight(jnp.sum(valid)) + jnp.sum(shares)
        change = (shares / jnp.maximum(total, sizes.LEAST_SCALE))[:, None] * (jnp.nan_to_num(errors) - record.errors)
        return record._replace(errors=jnp.nan_to_num(jnp.abs(record.errors + jnp.sum(change, axis=0))), total=total)


def _reweighted(record: Record) -> Record:
    least = jnp.maximum(jnp.min(record.errors), jnp.finfo(record.total.dtype).tiny)
    excess = jnp.nan_to_num((record.errors - jnp.min(record.errors)) / least * record.total)
    return record._replace(weights=jax.nn.softmax(-excess / tuning.BLEND_TEMPERATURE))


def _expected(member: Posterior, mean: Array) -> Array:
    return member.in_reward_units(mean, jnp.zeros_like(mean))[0]


def _mixed(weights: Array, values: Sequence[Array]) -> Array:
    return add_up(weight * value for weight, value in zip(weights, values, strict=True))


def _unpacked(state: State) -> list[State]:
    """Returns each member's state. They share the blend's counts, except that each counts its divergences from 0."""
    own, shared = mean_state(state), state.replace(num_diverged=jnp.zeros_like(state.num_diverged))
    return [
        with_mean_state(shared.replace(covariance=covariance, gamma=gamma), mean.replace(params=params))
        for params, mean, gamma, covariance in zip(own.params, own.means, own.gammas, state.covariance, strict=True)
    ]


def _packed(state: State, members: Sequence[State], record: Record) -> State:
    means = tuple(mean_state(member).replace(params=None) for member in members)
    own = BlendState(tuple(m.params for m in members), means, jnp.stack([m.gamma for m in members]), record)
    num_diverged = saturating_add(state.num_diverged, jnp.stack([member.num_diverged for member in members]))
    return with_mean_state(state, own).replace(
        covariance=tuple(m.covariance for m in members), num_diverged=num_diverged
    )
