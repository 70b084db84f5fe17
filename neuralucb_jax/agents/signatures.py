"""Checks that a state is an agent's own, and that the agent is one agent and no stack of them."""

import re
from typing import Any

import jax
import jax.numpy as jnp

from neuralucb_jax._core.settings import Settings, differences, kind_of
from neuralucb_jax.learners.state import State
from neuralucb_jax.rules import UCB, EpsilonGreedy, Softmax, SquareCB

# Static settings that leave no mark on a state, so that an agent may go on under others.
_SCHEDULE = ("train_every", "train_steps", "batch_size", "mean_loss", "optimization_term")
# A user's subclass may add settings that are arrays. These may not be.
_NUMERIC = (
    *("exploration", "regularization", "radius", "rule", "discount"),
    *("learning_rate", "length_scale", "optimization_constant", "nu", "tuning"),
)


def check_scalars(agent: Settings, rule: Any) -> None:
    """Refuses a stack of agents outside `vmap`, whose settings would otherwise broadcast against the arms."""
    for path, leaf in jax.tree_util.tree_leaves_with_path(agent):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        is_users = name.startswith("rule.") and not isinstance(rule, UCB | EpsilonGreedy | Softmax | SquareCB)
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
    for name, old, new in differences(made_under := dict(state.signature.settings), settings):
        is_shared = name.split(".")[0] in made_under.keys() & settings.keys()
        # A subclass may add settings, and still take its parent's states.
        if is_shared and re.sub(r"^(members\.\d+\.)*", "", name) not in _SCHEDULE:
            raise ValueError(
                f"The state was made with {name}={old}, but this agent has {name}={new}. "
                "Use a state from this agent's init."
            )
