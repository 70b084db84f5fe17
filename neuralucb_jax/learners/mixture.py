"""A mixture of learners, each weighted by how well it predicted rewards before it learned from them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import add_up, fading, saturating_add, sums_before
from neuralucb_jax.learners.base import Due, Encoding, Feedback, Learner, Prediction
from neuralucb_jax.learners.state import State
from neuralucb_jax.training.losses import Loss

TEMPERATURE = 8.0  # four times that of Bayes' rule for normal errors, since no member's model is the truth
LONGEST_RECORD = 1_000_000  # the n from which the memory of errors stops growing, so that float32 can still fade it


def weights_for(errors: Array, variance: Array, count: Any = 1) -> Array:
    """Returns shares in proportion to exp(−L/(Tσ²)), for summed squared errors L that are `count` times `errors`."""
    least = jnp.maximum(variance, jnp.finfo(errors.dtype).tiny)
    return jax.nn.softmax(-jnp.nan_to_num((errors - jnp.min(errors)) / least * count) / TEMPERATURE)


@saved_as(members="members", gammas="gammas", errors="errors", total="total")
class MixtureState(struct.PyTreeNode):
    """The members' own parts, and how well each has predicted. Of n rows, the i-th has the weight (i/n)²."""

    members: tuple[Any, ...]
    gammas: Array  # [members]
    errors: Array  # [members], the weighted mean of the squared errors
    total: Array  # the sum of the rows' weights

    @property
    def weights(self) -> Array:
        """The members' shares."""
        return weights_for(self.errors, jnp.min(self.errors), self.total)


BlendState = State[MixtureState]


def mixed(weights: Any, losses: Sequence[Loss], predictions: Sequence[Prediction]) -> Prediction:
    """Returns the weighted sum of predictions, in the reward's units."""
    each = [
        (*loss.in_reward_units(p.mean, p.width), p.uncertainty) for loss, p in zip(losses, predictions, strict=True)
    ]
    sums = (add_up(weight * x for weight, x in zip(weights, column, strict=True)) for column in zip(*each, strict=True))
    return Prediction(*sums, None, tuple(predictions))  # type: ignore[call-arg, arg-type]


