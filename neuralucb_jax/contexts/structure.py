"""The static description of a context, and ways to walk through the leaves that it describes.

Inside the library a context stays the user's own pytree. `rows` is one whose leaves all start with [rows]. Under
`Candidates`, a row holds the shared part and one arm.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuralucb_jax._core.trees import is_moderate
from neuralucb_jax.contexts.nodes import Candidates, Category, is_category


class Field(NamedTuple):
    """An array or a `Category` of a context."""

    name: str  # its path, such as "shared/age"
    shape: tuple[int, ...]
    vocabulary: int  # a category's size, or 0 for numbers
    is_shared: bool  # it lies in the `shared` of `Candidates`
    stored: Any = None  # the dtype in which a replay buffer keeps it, if that is narrower than the one to work in

    def __str__(self) -> str:
        return f"{self.name}{list(self.shape)}" + f" of {self.vocabulary} values" * bool(self.vocabulary)


@dataclasses.dataclass(frozen=True)
class Structure:
    """What one row is made of."""

    tree: Any  # its pytree structure, down to the fields
    fields: tuple[Field, ...]
    dtype: Any = None  # of the numbers

    @classmethod
    def of(cls, rows: Any, dtype: Any = None, leading: int = 1) -> Self:
        """Describes a pytree, less the first `leading` axes of each leaf."""
        pairs, tree = jax.tree.flatten_with_path(rows, is_leaf=is_category)
        fields = []
        for path, node in pairs:
            name, size = jax.tree_util.keystr(path, simple=True, separator="/"), node.size * is_category(node)
            is_shared = isinstance(rows, Candidates) and name.split("/")[0] == "shared"
            fields.append(Field(name, values_of(node).shape[leading:], size, is_shared))
        return cls(tree, tuple(fields), dtype)

    def __str__(self) -> str:
        return str(self.fields[0].shape) if self.is_array else ", ".join(map(str, self.fields))

    @property
    def is_array(self) -> bool:
        """Says whether the row is a single array of numbers."""
        return self.tree == jax.tree.structure(0) and not self.categories

    @property
    def categories(self) -> tuple[Field, ...]:
        """The fields that are a `Category`."""
        return tuple(field for field in self.fields if field.vocabulary)

    @property
    def size(self) -> int:
        """How many numbers the other fields hold."""
        return sum(math.prod(field.shape) for field in self.fields if not field.vocabulary)

    def zeros(self, *leading: int) -> Any:
        """Returns rows of zeros, with these axes first."""
        arrays = (jnp.zeros((*leading, *f.shape), jnp.int32 if f.vocabulary else self.dtype) for f in self.fields)
        nodes = [Category(x, f.vocabulary) if f.vocabulary else x for x, f in zip(arrays, self.fields, strict=True)]
        return jax.tree.unflatten(self.tree, nodes)

    def stored_zeros(self, *leading: int) -> Any:
        """Does `zeros`, in the dtypes in which rows are stored."""
        leaves, tree = jax.tree.flatten(self.zeros(*leading))
        return jax.tree.unflatten(
            tree, [x if f.stored is None else x.astype(f.stored) for x, f in zip(leaves, self.fields, strict=True)]
        )


def no_context(*leading: int) -> dict[str, np.ndarray]:
    """Returns what stands for the context None: a constant, under a name that an error can show."""
    return {"no context": np.ones((*leading, 1), np.float32)}


def is_no_context(context: Any) -> bool:
    """Recognises what `no_context` returns."""
    return isinstance(context, dict) and context.keys() == no_context().keys()


def map_sequences(convert: Callable[[Any], Any], context: Any, batched: bool) -> Any:
    """Calls `convert` on each leaf of a user's context, where a list or a tuple that makes an array counts as one.

    Inside a context, the members of a named tuple or of a tuple of arrays stay separate fields. In a batch each member
    starts with the batch axis, so a tuple of scalars arrives as a tuple of columns, and is transposed to [batch, n].
    """

    def has_fields(node: Any) -> bool:
        holds_arrays = isinstance(node, tuple) and any(getattr(member, "shape", ()) for member in node)
        return hasattr(node, "_fields") or (holds_arrays and node is not context)

    def is_whole(node: Any) -> bool:
        shape = _shape_as_array(node) if isinstance(node, list | tuple) else None
        if shape is None or node is context or not has_fields(node):
            return shape is not None or is_category(node)
        return batched and len(shape) == 2 and not hasattr(node, "_fields")

    def converted(node: Any) -> Any:
        if is_category(node):
            return node
        array = convert(node)
        return array.swapaxes(0, 1) if batched and has_fields(node) and array.ndim > 1 else array

    return jax.tree.map(converted, context, is_leaf=is_whole)


def _shape_as_array(node: Any) -> tuple[int, ...] | None:
    if not isinstance(node, list | tuple):
        is_leaf = np.isscalar(node) or node is None or jax.tree_util.all_leaves([node])
        return np.shape(node) if is_leaf else None
    shape, *others = set(map(_shape_as_array, node)) or {()}
    return None if others or shape is None else (len(node), *shape)


def values_of(node: Any) -> Any:
    """Returns a field's array."""
    return node.index if is_category(node) else node


