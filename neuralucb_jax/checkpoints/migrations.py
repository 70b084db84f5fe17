"""Brings a file of any released format to the current one, one version at a time.

A migration knows names and arrays only, and none of the library's classes, so it stays right when those change.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple, Self

import numpy as np

VERSION = 2


class Entry(NamedTuple):
    """An array of a file."""

    layout: str  # such as "float32[3, 4]". The array itself may hold the bits of a key or a bfloat16
    array: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        """Wraps an array of a dtype that NumPy has."""
        return cls(f"{array.dtype}{list(array.shape)}", array)


class Contents(NamedTuple):
    """What a file holds. A state within a user's pytree has its path before each of its names."""

    settings: dict[str, str]
    arrays: dict[str, Entry]

    def states(self) -> dict[str, str]:
        """Returns the kind of agent of each state, by the prefix of its names."""
        prefixes = (name.removesuffix("context shape") for name in self.settings if name.endswith("context shape"))
        return {prefix: self.settings[f"{prefix}agent"] for prefix in prefixes}


def migrate(version: int, contents: Contents, wanted: Collection[str]) -> Contents:
    """Returns the contents in the current format. `wanted` are the names of the pytree that they are read into."""
    for step in range(version, VERSION):
        contents = _MIGRATIONS[step](contents, wanted)
    return contents


_RIDGE_NAMES_2 = {"_training": "mean/constants", "covariance/rewards": "mean/rewards"}
_NETWORK_NAMES_2 = {
    "_training/descent/lead": "mean/trainer/offset",
    "_training/descent": "mean/trainer",
    "_training/moments": "mean/normalizer/moments",
    "_training/scaler": "mean/normalizer/scaler",
    "_training": "mean",
}
_NAMES_2 = {
    "LinUCB": _RIDGE_NAMES_2,
    "KernelUCB": _RIDGE_NAMES_2,
    "NeuralUCB0": _RIDGE_NAMES_2,
    "NeuralUCB": _NETWORK_NAMES_2,
    "NTKUCB": _NETWORK_NAMES_2,
    "NeuralUCB.paper": {"_training/initial": "mean/trainer", **_NETWORK_NAMES_2},
}


def _from_1(contents: Contents, wanted: Collection[str]) -> Contents:
    """Format 1 named arrays after attributes, and kept a regression's rewards in the dual form's Z."""
    arrays = contents.arrays
    for prefix, kind in contents.states().items():
        for old, new in _NAMES_2[kind].items():
            arrays = _renamed(arrays, prefix + old, prefix + new)
        if f"{prefix}mean/replay/rows/rewards" in arrays:
            arrays[f"{prefix}mean/replay/count"] = arrays[f"{prefix}num_observations"]
    for name in [name for name in arrays if name.endswith("tiles")]:  # a network's dual form kept zeros there
        if (rewards := name.removesuffix("tiles") + "rewards") not in wanted:
            arrays.pop(rewards, None)
    return contents._replace(arrays=arrays)


def _renamed(arrays: dict[str, Entry], old: str, new: str) -> dict[str, Entry]:
    """Moves the array called `old`, or all those below it."""
    below = re.compile(rf"{re.escape(old)}(/|$)")
    return {new + name.removeprefix(old) if below.match(name) else name: entry for name, entry in arrays.items()}


_MIGRATIONS: dict[int, Callable[[Contents, Collection[str]], Contents]] = {1: _from_1}
