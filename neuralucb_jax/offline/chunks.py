"""Walks through logs in pieces of one shape, so that memory is bounded and each step compiles once."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.host import as_numbers, quantities
from neuralucb_jax.contexts.structure import map_sequences, no_context, num_rows

Fetch = Callable[[np.ndarray], Any]  # from the indices of rows to their contexts, actions, rewards and any weights


def as_columns(**columns: Any) -> list[Any]:
    """Checks that the named arrays have a row each for the same rounds. A memory-mapped one stays on disk."""
    if columns["contexts"] is None:
        columns["contexts"] = no_context(np.size(columns["rewards"]))
    arrays = {name: _on_host(name, column) for name, column in columns.items()}
    shapes = {name: [np.shape(leaf) for leaf in jax.tree.leaves(tree)] for name, tree in arrays.items()}
    scalars = [shapes[name][0] for name in shapes if name in ("actions", "rewards", "propensities")]
    lengths = {shape[:1] for each in shapes.values() for shape in each or [()]}
    if len(lengths) > 1 or any(len(shape) != 1 or not shape[0] for shape in scalars):
        shown = {name: each[0] if len(each) == 1 else each for name, each in shapes.items()}
        raise ValueError(f"The logs need one row for each of at least one round, but their shapes are {shown}.")
    return list(arrays.values())


def _on_host(name: str, column: Any) -> Any:
    convert = functools.partial(as_numbers, name)
    tree = map_sequences(convert, column, batched=True) if name == "contexts" else convert(column)
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)  # it may be sharded


def chunks(*columns: Any, size: int | None = None) -> Iterator[tuple[Any, ...]]:
    """Yields a piece of each column and then `valid`, which is False on a piece's padding."""
    total, size = num_rows(columns), size or piece_size(columns[0], num_rows(columns))

    def padded(x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1), mode="edge") if len(x) < size else x

    for start in range(0, total, size):
        pieces = jax.tree.map(operator.itemgetter(slice(start, start + size)), columns)
        pieces = jax.tree.map(lambda x: quantities(np.asarray(x)), pieces)
        yield *jax.tree.map(padded, pieces), np.arange(size) < num_rows(pieces)


def piece_size(contexts: Any, total: int, most: int = sizes.ROWS_IN_CHUNK) -> int:
    """Returns how many of `total` rows a piece may have, if they are like these contexts."""
    values = sum(leaf.size for leaf in jax.tree.leaves(contexts))
    return min(max(sizes.VALUES_IN_CHUNK * num_rows(contexts) // max(values, 1), 1), most, total)


def fetched(fetch: Fetch, rows: np.ndarray, most: int) -> Iterator[tuple[Any, ...]]:
    """Does `chunks` on what `fetch` returns for these rows."""
    size = piece_size(fetch(rows[:1])[0], len(rows), most)
    for start in range(0, len(rows), size):
        yield from chunks(*fetch(rows[start : start + size]), size=size)


def eased_in(pieces: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """Splits the first piece into parts of doubling size, so that a learner sees its errors on new rows early."""
    *columns, valid = next(pieces)
    part = np.arange(len(valid)) // tuning.WARM_START_FIRST_ROWS
    for doublings in range(int(part.max()).bit_length() + 1):
        yield *columns, valid & (part >= 2**doublings // 2) & (part < 2**doublings)
    yield from pieces
