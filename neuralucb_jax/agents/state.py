"""What an agent remembers, and what it answers."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.names import saved_as
from neuralucb_jax.agents.monitor import Monitor
from neuralucb_jax.contexts.structure import Structure


@dataclasses.dataclass(frozen=True)
class Signature:
    """The static facts that a state was made under."""

    context: Structure  # of one row. It has no dtype, since a user may cast the state
    settings: tuple[tuple[str, str], ...]
    agent: Any = dataclasses.field(default=None, compare=False)  # its pytree structure, for `load` to rebuild a Z

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the agent out of a pickle, since its network may be a lambda."""
        return Signature, (self.context, self.settings)

    def row(self, dtype: Any) -> Structure:
        """Describes what a mean takes for one row."""
        return dataclasses.replace(self.context, dtype=jnp.dtype(dtype))


@saved_as(
    params="params",
    covariance="covariance",
    gamma="gamma",
    num_observations="num_observations",
    num_rejected="num_rejected",
    num_diverged="num_diverged",
    _mean="mean",
    _monitor="monitor",
)
class State(struct.PyTreeNode):
    """Everything an agent has learned: an immutable pytree of arrays whose shapes never change. `init` makes one.

    Attributes:
        params: θ. For a network it holds all the variables, the frozen ones too.
            For `LinUCB` it is μ̂: [features], or [arms, features] with a model per arm. For `KernelUCB`
            and `NeuralUCB0` its layout is private.
        covariance: Z⁻¹, in a private layout.
        gamma: γ_t, the radius that multiplies √(gᵀZ⁻¹g).
        num_observations: the rewards learned from. Like the other counts, it stops at 2³¹ − 1, while learning goes on.
        num_rejected: the updates refused for a bad context, action or reward.
        num_diverged: the trainings undone.
    """

    params: Any
    covariance: Any
    gamma: Array
    num_observations: Array
    num_rejected: Array
    num_diverged: Array
    _mean: Any  # the mean's state, less its `params`
    _monitor: Any
    _signature: Signature = struct.field(pytree_node=False, repr=False)


# `State` is public, so its other fields are hidden from users. The library reaches them through these functions alone.


def blank_state(signature: Signature, dtype: Any) -> State:
    """Returns a state that has no mean, no Z and no monitor yet."""
    zero = jnp.zeros((), jnp.int32)
    return State(None, None, jnp.ones((), dtype), zero, zero, zero, None, None, signature)


def signature_of(state: State) -> Signature:
    """Returns the static facts that a state was made under."""
    return state._signature  # noqa: SLF001


def with_signature(state: State, signature: Signature) -> State:
    """Hands a state over to an agent with other static settings."""
    return state.replace(_signature=signature)


def mean_state(state: State) -> Any:
    """Returns the mean's own state."""
    return state._mean.replace(params=state.params)  # noqa: SLF001


def with_mean_state(state: State, mean: Any) -> State:
    """Puts the mean's own state back."""
    return state.replace(params=mean.params, _mean=mean.replace(params=None))


def monitor_of(state: State) -> Monitor:
    """Returns the notes on its rounds."""
    return state._monitor  # noqa: SLF001


def with_monitor(state: State, monitor: Monitor | None) -> State:
    """Puts those notes back."""
    return state.replace(_monitor=monitor)


class Decision(NamedTuple):
    """An agent's choice, and the grounds for it.

    Attributes:
        action: the arm to play, or −1 if none may be played.
        mean: [arms], each arm's predicted reward.
        bonus: [arms], each arm's optimism, in the reward's units.
        propensity: the probability that this action had.
    """

    action: Array
    mean: Array
    bonus: Array
    propensity: Array


class Point(NamedTuple):
    """A choice from an infinite set.

    Attributes:
        context: [features], the point to play.
        mean: its predicted reward.
        bonus: its optimism.
    """

    context: Array
    mean: Array
    bonus: Array