def fields_of(context: Any) -> list[Any]:
    """Lists the arrays and the categories."""
    return jax.tree.leaves(context, is_leaf=is_category)


def categories_of(context: Any) -> list[Category]:
    """Lists the categories."""
    return list(filter(is_category, fields_of(context)))


def parts_of(context: Any) -> list[Any]:
    """Returns the shared part and the arms' part of `Candidates`, or else the whole context as one part.

    If a function handles the parts separately, `vmap` over the arms computes the shared one only once.
    """
    parts = [context.shared, context.arms] if isinstance(context, Candidates) else [context]
    return [part for part in parts if jax.tree.leaves(part)]


def num_rows(rows: Any) -> int:
    """Returns the length of the first axis."""
    return len(jax.tree.leaves(rows)[0])


def numbers_by_part(rows: Any) -> list[tuple[Array, slice]]:
    """Returns each part's numbers as [rows, n], with their columns among those of all parts."""
    found, start = [], 0
    for part in parts_of(rows):
        if arrays := [node.reshape(len(node), -1) for node in fields_of(part) if not is_category(node)]:
            numbers = jnp.concatenate(arrays, axis=1)
            found.append((numbers, slice(start, start := start + numbers.shape[1])))
    return found


def map_numbers(function: Callable[[Array, slice], Array], rows: Any) -> Any:
    """Replaces the numbers by `function` of each pair of `numbers_by_part`, and leaves the categories."""
    blocks = [function(*pair) for pair in numbers_by_part(rows)]

    def next_field(node: Any) -> Any:
        if is_category(node):
            return node
        block, size = blocks.pop(0), math.prod(node.shape[1:])
        if size < block.shape[1]:
            blocks.insert(0, block[:, size:])
        return block[:, :size].reshape(node.shape)

    return jax.tree.map(next_field, rows, is_leaf=is_category)


def cast_numbers(context: Any, dtype: Any) -> Any:
    """Gives the numbers one dtype, and leaves the categories."""
    return jax.tree.map(lambda node: node if is_category(node) else node.astype(dtype), context, is_leaf=is_category)


def are_sound(context: Any, ndim: int) -> Array:
    """Marks, along the first `ndim` axes, where numbers are finite and will not overflow, and indices are in range."""

    def is_sound(node: Any) -> Array:
        if not is_category(node):
            return is_moderate(node, ndim)
        return jnp.all((node.index >= 0) & (node.index < node.size), axis=tuple(range(ndim, node.index.ndim)))

    return functools.reduce(jnp.logical_and, map(is_sound, fields_of(context)))
