"""A mixture of agents, each weighted by how well it predicted rewards before it learned from them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import add_up, saturating_add
from neuralucb_jax.agents.base import Agent, overrides
from neuralucb_jax.agents.guest import Guest, as_pytree
from neuralucb_jax.agents.playing import has_own_methods
from neuralucb_jax.agents.state import Prediction, State
from neuralucb_jax.training.replay import Rows

TEMPERATURE = 8.0  # four times that of Bayes' rule for normal errors, since no member's model is the truth
LONGEST_RECORD = 1_000_000  # the n from which the memory of errors stops growing, so that float32 can still fade it


@saved_as(members="members", gammas="gammas", errors="errors", total="total")
class BlendState(struct.PyTreeNode):
    """The members' own parts, and how well each has predicted. Of n rows, the i-th has the weight (i/n)²."""

    members: tuple[Any, ...]
    gammas: Array  # [members]
    errors: Array  # [members], the weighted mean of the squared errors
    total: Array  # the sum of the rows' weights

    @property
    def weights(self) -> Array:
        """In proportion to exp(−L/(Tσ²)), for a member's summed squared error L and the best mean one σ²."""
        least = jnp.maximum(jnp.min(self.errors), jnp.finfo(self.total.dtype).tiny)
        return jax.nn.softmax(-jnp.nan_to_num((self.errors - jnp.min(self.errors)) / least * self.total) / TEMPERATURE)


def mixed(weights: Any, losses: Sequence[Any], predictions: Sequence[Prediction]) -> Prediction:
    """Returns the weighted sum of predictions, in the reward's units."""
    each = [
        (*loss.in_reward_units(p.mean, p.width), p.uncertainty) for loss, p in zip(losses, predictions, strict=True)
    ]
    sums = (add_up(weight * x for weight, x in zip(weights, column, strict=True)) for column in zip(*each, strict=True))
    return Prediction(*sums, None, tuple(predictions))  # type: ignore[call-arg, arg-type]