class Mixture(Learner[MixtureState]):
    """`params` and `covariance` are tuples of the members'."""

    members: tuple[Learner[Any], ...]
    exploration: float
    discount: float

    def init(self, key: Array, blank: State[Any], variables: Any) -> BlendState:
        size = len(self.members)
        each = zip(
            self.members,
            jax.random.split(key, size),
            _unpacked(blank) if blank.learner else [blank] * size,
            strict=True,
        )
        own = MixtureState((), blank.gamma, jnp.zeros(size, blank.gamma.dtype), jnp.zeros_like(blank.gamma))
        return _packed(blank.replace(learner=own), [member.init(key, own, variables) for member, key, own in each])

    def encode(self, state: BlendState, contexts: Any, heads: Array) -> Encoding:
        return Encoding(None, [member.encode(own, contexts, heads) for member, own in self._each(state)])

    def predict(self, state: BlendState, encoding: Encoding) -> Prediction:
        each = [member.predict(own, part) for member, own, part in self._each(state, encoding.parts)]
        prediction = mixed(state.learner.weights, [member.likelihood for member in self.members], each)
        return prediction._replace(width=self.exploration * prediction.width)

    def reserve(self, state: BlendState, picks: Feedback, seen: Prediction) -> BlendState:
        return _packed(state, [member.reserve(own, picks, part) for member, own, part in self._each(state, seen.parts)])

    def fade(self, state: BlendState, count: Array) -> BlendState:
        pairs = [(member.fade(own, count), own) for member, own in self._each(state)]
        return state if all(new is old for new, old in pairs) else _packed(state, [new for new, _ in pairs])

    def observe(self, state: BlendState, feedback: Feedback, seen: Prediction) -> BlendState:
        own, valid, rewards = state.learner, feedback.valid, self.clipped(state, feedback.rows.rewards)
        means = [member.likelihood.expected(p.mean[:, 0]) for member, p in zip(self.members, seen.parts, strict=True)]
        largest = jnp.finfo(rewards.dtype).max / sizes.OVERFLOW_MARGIN
        squares = jnp.minimum(jnp.nan_to_num((rewards - jnp.stack(means)) ** 2), largest)
        numbers = state.num_observations - sums_before(valid.astype(jnp.int32), reverse=True)
        n = jnp.clip(numbers, 1, LONGEST_RECORD).astype(rewards.dtype)
        kept, left = fading(jnp.where(valid, (n / (n + 1)) ** 2 * discount.weight(self.discount, 1), 1))
        left = jnp.where(valid, left * feedback.weights, 0)
        total = kept * own.total + jnp.sum(left)
        errors = own.errors + jnp.sum(
            left / jnp.maximum(total, sizes.LEAST_SCALE) * (squares - own.errors[:, None]), axis=1
        )
        states = [member.observe(each, feedback, part) for member, each, part in self._each(state, seen.parts)]
        return _packed(state.replace(learner=own.replace(errors=jnp.abs(errors), total=total)), states)

    def train(self, state: BlendState, due: Due) -> BlendState:
        return _packed(state, [member.train(own, due) for member, own in self._each(state)])

    def resize(self, state: BlendState, like: BlendState, change: ArmChange) -> BlendState:
        return _packed(state, [m.resize(own, other, change) for m, own, other in self._each(state, _unpacked(like))])

    def refreshed(self, state: BlendState) -> BlendState:
        return _packed(state, [member.refreshed(own) for member, own in self._each(state)])

    def simplified(self, state: BlendState) -> BlendState:
        return _packed(state, [member.simplified(own) for member, own in self._each(state)])

    def defer(self, state: BlendState, encoding: Encoding) -> tuple[BlendState, Encoding]:
        pairs = [member.defer(own, part) for member, own, part in self._each(state, encoding.parts)]
        return _packed(state, [own for own, _ in pairs]), Encoding(None, [part for _, part in pairs])

    def settle(self, state: BlendState) -> BlendState:
        return _packed(state, [member.settle(own) for member, own in self._each(state)])

    def map_networks(self, state: BlendState, function: Callable[[Any, State[Any]], State[Any]]) -> BlendState:
        return _packed(state, [member.map_networks(own, function) for member, own in self._each(state)])

    def report(self, state: BlendState) -> dict[str, Array]:
        reports = [member.report(own) for member, own in self._each(state)]
        weights = [
            share * report.get("weights", 1) for share, report in zip(state.learner.weights, reports, strict=True)
        ]
        return {"penalty": jnp.hstack([report["penalty"] for report in reports]), "weights": jnp.hstack(weights)}

    def accepts(self, rewards: Array) -> Array:
        return functools.reduce(jnp.logical_and, (member.accepts(rewards) for member in self.members))

    def clipped(self, state: BlendState, rewards: Array) -> Array:
        return functools.reduce(lambda rewards, pair: pair[0].clipped(pair[1], rewards), self._each(state), rewards)

    def clock(self, state: BlendState) -> Array:
        return next((member.clock(own) for member, own in self._each(state) if member.period), super().clock(state))

    @property
    def period(self) -> int:
        return max(member.period for member in self.members)

    @property
    def num_pieces(self) -> int:
        """So that even one batch shows which member learns best."""
        return sizes.WAVE_ROWS

    @property
    def has_network(self) -> bool:
        return any(member.has_network for member in self.members)

    def _each(self, state: BlendState, *others: Sequence[Any]) -> Any:
        """Yields each member with its state, and its entry of each of the `others`."""
        return zip(self.members, _unpacked(state), *others, strict=True)


def _unpacked(state: BlendState) -> list[State[Any]]:
    """Returns each member's state. They share the blend's counts, except that each counts its divergences from 0."""
    each = zip(state.params, state.covariance, state.learner.gammas, state.learner.members, strict=True)
    shared = state.replace(num_diverged=jnp.zeros_like(state.num_diverged))
    return [shared.replace(params=params, covariance=z, gamma=gamma, learner=own) for params, z, gamma, own in each]


def _packed(state: BlendState, members: Sequence[State[Any]]) -> BlendState:
    own = state.learner.replace(members=tuple(m.learner for m in members), gammas=jnp.stack([m.gamma for m in members]))
    return state.replace(
        params=tuple(member.params for member in members),
        covariance=tuple(member.covariance for member in members),
        num_diverged=saturating_add(state.num_diverged, jnp.stack([member.num_diverged for member in members])),
        learner=own,
    )
