"""Brings values from Python, NumPy and pandas to JAX whole.

Unless x64 is on, JAX keeps only the low 32 bits of a 64-bit integer, and says nothing.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_LIMIT = 2**31
_PLAIN = (np.ndarray, np.generic, int, float, jax.Array)


def as_numbers(name: str, values: Any) -> Any:
    """Turns lists and data frames into arrays. An array stays as it is, so a memory-mapped one stays on disk."""
    array = values if hasattr(values, "dtype") and not _is_frame(values) else np.asarray(values)
    try:  # a data frame that mixes booleans and floats comes as objects
        return array.astype(float) if array.dtype.kind in "OUS" else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers ({error}). Encode text as numbers first.") from error


def is_plainly_fit(value: Any) -> bool:
    """Recognises the usual inputs, which need nothing below, in the least time."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype.kind in "fb"
    if kind is int or kind is np.int64:
        return -_LIMIT <= value < _LIMIT
    return value is None or kind is float or isinstance(value, (np.floating, jax.Array))


def quantities(tree: Any) -> Any:
    """Turns integers that JAX cannot hold into floats."""
    return _fitted(tree, lambda x: np.asarray(x, float))


def indices(tree: Any) -> Any:
    """Replaces integers that JAX cannot hold by the nearest that it can, so that they stay out of any range."""
    return _fitted(tree, lambda x: np.clip(np.asarray(x, float), -_LIMIT, _LIMIT - 1).astype(np.int32))


def warn_of_wrapping(name: str, tree: Any) -> None:
    """Warns of such integers in a user's own pytree, where they may be quantities, ids or seeds."""
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        if _would_wrap(leaf):
            problem = f"{name}{jax.tree_util.keystr(path)} holds integers beyond 32 bits, and JAX drops the higher bits"
            warnings.warn(f"{problem}. If they are quantities, store them as floats.", stacklevel=4)


def _fitted(tree: Any, convert: Callable[[Any], np.ndarray]) -> Any:
    if isinstance(tree, str) or (isinstance(tree, np.ndarray) and tree.dtype.kind in "OUS"):
        remedy = "Cast numbers to floats. For text, number its values and use a Category."
        raise ValueError(f"An agent takes arrays of numbers, but it was given {tree!r}. {remedy}")
    if dataclasses.is_dataclass(tree) and jax.tree_util.all_leaves([tree]):
        raise ValueError(f"{type(tree).__name__} is not a pytree. Use a dict, or flax.struct.dataclass.")
    if isinstance(tree, _PLAIN):
        return convert(tree) if _would_wrap(tree) else tree
    if _is_frame(tree):
        return _fitted(as_numbers(f"A {type(tree).__name__}", tree), convert)
    return tree if jax.tree_util.all_leaves([tree]) else jax.tree.map(lambda leaf: _fitted(leaf, convert), tree)


def _would_wrap(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.itemsize == 8 and leaf.size:
        low, high = int(leaf.min()), int(leaf.max())
    elif isinstance(leaf, (int, np.int64, np.uint64)):
        low = high = int(leaf)
    else:
        return False
    if low >= -_LIMIT and high < _LIMIT:
        return False
    held = np.iinfo(jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", int)))
    return low < held.min or high > held.max


def _is_frame(value: Any) -> bool:
    return hasattr(value, "to_numpy")