class Blend(Agent):
    """Mixes the means and the bonuses of several agents, and favours those that predict the rewards best.

    All members learn from every reward, and a row that one rejects is rejected by all. Each is judged by its squared
    errors on rewards that it had not yet learned from, over about the last third of the rounds. The blend's own `rule`
    decides. Its `exploration`, `regularization` and `discount` multiply the members', and a `radius` replaces theirs.
    Its state's `params` is the tuple of the members', and its `gamma` is 1, since each member has its own.

    Args:
        members: agents with the same `num_arms`, whose settings a sweep reaches as "members.0.exploration". Networks
            must have the same `train_every`. One of your own needs `init`, `select` and `update`. The blend reads the
            mean and the bonus of its `select`, and leaves its regularisation and its memory to it.
    """

    _kind = "Blend"

    members: Sequence[Any]
    num_arms: int | None = dataclasses.field(default=None, init=False, metadata={"pytree_node": False})

    def __post_init__(self) -> None:
        if not isinstance(self.members, tuple | list) or not self.members:
            raise ValueError(f"members must be a tuple of agents, but it is {self.members!r}.")
        arms = {getattr(member, "num_arms", None) for member in self.members if not _is_guest(member)}
        arms |= {getattr(member, "num_arms", None) for member in self.members} - {None}
        if len(arms) > 1:
            raise ValueError(f"The members must all have the same num_arms, but there are {arms}.")
        self._set("members", tuple(as_pytree("A member", member) for member in self.members))
        self._set("num_arms", arms.pop() if arms else None)
        if len(schedules := {member._train_every for member in self._agents} - {0}) > 1:
            raise ValueError(f"The members train together, so they need the same train_every, but it is {schedules}.")
        super().__post_init__()

    def _start(self, key: Array, blank: State, variables: Any) -> State:
        size, members = len(self.members), self._members
        states = [m._start(key, blank, variables) for m, key in zip(members, jax.random.split(key, size), strict=True)]
        own = BlendState((), blank.gamma, jnp.zeros(size, blank.gamma.dtype), jnp.zeros_like(blank.gamma))
        return _packed(blank.replace(_own=own), states)

    def _predict(self, state: State, contexts: Any, heads: Array) -> Prediction:
        each = [member._predict(own, contexts, heads) for member, own in self._each(state)]
        prediction = mixed(state._own.weights, [member._loss for member in self._agents], each)
        return prediction._replace(width=self.exploration * prediction.width)

    def _learn(self, state: State, row: Rows, played: Prediction, valid: Array, later: Any) -> State:
        own, reward = state._own, self._clipped(state, row.rewards[0])
        means = jnp.stack([m._loss.expected(p.mean[0, 0]) for m, p in zip(self._agents, played.parts, strict=True)])
        n = jnp.clip(state.num_observations, 1, LONGEST_RECORD).astype(own.total.dtype)
        total = own.total * (n / (n + 1)) ** 2 * discount.weight(self.discount, 1) + 1
        squares = jnp.minimum(jnp.nan_to_num((reward - means) ** 2), jnp.finfo(n.dtype).max / sizes.OVERFLOW_MARGIN)
        errors = jnp.where(valid, jnp.abs(own.errors + (squares - own.errors) / total), own.errors)
        states = [m._learn(s, row, p, valid, later) for m, s, p in self._each(state, played.parts)]
        return _packed(state.replace(_own=own.replace(errors=errors, total=jnp.where(valid, total, own.total))), states)

    def _add_to_z(self, state: State, row: Rows, played: Prediction, valid: Array) -> State:
        return _packed(state, [m._add_to_z(s, row, p, valid) for m, s, p in self._each(state, played.parts)])

    def _fade(self, state: State, count: Array) -> State:
        pairs = [(member._fade(own, count), own) for member, own in self._each(state)]
        return state if all(new is old for new, old in pairs) else _packed(state, [new for new, _ in pairs])

    def _train(self, state: State, is_due: Array, num_steps: Array | None = None) -> State:
        return _packed(state, [member._train(own, is_due, num_steps) for member, own in self._each(state)])

    def _clock(self, state: State) -> Array:
        return next(member._clock(own) for member, own in self._each(state) if member._train_every)

    def _with_arms(self, state: State, like: State, change: ArmChange) -> State:
        return _packed(state, [m._with_arms(s, other, change) for m, s, other in self._each(state, _unpacked(like))])

    def _map_networks(self, state: State, function: Callable[[Any, State], State]) -> State:
        return _packed(state, [member._map_networks(own, function) for member, own in self._each(state)])

    def _report(self, state: State) -> dict[str, Array]:
        reports = [member._report(own) for member, own in self._each(state)]
        weights = [
            weight * report.get("weights", 1) for weight, report in zip(state._own.weights, reports, strict=True)
        ]
        return {"penalty": jnp.hstack([report["penalty"] for report in reports]), "weights": jnp.hstack(weights)}

    def _clipped(self, state: State, reward: Array) -> Array:
        return functools.reduce(lambda reward, pair: pair[0]._clipped(pair[1], reward), self._each(state), reward)

    def _accepts(self, reward: Array) -> Array:
        return functools.reduce(jnp.logical_and, (member._accepts(reward) for member in self._agents))

    def _for_arms(self, num_arms: int) -> Self:
        return self.replace(members=[member._for_arms(num_arms) for member in self._agents])

    def _sized_like(self, state: State) -> Self:
        return self.replace(members=[m._sized_like(s) for m, s in zip(self._agents, _unpacked(state), strict=True)])

    @property
    def _train_every(self) -> int:
        return max(member._train_every for member in self._agents)

    @property
    def _has_network(self) -> bool:
        return any(member._has_network for member in self._agents)

    @property
    def _agents(self) -> list[Agent]:
        """The members, each with the steps that a blend calls."""
        return [Guest(self.num_arms, agent=member) if _is_guest(member) else member for member in self.members]

    @property
    def _members(self) -> list[Agent]:
        """The members under the blend's own settings."""
        return [
            member.replace(
                regularization=self.regularization * member.regularization,
                discount=self.discount * member.discount,
                radius=self.radius or member.radius,
            )
            for member in self._agents
        ]

    def _each(self, state: State, *others: Sequence[Any]) -> Any:
        """Yields each member with its state, and its entry of each of the `others`."""
        return zip(self._members, _unpacked(state), *others, strict=True)


def _is_guest(member: Any) -> bool:
    return not isinstance(member, Guest) and (has_own_methods(member) or overrides(member, "init"))


def _unpacked(state: State) -> list[State]:
    """Returns each member's state. They share the blend's counts, except that each counts its divergences from 0."""
    each = zip(state.params, state.covariance, state._own.gammas, state._own.members, strict=True)
    shared = state.replace(num_diverged=jnp.zeros_like(state.num_diverged))
    return [shared.replace(params=params, covariance=z, gamma=gamma, _own=own) for params, z, gamma, own in each]


def _packed(state: State, members: Sequence[State]) -> State:
    return state.replace(
        params=tuple(member.params for member in members),
        covariance=tuple(member.covariance for member in members),
        num_diverged=saturating_add(state.num_diverged, jnp.stack([member.num_diverged for member in members])),
        _own=state._own.replace(members=tuple(m._own for m in members), gammas=jnp.stack([m.gamma for m in members])),
    )
