"""What an agent remembers."""

import dataclasses
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import num_bytes
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.learners.monitor import Monitor

S = TypeVar("S", covariant=True)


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


@saved_as(
    params="params",
    covariance="covariance",
    gamma="gamma",
    num_observations="num_observations",
    num_rejected="num_rejected",
    num_diverged="num_diverged",
    learner="mean",
    monitor="monitor",
)
class State(struct.PyTreeNode, Generic[S]):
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
    learner: S  # whatever else its learner needs. This and the next two are not for users
    monitor: Monitor
    signature: Signature = struct.field(pytree_node=False)

    @property
    def row(self) -> Structure:
        """Describes one row of its contexts."""
        return dataclasses.replace(self.signature.context, dtype=jnp.dtype(self.gamma.dtype))

    def __repr__(self) -> str:
        arrays = [leaf for leaf in jax.tree.leaves(self) if hasattr(leaf, "dtype")]
        parts = [f"{len(arrays)} arrays", f"{num_bytes(arrays) / 1e6:,.2f} MB"]
        if shape := getattr(self.gamma, "shape", ()):
            parts.append(f"stacked {shape}")
        elif isinstance(self.gamma, Array | np.ndarray) and not any(isinstance(x, jax.core.Tracer) for x in arrays):
            parts += [f"{name}={getattr(self, name)}" for name in ("num_observations", "num_rejected", "num_diverged")]
        return f"<State of {dict(self.signature.settings)['agent']}: {', '.join(parts)}>"
