"""Which of a network's variables are learned, and how pretrained ones take their places."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from neuralucb_jax.networks.adapters import Functions, leaves_by_path


def as_paths(trainable: Any) -> tuple[str, ...] | None:
    """Checks the setting `trainable`, and makes it hashable."""
    if trainable is None:
        return None
    paths = [trainable] if isinstance(trainable, str) else trainable
    if not isinstance(paths, Sequence | set) or not paths or not all(isinstance(path, str) for path in paths):
        raise ValueError(f'trainable must be None or a list of paths, such as ["head"], but it is {trainable!r}.')
    return tuple(sorted({path.strip("/") for path in paths}))


def learned_leaves(functions: Functions, shapes: Any, trainable: tuple[str, ...] | None) -> tuple[bool, ...]:
    """Marks the leaves that belong to θ."""
    leaves = leaves_by_path(shapes)
    names = {path: path.removeprefix("params/") for path in leaves if not functions.is_constant(path)}
    chosen = set(names if trainable is None else ())
    for wanted in trainable or ():
        if not (found := {path for path, name in names.items() if f"{name}/".startswith(f"{wanted}/")}):
            known = ", ".join(dict.fromkeys(name.rpartition("/")[0] or name for name in names.values()))
            raise ValueError(f"trainable names {wanted!r}, but the network has no such parameters. It has {known}.")
        chosen |= found
    if not chosen:
        raise ValueError("The network has no parameters to learn.")
    if not all(jnp.issubdtype(leaves[path].dtype, jnp.floating) for path in chosen):
        raise ValueError("Every parameter of the network must be a floating-point array.")
    return tuple(path in chosen for path in leaves)


def in_place_of(shapes: Any, variables: Any, functions: Functions) -> Any:
    """Returns a user's `variables` in the structure of `shapes`, or says where they differ."""
    wanted, given = leaves_by_path(shapes), leaves_by_path(functions.as_dict(variables))
    for path in {**wanted, **given}:
        needed, found = (f"of shape {jnp.shape(side[path])}" if path in side else "absent" for side in (wanted, given))
        if needed != found and (path in wanted or not functions.is_constant(path)):
            raise ValueError(
                f"{path} is {found} in `variables`, but {needed} in the network. "
                "Pass all that Linen's init, or nnx.state, gives for this network and a context of this shape."
            )
    return jax.tree.unflatten(jax.tree.structure(shapes), [jnp.asarray(given[path]) for path in wanted])
