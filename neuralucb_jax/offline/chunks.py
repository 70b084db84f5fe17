"""Walks through logs in pieces of one shape, so that memory is bounded and each step compiles once."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from neuralucb_jax._core import sizes, tuning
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


def chunks(*columns: Any, interleaved: bool = False) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields a piece of each column and then `valid`, which is False on a piece's padding.

    An `interleaved` piece takes its rows at even steps through the whole log, so that any piece resembles it.
    """
    total = len(columns[0])
    size = min(max(sizes.VALUES_IN_CHUNK * total // max(columns[0].size, 1), 1), sizes.ROWS_IN_CHUNK, total)
    count = -(-total // size)
    for index in range(count):
        rows = slice(index, None, count) if interleaved else slice(index * size, (index + 1) * size)
        pieces = [quantities(np.asarray(column[rows])) for column in columns]
        padded = [np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1), mode="edge") for x in pieces]
        yield *padded, np.arange(size) < len(pieces[0])


def eased_in(pieces: Iterator[tuple[np.ndarray, ...]]) -> Iterator[tuple[np.ndarray, ...]]:
    """Splits the first piece into parts that double, so that a learner is tested on new rows from the start."""
    *columns, valid = next(pieces)
    part = np.arange(len(valid)) % (len(valid) // tuning.WARM_START_FIRST_ROWS + 1)
    for doublings in range(int(part.max()).bit_length() + 1):
        yield *columns, valid & (part >= 2**doublings // 2) & (part < 2**doublings)
    yield from pieces
