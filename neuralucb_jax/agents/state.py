"""What an agent remembers, and what it answers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array


class Signature(NamedTuple):
    """The static facts that a state was made under."""

    context_shape: tuple[int, ...]  # of the shared context, or of one arm's
    settings: tuple[tuple[str, str], ...]


class State(struct.PyTreeNode):
    """Everything an agent has learned: an immutable pytree of arrays whose shapes never change. `init` makes one.

    Attributes:
        params: θ. For `LinUCB` it is μ̂: [features], or [arms, features] with a model per arm. For `KernelUCB`
            and `NeuralUCB0` its layout is private.
        covariance: Z⁻¹, in a private layout.
        gamma: γ_t, the radius that multiplies √(gᵀZ⁻¹g).
        num_observations: the rewards learned from.
        num_rejected: the updates refused for a bad context, action or reward.
        num_diverged: the trainings undone.
    """

    params: Any
    covariance: Any
    gamma: Array
    num_observations: Array
    num_rejected: Array
    num_diverged: Array
    _training: Any  # what else the model needs
    _signature: Signature = struct.field(pytree_node=False, repr=False)

    @property
    def _context(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self._signature.context_shape, self.gamma.dtype)

    def _blank_row(self) -> tuple[Array, Array]:
        """Returns one context [1, ...] and one head [1, 1], for finding shapes."""
        return jnp.zeros_like(self._context)[None], jnp.zeros((1, 1), jnp.int32)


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
