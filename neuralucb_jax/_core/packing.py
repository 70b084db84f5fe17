"""Holds many small arrays as one, since a call from Python pays several microseconds for each array of a state."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct


class Packed(struct.PyTreeNode):
    """A pytree whose leaves of one dtype lie end to end. Every array may start with the axes of a stack."""

    vector: Any
    others: tuple[Any, ...]
    structure: Any = struct.field(pytree_node=False)
    shapes: tuple[tuple[int, ...] | None, ...] = struct.field(pytree_node=False)  # None for each of the others

    @classmethod
    def of(cls, tree: Any, dtype: Any) -> Self:
        """Packs the leaves that have this dtype."""
        leaves, structure = jax.tree.flatten(tree)
        shapes = tuple(jnp.shape(x) if jnp.result_type(x) == dtype else None for x in leaves)
        return cls(jnp.zeros(0), (), structure, shapes).holding(tree)

    def holding(self, tree: Any) -> Self:
        """Packs another pytree of the same shapes."""
        pairs, stack = list(zip(jax.tree.leaves(tree), self.shapes, strict=True)), self.vector.shape[:-1]
        vector = jnp.concatenate([jnp.reshape(x, (*stack, -1)) for x, shape in pairs if shape is not None], axis=-1)
        return self.replace(vector=vector, others=tuple(x for x, shape in pairs if shape is None))

    @property
    def tree(self) -> Any:
        """What it holds."""
        if isinstance(self.vector, jax.ShapeDtypeStruct):
            return jax.eval_shape(lambda packed: packed.tree, self)
        leaves, others, start = [], iter(self.others), 0
        for shape in self.shapes:
            if shape is None:
                leaves.append(next(others))
            else:
                part = self.vector[..., start : (start := start + math.prod(shape))]
                leaves.append(part.reshape(part.shape[:-1] + shape))
        return jax.tree.unflatten(self.structure, leaves)


def unpacked(tree: Any) -> Any:
    """Replaces each `Packed` in a pytree by what it holds."""
    return jax.tree.map(lambda node: node.tree if _is_packed(node) else node, tree, is_leaf=_is_packed)


def packed_like(like: Any, tree: Any) -> Any:
    """Undoes `unpacked(like)` for another pytree of its shapes."""
    return jax.tree.map(lambda old, new: old.holding(new) if _is_packed(old) else new, like, tree, is_leaf=_is_packed)


def _is_packed(node: Any) -> bool:
    return isinstance(node, Packed)
