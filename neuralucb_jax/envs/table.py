"""Rounds that are given as arrays."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.host import as_numbers
from neuralucb_jax._core.meshes import on_any_mesh
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.shuffling import draw_order, shuffled_row
from neuralucb_jax._core.tracing import numerics
from neuralucb_jax.contexts.structure import map_sequences
from neuralucb_jax.envs.base import Environment, Round, as_array, check_finite


class Table(Environment):
    """Shows a row in each round, and starts again when the rows run out.

    Args:
        contexts: [rows, features] if the arms share a context, or [rows, arms, features]. It may also be a pytree or
            `Candidates` whose leaves all start with [rows].
        expected_rewards: [rows, arms], against which regret is taken.
        rewards: [rows, arms], of which the agent sees the one it plays. None is the expected ones.
        shuffle: shows the rows in an order that is drawn anew for each seed and each pass.
    """

    contexts: Any
    expected_rewards: Any
    rewards: Any = None
    _: dataclasses.KW_ONLY
    shuffle: bool = static(default=True)

    def __post_init__(self) -> None:
        self._flag("shuffle")
        self._set("contexts", map_sequences(functools.partial(_as_floats, "contexts"), self.contexts, batched=True))
        self._set("contexts", jax.tree.map(jnp.asarray, self.contexts))
        for name in ("expected_rewards", *["rewards"] * (self.rewards is not None)):
            self._set(name, _as_floats(name, getattr(self, name)))
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.contexts)]
        contexts, expected, rewards = ", ".join(map(str, shapes)), self.expected_rewards.shape, self._paid.shape
        has_axes = len(expected) == 2 and not (isinstance(self.contexts, Array) and self.contexts.ndim < 2)
        has_rows = {shape[:1] for shape in shapes} == {expected[:1]} and 0 not in sum(shapes, expected)
        if not has_axes or not has_rows or expected != rewards:
            raise ValueError(
                f"contexts has shape {contexts}, expected_rewards {expected} and rewards {rewards}. "
                "Pass [rows, ...], [rows, arms] and [rows, arms], none of them empty."
            )

    @property
    def num_arms(self) -> int:
        """The number of columns of the rewards."""
        return self.expected_rewards.shape[-1]

    @property
    def _paid(self) -> Array:
        return self.expected_rewards if self.rewards is None else self.rewards

    def init(self, key: Array) -> Array:
        return draw_order(key)

    @on_any_mesh
    @numerics
    def draw(self, key: Array, instance: Array, t: ArrayLike) -> Round:
        rows = len(self.expected_rewards)
        row = shuffled_row(instance, t, rows) if self.shuffle else jnp.asarray(t) % rows
        context = jax.tree.map(lambda x: x[row], self.contexts)
        return Round(context, self.expected_rewards[row], self._paid[row], jnp.ones(self.num_arms, bool))


def _as_floats(name: str, values: Any) -> Array:
    array = as_numbers(name, as_array(values))
    check_finite(name, array)
    return jnp.asarray(array, float if array.dtype == np.float64 else jnp.float32)
