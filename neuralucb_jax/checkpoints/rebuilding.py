"""The steps of loading that need the user's agent, which `like` remembers."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.loops import fori_loop
from neuralucb_jax._core.names import named_nodes
from neuralucb_jax._core.tracing import numerics
from neuralucb_jax.checkpoints.contents import Contents, Entry
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.learners.base import Feedback
from neuralucb_jax.learners.state import State


def contexts_of(tree: Any) -> dict[str, Structure]:
    """Describes the contexts of each state in a pytree, by the prefix of its names."""
    return {prefix: state.signature.context for prefix, state in _states(tree).items()}


def with_saved_widths(like: Any, arrays: Mapping[str, Entry]) -> Any:
    """Gives each `MLP` that leaves its widths open those in the file, and its state the shapes that follow."""

    def resized(prefix: str, state: State) -> State:
        leaves, shapes = {name: x for name, x in named_nodes(state) if jax.tree_util.all_leaves([x])}, []
        for name, leaf in leaves.items():
            saved = arrays.get(prefix + name) or arrays.get(prefix + name.replace("mean/constants", "_training"))
            width = saved.array.shape[-1:] if saved and name.endswith("/kernel") else leaf.shape[-1:]
            shapes.append(jax.ShapeDtypeStruct(leaf.shape[:-1] + width, leaf.dtype))
        if all(shape.shape == leaf.shape for shape, leaf in zip(shapes, leaves.values(), strict=True)):
            return state

        def start(saved: State) -> State:
            return _agent_of(saved).assemble().init(jax.random.key(0), saved, None)

        return jax.eval_shape(_over_stack(start, state), jax.tree.unflatten(jax.tree.structure(state), shapes))

    def is_open(state: State) -> bool:
        return any(name.endswith("network.hidden") and value == "None" for name, value in state.signature.settings)

    return _map_states(like, lambda prefix, state: resized(prefix, state) if is_open(state) else state)


def outdated_z(contents: Contents, wanted: Mapping[str, Any]) -> list[str]:
    """Returns the prefixes of the states in a file of format 1 whose Z must be rebuilt.

    Where a network ends in several branches, that format kept Z for whichever came last in the program.
    """

    def is_outdated(prefix: str) -> bool:
        saved, root = contents.arrays.get(f"{prefix}covariance/root"), wanted.get(f"{prefix}covariance/root")
        is_last_layer = contents.settings.get(f"{prefix}covariance") in ("'auto'", "'last_layer'")
        has_rows = f"{prefix}_training/replay/rows/rewards" in contents.arrays
        return has_rows and is_last_layer and (saved and saved.array.shape) != getattr(root, "shape", None)

    return list(filter(is_outdated, contents.states()))


def with_z_rebuilt(tree: Any, prefixes: Collection[str]) -> Any:
    """Builds the Z of these states from their replay buffers."""

    def rebuilt(state: State) -> State:
        agent = _agent_of(state).replace(regularization=state.covariance.regularization)
        learner, replay = agent.assemble(), state.learner.replay
        own = state.learner.replace(correction=jax.tree.map(jnp.zeros_like, state.learner.correction))

        def add(index: Array, state: State) -> State:
            row = replay.take((replay.stored - 1 - index)[None])
            seen = learner.predict(state, learner.encode(state, row.contexts, row.heads(agent.num_arms or 1)))
            return learner.reserve(state, Feedback(row, jnp.ones(1, bool)), seen)

        empty = learner.init(jax.random.key(0), state, state.params).covariance
        return fori_loop(replay.stored, add, state.replace(covariance=empty, learner=own))

    def run(prefix: str, state: State) -> State:
        if prefix not in prefixes:
            return state
        filled = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.zeros(x.shape, x.dtype), state)
        return jax.jit(_over_stack(rebuilt, state))(filled)

    return _map_states(tree, run)


def _agent_of(state: State) -> Any:
    """Returns an agent with the static settings that made this state, and 1 for each of its numbers."""
    if (structure := state.signature.agent) is None:
        raise ValueError("To open this file, `like` must come straight from the agent's init.")
    return jax.tree.unflatten(structure, [1.0] * structure.num_leaves)


def _over_stack(function: Callable[[State], State], state: State) -> Callable[[State], State]:
    for _ in state.gamma.shape:
        function = jax.vmap(function)
    return numerics(function)


def _states(tree: Any) -> dict[str, State]:
    """Finds the states by the prefix of their names, except those within another."""
    found = {f"{name}/" if name else "": node for name, node in named_nodes(tree) if isinstance(node, State)}
    return {prefix: state for prefix, state in found.items() if sum(map(prefix.startswith, found)) == 1}


def _map_states(tree: Any, function: Callable[[str, State], State]) -> Any:
    changed = (function(*pair) for pair in _states(tree).items())
    return jax.tree.map(
        lambda x: next(changed) if isinstance(x, State) else x, tree, is_leaf=lambda x: isinstance(x, State)
    )
