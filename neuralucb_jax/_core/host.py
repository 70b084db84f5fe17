"""Brings values from Python, NumPy and pandas to JAX whole.

Unless x64 is on, JAX keeps only the low 32 bits of a 64-bit integer, and says nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_INT32 = np.iinfo(np.int32)


def as_numbers(name: str, values: Any) -> Any:
    """Turns lists and data frames into arrays. An array stays as it is, so a memory-mapped one stays on disk."""
    array = values if hasattr(values, "dtype") and not _is_frame(values) else np.asarray(values)
    try:  # a data frame that mixes booleans and floats comes as objects
        return array.astype(float) if array.dtype.kind in "OUS" else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers ({error}). Encode text as numbers first.") from error


def quantities(tree: Any) -> Any:
    """Turns integers that JAX cannot hold into floats."""
    return _fitted(tree, lambda x: np.asarray(x, float))


def indices(tree: Any) -> Any:
    """Replaces integers that JAX cannot hold by the nearest that it can, so that they stay out of any range."""
    return _fitted(tree, lambda x: np.clip(np.asarray(x, float), _INT32.min, _INT32.max).astype(np.int32))


def _fitted(tree: Any, convert: Callable[[Any], np.ndarray]) -> Any:
    def fit(leaf: Any) -> Any:
        if _is_frame(leaf):
            leaf = as_numbers(f"A {type(leaf).__name__}", leaf)
        return convert(leaf) if _would_wrap(leaf) else leaf

    return fit(tree) if isinstance(tree, np.ndarray | int | float) else jax.tree.map(fit, tree)


def _would_wrap(leaf: Any) -> bool:
    if isinstance(leaf, int):
        return not _INT32.min <= leaf <= _INT32.max and not (jax.config.values["jax_enable_x64"] and abs(leaf) < 2**63)
    if isinstance(leaf, np.ndarray | np.integer) and leaf.dtype.kind in "iu" and leaf.dtype.itemsize == 8:
        return bool((leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) != leaf).any())
    return False


def _is_frame(value: Any) -> bool:
    return hasattr(value, "to_numpy")
