"""The two kinds of node that give a context more meaning than a pytree of numbers has."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from neuralucb_jax._core.settings import Settings, check_count, static


class Category(Settings):
    """A value from a fixed vocabulary, such as a country or a user's id, as a leaf of a context.

    It is never scaled. The default network embeds it, and gives a rarely seen value a wide bonus. Your own network gets
    the index as an int32. Ridge agents take a small vocabulary as one-hot columns.

    Args:
        index: a whole number from 0 to `size` − 1, or an array of several, such as an item's tags. Any other number
            makes the context invalid, as a NaN does.
        size: the number of values. It is static.
    """

    index: Any
    size: int = static()

    def __post_init__(self) -> None:
        self._set("size", check_count("A Category's size", self.size, most=2**31 - 1))
        is_on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(self.index))
        index = jnp.asarray(self.index) if is_on_device else np.asarray(self.index)
        check_index(index)
        self._set("index", index if is_on_device else np.clip(index.astype(float), -1, self.size).astype(np.int32))


class Candidates(Settings):
    """The context of a round whose arms have features of their own, beside a part that they all share.

    Use it with an agent that has no `num_arms`. The number of candidates may differ from one call to the next. To learn
    from a reward, it is enough to pass the played candidate alone, with the action 0.

    Args:
        shared: what is known of the user or the request: an array, a pytree of arrays and `Category` leaves, or None.
        arms: the same for the candidates. Every leaf starts with an axis over them.
    """

    shared: Any
    arms: Any


def is_category(node: Any) -> bool:
    """Tells a `Category` from other nodes, for JAX's `is_leaf`."""
    return isinstance(node, Category)


def check_index(index: Any) -> None:
    """Refuses the index of a `Category` unless its dtype holds whole numbers."""
    if index.dtype.kind not in "iub":
        raise ValueError(
            f"A Category's index must be whole numbers, but its dtype is {index.dtype}. Number its values."
        )
