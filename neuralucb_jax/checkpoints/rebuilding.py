"""Mends what a migration cannot, because it takes the user's network.

Where a network ends in several branches, format 1 kept Z for whichever came last in the program, such as a skip
connection. Such a Z does not fit the state that `init` makes now, and is built again from the replay buffer.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from neuralucb_jax._core.discount import NoDiscount
from neuralucb_jax._core.names import named_nodes
from neuralucb_jax._core.tracing import numerics
from neuralucb_jax.agents.base import design
from neuralucb_jax.agents.state import State, mean_state, signature_of
from neuralucb_jax.checkpoints.migrations import Contents


def outdated_z(version: int, contents: Contents, wanted: Mapping[str, str]) -> list[str]:
    """Returns the prefix of each state whose Z must be rebuilt, given the layout of each array that is `wanted`."""
    saved = {name: entry.layout for name, entry in contents.arrays.items()}
    differing = {name for name in {**saved, **wanted} if saved.get(name) != wanted.get(name)}
    return [
        prefix
        for prefix in contents.states()
        if version == 1
        and f"{prefix}mean/replay/count" in saved
        and contents.settings[f"{prefix}covariance"] in ("'auto'", "'last_layer'")
        and any(name.startswith(f"{prefix}covariance/") for name in differing)
    ]


def with_z_rebuilt(tree: Any, prefixes: list[str]) -> Any:
    """Rebuilds Z in the states that have these prefixes."""
    outdated = {id(node) for name, node in named_nodes(tree) if f"{name}/".lstrip("/") in prefixes}
    return jax.tree.map(
        lambda node: _rebuilt(node) if id(node) in outdated else node, tree, is_leaf=lambda x: id(x) in outdated
    )


def _rebuilt(state: State) -> State:
    if (structure := signature_of(state).agent) is None:
        raise ValueError("This file's Z must be rebuilt, so `like` must come straight from the agent's init.")
    # A state does not know the agent's numbers. Only the discount would matter, so the stored rows count in full.
    mean: Any = design(jax.tree.unflatten(structure, [1.0] * structure.num_leaves), NoDiscount()).mean
    rebuild = numerics(mean.rebuilt_covariance)
    for _ in range(jnp.ndim(state.gamma)):
        rebuild = jax.vmap(rebuild)
    return state.replace(covariance=jax.jit(rebuild)(mean_state(state), state.covariance.regularization))
