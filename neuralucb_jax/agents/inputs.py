"""Checks of what a caller passes to an agent. Shapes and dtypes are known while tracing, so these can raise."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.settings import differences, kind_of
from neuralucb_jax.agents.state import Decision, State, signature_of
from neuralucb_jax.contexts import Layout
from neuralucb_jax.rules import UCB, EpsilonGreedy

# Static settings that leave no mark on a state, so that an agent may go on under others.
_SCHEDULE = ("train_every", "train_steps", "batch_size", "mean_loss", "optimization_term")
# A user's subclass may add settings that are arrays. These may not be.
_NUMERIC = (
    *("exploration", "regularization", "radius", "rule", "discount"),
    *("learning_rate", "length_scale", "optimization_constant"),
)


def example_context(context: Any, layout: Layout) -> jax.ShapeDtypeStruct:
    """Returns the shape and the working dtype of the shared context, or of one arm's."""
    context = _real("context", context)
    shape = context.shape[len(layout.arm_axes) :]
    if not shape or not context.size:
        wanted = f"[{', '.join([*layout.arm_axes, 'features'])}]"
        wanted += ", as num_arms is None. If the arms share it, pass num_arms" * bool(layout.arm_axes)
        raise ValueError(f"context has shape {context.shape}, but it must be {wanted}.")
    return jax.ShapeDtypeStruct(shape, jnp.float64 if context.dtype == jnp.float64 else jnp.float32)


def check_scalars(agent: Any) -> None:
    """Refuses a stack of agents outside `vmap`, whose settings would otherwise broadcast against the arms."""
    for path, leaf in jax.tree_util.tree_leaves_with_path(agent):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        is_users = name.startswith("rule.") and not isinstance(agent.rule, UCB | EpsilonGreedy)
        if jnp.ndim(leaf) and not is_users and name.split(".")[0] in _NUMERIC:
            raise ValueError(
                f"{name} has shape {jnp.shape(leaf)}, but it must be one number. "
                "To try several, use the `sweep` of simulate, or jax.vmap."
            )


def check_state(state: Any, settings: dict[str, str]) -> None:
    """Refuses anything but one state, made under `settings`."""
    if not isinstance(state, State):
        raise ValueError(
            f"state must come from the agent's init, but it is {kind_of(state)}. Check the arguments' order."
        )
    if state.gamma.ndim:
        raise ValueError(f"state holds {state.gamma.shape} stacked states. Pass one, or use jax.vmap.")
    for name, old, new in differences(dict(signature_of(state).settings), settings):
        is_shared = name.split(".")[0] in dict(signature_of(state).settings).keys() & settings.keys()
        # A subclass may add settings, and still take its parent's states.
        if is_shared and re.sub(r"^(members\.\d+\.)*", "", name) not in _SCHEDULE:
            raise ValueError(
                f"The state was made with {name}={old}, but this agent has {name}={new}. "
                "Use a state from this agent's init."
            )


def as_contexts(contexts: Any, state: State, layout: Layout, batched: bool) -> Array:
    """Returns [batch, ...] in the state's dtype, with a batch of 1 unless `batched`."""
    name = "contexts" if batched else "context"
    contexts, row = _real(name, contexts), signature_of(state).row(state.gamma.dtype)
    leading = ["batch"] * batched + list(layout.arm_axes)
    if contexts.shape[len(leading) :] != row.shape or not contexts.size:
        wanted = ", ".join(map(str, [*leading, *row.shape]))
        raise ValueError(f"{name} has shape {contexts.shape}, but this state needs [{wanted}], and none of it empty.")
    contexts = contexts.astype(row.dtype)
    return contexts if batched else contexts[None]


def as_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Array:
    """Returns booleans of `shape`, given None, that shape, or its last axis."""
    mask = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask)
    if mask.dtype != bool or mask.shape not in (shape, shape[-1:]):
        raise ValueError(f"{name} is {mask.dtype} of shape {mask.shape}, but it must be booleans of shape {shape}.")
    return jnp.broadcast_to(mask, shape)


def as_feedback(actions: Any, rewards: Any, shape: tuple[int, ...], dtype: Any) -> tuple[Array, Array]:
    """Returns actions and rewards as [batch], given both in `shape`."""
    if isinstance(actions, Decision):
        raise ValueError("The action is a whole Decision. Pass decision.action.")
    actions, rewards = jnp.asarray(actions), _real("reward", rewards)
    if not jnp.issubdtype(actions.dtype, jnp.integer):
        raise ValueError(f"An action must be an integer, such as decision.action, but its dtype is {actions.dtype}.")
    if actions.shape != shape or rewards.shape != shape:
        wanted = f"one of each for every context, {shape}" if shape else "scalars. For many rounds, use update_batch"
        raise ValueError(f"The action has shape {actions.shape} and the reward {rewards.shape}. Pass {wanted}.")
    narrow = actions.astype(jnp.int32)  # an action that does not fit must stay out of range
    return jnp.where(narrow.astype(actions.dtype) == actions, narrow, -1).reshape(-1), rewards.astype(dtype).reshape(-1)


def _real(name: str, value: Any) -> Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from error
    if jnp.issubdtype(array.dtype, jnp.complexfloating) or jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise ValueError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
    return array
