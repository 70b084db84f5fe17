"""Checks of what a user's part returns, which can raise while it is being traced."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def overrides(part: Any, *methods: str, unless: str) -> bool:
    """Says whether any of these methods is defined further down a part's classes than the method `unless` is.

    `unless` is a shortcut to the same result, as `probabilities` is for `select`. If it is defined beside an override,
    or in a subclass of its class, it knows of the override, and the answer is False.
    """
    for kind in type(part).__mro__:
        if unless in vars(kind):
            break
        if not vars(kind).keys().isdisjoint(methods):
            return True
    return False


def returned(part: Any, method: str, what: str, result: Any, like: T, advice: str = "") -> T:
    """Returns the `result` of a part's method in the dtypes of `like`, or says how its structure or a shape differs."""
    found, wanted = (dict(jax.tree.leaves_with_path(tree)) for tree in (result, like))
    for path in wanted | found:
        shapes = [f"of shape {jnp.shape(side[path])}" if path in side else "absent" for side in (found, wanted)]
        if shapes[0] != shapes[1]:
            name = what + jax.tree_util.keystr(path)
            raise ValueError(
                f"{type(part).__name__}.{method} must return {what} in the shapes that are expected, but {name} is "
                f"{shapes[0]} where it must be {shapes[1]}." + advice
            )
    leaves = [
        x if x is old else jnp.asarray(x, jnp.result_type(old)) for x, old in ((found[p], wanted[p]) for p in wanted)
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
