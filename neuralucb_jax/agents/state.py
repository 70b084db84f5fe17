"""What an agent remembers, and what it answers."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import num_bytes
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

    def __hash__(self) -> int:
        return hash(self.settings)

    def row(self, dtype: Any) -> Structure:
        """Describes one row of this dtype."""
        return dataclasses.replace(self.context, dtype=jnp.dtype(dtype))


@saved_as(
    params="params",
    covariance="covariance",
    gamma="gamma",
    num_observations="num_observations",
    num_rejected="num_rejected",
    num_diverged="num_diverged",
    _own="mean",
    _monitor="monitor",
)
class State(struct.PyTreeNode):
    """Everything an agent has learned: an immutable pytree of arrays whose shapes never change. `init` makes one.

    Attributes:
        params: θ. For a network it holds all the variables, the frozen ones too, as of the last training.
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
    _own: Any  # whatever else its kind of agent needs
    _monitor: Any
    _signature: Signature = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        arrays = [leaf for leaf in jax.tree.leaves(self) if hasattr(leaf, "dtype")]
        parts = [f"{len(arrays)} arrays", f"{num_bytes(arrays) / 1e6:,.2f} MB"]
        if shape := getattr(self.gamma, "shape", ()):
            parts.append(f"stacked {shape}")
        elif isinstance(self.gamma, Array | np.ndarray) and not any(isinstance(x, jax.core.Tracer) for x in arrays):
            parts += [f"{name}={getattr(self, name)}" for name in ("num_observations", "num_rejected", "num_diverged")]
        return f"<State of {dict(self._signature.settings)['agent']}: {', '.join(parts)}>"


def signature_of(state: State) -> Signature:
    """Returns the static facts that a state was made under."""
    return state._signature


def plays_of(state: State) -> Array:
    """Returns how many rewards each arm has had, for an agent with `num_arms`."""
    return state._monitor.plays


def moments_of(state: State) -> Array:
    """Returns the total weight, the mean and the variance of the last several thousand rewards."""
    return state._monitor.moments


def row_of(state: State) -> Structure:
    """Describes one row of a state's contexts."""
    return state._signature.row(state.gamma.dtype)


class Prediction(NamedTuple):
    """What is known of some arms. Every array starts with [rows, arms], or [rows, 1] if the arms share it."""

    mean: Array  # as the rule sees it
    width: Array  # exploration · γ · uncertainty, in the units of the mean
    uncertainty: Array  # √(gᵀZ⁻¹g)
    features: Any  # the vectors g, prepared by Z
    parts: Any = None  # whatever else the agent needs in order to learn from these arms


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
