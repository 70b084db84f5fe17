"""How a round's context is laid out over the arms."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax.contexts.nodes import Candidates
from neuralucb_jax.contexts.structure import are_sound, num_rows


class Layout(Protocol):
    """Turns `contexts` [batch, ...] into the reward model's input rows, each with the output heads to evaluate."""

    @property
    def num_heads(self) -> int:
        """The number of outputs that the reward model has for each row."""

    @property
    def arm_axes(self) -> tuple[str, ...]:
        """The axes that a round's context has before those of a row."""

    def num_arms(self, contexts: Any) -> int:
        """Counts the arms."""

    def over_arms(self, function: Callable[[Any, Array], Any], contexts: Any) -> Any:
        """Calls `function(rows, heads)` for every arm. Each array of the result starts with [batch, arms or 1]."""

    def are_sound(self, contexts: Any) -> Array:
        """Marks the arms whose context has moderate, finite numbers and valid categories: [batch, arms or 1]."""

    def played(self, contexts: Any, arms: Array) -> Any:
        """Returns the row of one arm in each context."""


class Shared(NamedTuple):
    """The arms share one row, and each has a head."""

    num_heads: int
    arm_axes: tuple[str, ...] = ()

    def num_arms(self, contexts: Any) -> int:
        return self.num_heads

    def over_arms(self, function: Callable[[Any, Array], Any], contexts: Any) -> Any:
        heads = jnp.arange(self.num_heads, dtype=jnp.int32)
        return function(contexts, jnp.broadcast_to(heads, (num_rows(contexts), self.num_heads)))

    def are_sound(self, contexts: Any) -> Array:
        return are_sound(contexts, 1)[:, None]

    def played(self, contexts: Any, arms: Array) -> Any:
        return contexts


class PerArm(NamedTuple):
    """Each arm has a row, and they share one head. Under `Candidates`, only `arms` has an axis over them."""

    num_heads: int = 1
    arm_axes: tuple[str, ...] = ("arms",)

    def num_arms(self, contexts: Any) -> int:
        return jax.tree.leaves(_arms_of(contexts))[0].shape[1]

    def over_arms(self, function: Callable[[Any, Array], Any], contexts: Any) -> Any:
        batch, arms = num_rows(contexts), self.num_arms(contexts)
        if isinstance(contexts, Candidates):  # `vmap` does only once whatever depends on the shared part alone
            heads = jnp.zeros((batch, 1), jnp.int32)
            result = jax.vmap(lambda arm: function(contexts.replace(arms=arm), heads), 1, 1)(contexts.arms)
            return jax.tree.map(lambda x: x[:, :, 0], result)
        rows = jax.tree.map(lambda x: x.reshape(batch * arms, *x.shape[2:]), contexts)
        result = function(rows, jnp.zeros((batch * arms, 1), jnp.int32))
        return jax.tree.map(lambda x: x.reshape(batch, arms, *x.shape[2:]), result)

    def are_sound(self, contexts: Any) -> Array:
        has_shared = isinstance(contexts, Candidates) and jax.tree.leaves(contexts.shared)
        return are_sound(_arms_of(contexts), 2) & (are_sound(contexts.shared, 1)[:, None] if has_shared else True)

    def played(self, contexts: Any, arms: Array) -> Any:
        rows = jax.tree.map(lambda x: jax.vmap(lambda rows, arm: rows[arm])(x, arms), _arms_of(contexts))
        return contexts.replace(arms=rows) if isinstance(contexts, Candidates) else rows


def _arms_of(contexts: Any) -> Any:
    return contexts.arms if isinstance(contexts, Candidates) else contexts
