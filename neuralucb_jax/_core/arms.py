"""How arrays follow when arms are added or dropped."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")


class ArmChange(NamedTuple):
    """Of `before` arms, those `kept` stay in their order, and `added` new ones follow. It does only one of the two."""

    before: int
    kept: tuple[int, ...]
    added: int

    @property
    def after(self) -> int:
        """The new number of arms."""
        return len(self.kept) + self.added

    def renumbered(self, arms: Array) -> Array:
        """Returns the new number of each of `arms`, or −1 if it was dropped."""
        numbers = np.full(self.before, -1, np.int32)
        numbers[list(self.kept)] = range(len(self.kept))
        return jnp.asarray(numbers)[arms]

    def along(self, x: Array, axis: int, size: int, fill: Any = None) -> Array:
        """Brings an axis to `size`. It must end in groups that have an entry for each arm, as a flattened kernel does.

        A new arm's entries are `fill`, or else the average of the others.
        """
        x, groups = jnp.moveaxis(x, axis, -1), (size - x.shape[axis]) // (self.after - self.before)
        rest, own = jnp.split(x, [x.shape[-1] - groups * self.before], axis=-1)
        own = own.reshape(*x.shape[:-1], groups, self.before)
        new = jnp.mean(own, axis=-1, keepdims=True) if fill is None else fill
        new = jnp.broadcast_to(new, (*own.shape[:-1], self.added)).astype(x.dtype)
        own = jnp.concatenate([own[..., np.array(self.kept)], new], axis=-1)
        return jnp.moveaxis(jnp.concatenate([rest, own.reshape(*x.shape[:-1], -1)], axis=-1), -1, axis)

    def resized(self, tree: T, like: T, fill: Any = None) -> T:
        """Does `along` wherever an array's shape differs from its shape in `like`."""

        def resize(x: Array, like: Array) -> Array:
            for axis in np.flatnonzero(np.not_equal(x.shape, like.shape)):
                groups, rest = divmod(like.shape[axis] - x.shape[axis], self.after - self.before)
                if rest or not 0 < groups * self.before <= x.shape[axis]:
                    return like  # an optimiser such as Adafactor lays out its state anew at some sizes
                x = self.along(x, int(axis), like.shape[axis], fill)
            return x

        return jax.tree.map(resize, tree, like)
