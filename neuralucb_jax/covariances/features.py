"""The vectors that enter Z, kept as Kronecker products so that the long vector need not be built."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import add_up
from neuralucb_jax._core.tracing import exact
from neuralucb_jax._core.trees import zeroed


@saved_as(left="left", right="right")
class Factor(NamedTuple):
    """The vector left ⊗ right, for each row and arm. A side that all arms share has an arm axis of 1.

    A dense layer's gradient is its input ⊗ its back-propagated signal.
    """

    left: Array  # [rows, arms or 1, i]
    right: Array  # [rows, arms or 1, j]


@exact
class Features(struct.PyTreeNode):
    """A vector g for each row and arm. It is held as Kronecker products, and `flat` builds the plain array."""

    # g is the factors' products, end to end. With a `kernel`, the right sides stand for their images in its feature
    # space. With `blocks`, there is one factor, whose left side is a number that multiplies a one-hot vector. Many arms
    # then need no square array.
    factors: tuple[Factor, ...]
    whitened: Any = None  # [rows, arms, ·], what `Covariance.prepare` worked out for them
    kernel: Callable[[Array, Array], Array] | None = struct.field(pytree_node=False, default=None)
    blocks: Any = None  # [rows, arms], the place of that 1
    num_blocks: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def in_blocks(cls, vectors: Array, blocks: Array, num_blocks: int) -> Self:
        """Places `vectors` [rows, arms or 1, n] in the blocks [rows, arms] of a vector of `num_blocks` * n zeros."""
        factor = Factor(jnp.ones((*blocks.shape, 1), vectors.dtype), vectors)
        return cls((factor,), blocks=blocks if num_blocks > 1 else None, num_blocks=num_blocks)

    @classmethod
    def whole(cls, vectors: Array) -> Self:
        """Wraps `vectors` [rows, arms, n] that have no structure."""
        return cls((Factor(jnp.ones_like(vectors[..., :1]), vectors),))

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows, arms)."""
        return jnp.broadcast_shapes(*(side.shape[:2] for side in jax.tree.leaves(self)))

    @property
    def size(self) -> int:
        """The length of g."""
        return self.num_blocks * sum(left.shape[-1] * right.shape[-1] for left, right in self.factors)

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of g."""
        return self.factors[0].right.dtype

    def expanded(self) -> Self:
        """Returns the same vectors without `blocks`."""
        if self.blocks is None:
            return self
        ((left, right),), one_hot = self.factors, jax.nn.one_hot(self.blocks, self.num_blocks, dtype=self.dtype)
        return self.replace(factors=(Factor(left * one_hot, right),), blocks=None, num_blocks=1)

    def flat(self) -> Array:
        """Builds g: [rows, arms, size]."""
        products = (left[..., :, None] * right[..., None, :] for left, right in self.expanded().factors)
        return jnp.concatenate([p.reshape(*p.shape[:2], p.shape[2] * p.shape[3]) for p in products], axis=-1)

    def scaled(self, factor: Array | float) -> Self:
        """Multiplies g by a number, by one for each row, or by one for each row and arm."""
        factor = jnp.atleast_1d(jnp.asarray(factor, self.dtype))
        factor = factor.reshape(len(factor), -1, 1)
        factors = tuple(Factor(left * factor, right) for left, right in self.factors)
        return self.replace(factors=factors, whitened=None if self.whitened is None else self.whitened * factor)

    def where(self, valid: Array) -> Self:
        """Zeroes the rows that are not `valid` [rows] or [], whatever they held."""
        return zeroed(self, unless=valid)

    def squared_norm(self) -> Array:
        """Returns g·g: [rows, arms]."""
        dot = jax.vmap(jax.vmap(self.kernel or jnp.dot))
        return jnp.asarray(sum(jnp.sum(left**2, axis=-1) * dot(right, right) for left, right in self.factors))

    def gram(self, other: "Features") -> Array:
        """Returns g·g′ = Σ (left·left′)(right·right′): [rows, arms, other's rows, other's arms]."""

        def pairs(product: Callable[[Array, Array], Array] | None, a: Array, b: Array) -> Array:
            if product is None:
                return jnp.einsum("ran,sbn->rasb", a, b)
            against = jax.vmap(jax.vmap(product, (None, 0)), (None, 0))
            return jax.vmap(jax.vmap(against, (0, None)), (0, None))(a, b).astype(a.dtype)

        return add_up(
            pairs(None, mine.left, theirs.left) * pairs(self.kernel, mine.right, theirs.right)
            for mine, theirs in zip(self.expanded().factors, other.expanded().factors, strict=True)
        )
