"""The table from which arrays get their names in a checkpoint, so that attributes can be renamed."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

T = TypeVar("T", bound=type)

NAMES: dict[type, dict[str, str]] = {}


def saved_as(**names: str) -> Callable[[T], T]:
    """Enters a class in the table, with a name for each attribute that holds arrays. The names are the file format."""

    def enter(cls: T) -> T:
        if unknown := names.keys() - inspect.signature(cls).parameters.keys():
            raise TypeError(f"{cls.__name__} has no attributes {sorted(unknown)}.")
        NAMES[cls] = names
        return cls

    return enter


def named_nodes(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields each node of a pytree with its name, before its children. A user's own nodes keep JAX's keys."""
    yield "/".join(path), tree
    for keys, child in jax.tree_util.tree_leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        if keys:
            key = jax.tree_util.keystr(keys, simple=True)
            names = (NAMES[kind][key] for kind in type(tree).__mro__ if key in NAMES.get(kind, ()))
            yield from named_nodes(child, (*path, next(names, key)))
