"""Rebuilds a saved Z where a migration cannot, because that needs the user's network.

Where a network ends in several branches, format 1 kept Z for whichever came last in the program, such as a skip
connection. Such a Z does not fit the state that `init` makes now, and is built again from the replay buffer.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core.discount import Discount
from neuralucb_jax._core.names import named_nodes
from neuralucb_jax._core.tracing import numerics
from neuralucb_jax.agents.designs import design, placeholder
from neuralucb_jax.agents.state import State, mean_state, signature_of
from neuralucb_jax.checkpoints.migrations import Contents
from neuralucb_jax.means.base import FeatureLearner

_HELD_OUT = 4  # the rows that format 1 kept out of the normaliser's weight
_ITERATIONS = 200  # of the fixed-point iteration in `_discount`, which is slow only for a discount too near 1 to matter


def outdated_z(version: int, contents: Contents, mismatched: Collection[str]) -> dict[str, np.ndarray]:
    """Returns the discount of each state whose Z must be rebuilt, by its prefix, given the arrays that do not fit.

    `contents` are the file's own, before any migration.
    """
    return {
        prefix: _discount(contents, prefix)
        for prefix in contents.states()
        if version == 1
        and f"{prefix}_training/replay/rows/rewards" in contents.arrays
        and contents.settings[f"{prefix}covariance"] in ("'auto'", "'last_layer'")
        and any(name.startswith(f"{prefix}covariance/") for name in mismatched)
    }


def _discount(contents: Contents, prefix: str) -> np.ndarray:
    """Recovers the unsaved discount d from the normaliser's weight (1 − dⁿ)/(1 − d). Without a normaliser, d is 1."""
    count = contents.arrays[f"{prefix}num_observations"].array - _HELD_OUT
    entry = contents.arrays.get(f"{prefix}_training/moments/weight")
    weight, rate = np.maximum(entry.array if entry else count, 1), np.zeros(count.shape)
    for _ in range(_ITERATIONS):
        rate = 1 - (1 - rate ** np.maximum(count, 1)) / weight
    return np.where(weight < count, rate, 1)


def with_z_rebuilt(tree: Any, discounts: Mapping[str, np.ndarray]) -> Any:
    """Rebuilds Z in the states that `outdated_z` found."""
    rates = {id(node): discounts.get(f"{name}/" if name else "") for name, node in named_nodes(tree)}
    outdated = {node: rate for node, rate in rates.items() if rate is not None}
    return jax.tree.map(
        lambda node: _rebuilt(node, outdated[id(node)]) if id(node) in outdated else node,
        tree,
        is_leaf=lambda node: id(node) in outdated,
    )


def _rebuilt(state: State, rate: np.ndarray) -> State:
    if (structure := signature_of(state).agent) is None:
        raise ValueError("This file's Z must be rebuilt, so `like` must come straight from the agent's init.")

    @numerics
    def rebuild(own: Any, regularization: Array, rate: Array) -> Any:
        mean = design(placeholder(structure), Discount(rate.astype(regularization.dtype))).mean
        assert isinstance(mean, FeatureLearner)
        return mean.rebuilt_covariance(own, regularization)

    for _ in range(rate.ndim):
        rebuild = jax.vmap(rebuild)
    return state.replace(covariance=jax.jit(rebuild)(mean_state(state), state.covariance.regularization, rate))
