"""What a file holds: settings, and arrays by name."""

import re
from typing import Any, NamedTuple, Self

import numpy as np


def layout_of(array: Any) -> str:
    """Spells out an array's dtype and shape as a file's header does."""
    return f"{array.dtype}{list(array.shape)}"


class Entry(NamedTuple):
    """An array of a file."""

    layout: str  # such as "float32[3, 4]". The array itself may hold the bits of a key or a bfloat16
    array: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        """Wraps an array of a dtype that NumPy has."""
        return cls(layout_of(array), array)


class Contents(NamedTuple):
    """What a file holds. The names of a state inside a user's pytree have that state's path as a prefix."""

    settings: dict[str, str]
    arrays: dict[str, Entry]

    def states(self) -> dict[str, str]:
        """Returns the kind of agent of each state, by the prefix of its names."""
        prefixes = (name.removesuffix("context shape") for name in self.settings if name.endswith("context shape"))
        return {prefix: self.settings[f"{prefix}agent"] for prefix in prefixes}


def renamed(arrays: dict[str, Entry], old: str, new: str) -> dict[str, Entry]:
    """Moves the array called `old`, or all those below it."""
    below = re.compile(rf"{re.escape(old)}(/|$)")
    return {new + name.removeprefix(old) if below.match(name) else name: entry for name, entry in arrays.items()}
