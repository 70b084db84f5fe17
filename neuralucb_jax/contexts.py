"""How a round's context is laid out over the arms. Nothing else needs to know which layout an agent has."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.trees import is_moderate


class Layout(Protocol):
    """Turns `contexts` [batch, ...] into the rows that a mean sees, each with the heads that are asked for."""

    @property
    def num_heads(self) -> int:
        """The outputs that a mean has for each row."""

    @property
    def arm_axes(self) -> tuple[str, ...]:
        """The axes that a round's context has before those of a row."""

    def num_arms(self, contexts: Array) -> int:
        """Counts the arms."""

    def over_arms(self, function: Callable[[Array, Array], Any], contexts: Array) -> Any:
        """Calls `function(rows, heads)` for every arm. Each array of the result starts with [batch, arms or 1]."""

    def are_sound(self, contexts: Array) -> Array:
        """Marks the arms whose numbers are finite and will not overflow: [batch, arms or 1]."""

    def played(self, contexts: Array, arms: Array) -> Array:
        """Returns the row of one arm in each context."""


class Shared(NamedTuple):
    """The arms share one row, and each has a head."""

    num_heads: int
    arm_axes: tuple[str, ...] = ()

    def num_arms(self, contexts: Array) -> int:
        return self.num_heads

    def over_arms(self, function: Callable[[Array, Array], Any], contexts: Array) -> Any:
        heads = jnp.arange(self.num_heads, dtype=jnp.int32)
        return function(contexts, jnp.broadcast_to(heads, (len(contexts), self.num_heads)))

    def are_sound(self, contexts: Array) -> Array:
        return is_moderate(contexts, 1)[:, None]

    def played(self, contexts: Array, arms: Array) -> Array:
        return contexts


class PerArm(NamedTuple):
    """Each arm has a row, and they share one head."""

    num_heads: int = 1
    arm_axes: tuple[str, ...] = ("arms",)

    def num_arms(self, contexts: Array) -> int:
        return contexts.shape[1]

    def over_arms(self, function: Callable[[Array, Array], Any], contexts: Array) -> Any:
        batch, arms, *row = contexts.shape
        result = function(contexts.reshape(batch * arms, *row), jnp.zeros((batch * arms, 1), jnp.int32))
        return jax.tree.map(lambda x: x.reshape(batch, arms, *x.shape[2:]), result)

    def are_sound(self, contexts: Array) -> Array:
        return is_moderate(contexts, 2)

    def played(self, contexts: Array, arms: Array) -> Array:
        return jax.vmap(lambda rows, arm: rows[arm])(contexts, arms)
