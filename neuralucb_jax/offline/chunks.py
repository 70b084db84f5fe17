"""Walks through logs in pieces of one shape, so that memory is bounded and each step compiles once."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from neuralucb_jax._core import sizes
from neuralucb_jax._core.host import as_numbers, quantities


def as_columns(**columns: Any) -> list[Any]:
    """Checks that the named arrays have a row each for the same rounds. A memory-mapped one stays on disk."""
    arrays = {name: as_numbers(name, column) for name, column in columns.items()}
    arrays = {name: np.asarray(x) if isinstance(x, jax.Array) else x for name, x in arrays.items()}  # it may be sharded
    shapes = {name: array.shape for name, array in arrays.items()}
    scalars = [shape for name, shape in shapes.items() if name in ("actions", "rewards", "propensities")]
    if len({shape[:1] for shape in shapes.values()}) > 1 or any(len(shape) != 1 or not shape[0] for shape in scalars):
        raise ValueError(f"The logs need one row for each of at least one round, but their shapes are {shapes}.")
    return list(arrays.values())


def chunks(*columns: Any) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields a piece of each column and then `valid`, which is False on the padding of the last piece."""
    total = len(columns[0])
    size = min(max(sizes.VALUES_IN_CHUNK * total // max(columns[0].size, 1), 1), sizes.ROWS_IN_CHUNK, total)
    for start in range(0, total, size):
        pieces = [quantities(np.asarray(column[start : start + size])) for column in columns]
        padded = [np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1), mode="edge") for x in pieces]
        yield *padded, np.arange(size) < len(pieces[0])
