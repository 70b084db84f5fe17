"""Brings a file of any released format to the current one, one version at a time.

A migration knows names and arrays only, and none of the library's classes, so it stays right when those change.
"""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import numpy as np

VERSION = 2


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
    """Format 1 named arrays after attributes, kept a regression's rewards in Z, and had residues for Z's root only."""
    arrays = contents.arrays
    for prefix, kind in contents.states().items():
        for old, new in _NAMES_2[kind].items():
            arrays = _renamed(arrays, prefix + old, prefix + new)
        if f"{prefix}mean/replay/rows/rewards" in arrays:
            arrays[f"{prefix}mean/replay/count"] = arrays[f"{prefix}num_observations"]
        elif root := arrays.get(f"{prefix}covariance/root"):
            arrays[f"{prefix}mean/residue"] = Entry.of(np.zeros_like(root.array[..., 0]))
        if mean := arrays.get(f"{prefix}mean/normalizer/moments/mean"):
            residues = np.stack([np.zeros_like(mean.array)] * 4, axis=-2)
            arrays[f"{prefix}mean/normalizer/moments/residues"] = Entry.of(residues)
    return contents._replace(arrays=_z_from_1(arrays, wanted))


def _z_from_1(old: dict[str, Entry], wanted: Collection[str]) -> dict[str, Entry]:
    """Finds each Z by its arrays, since a user may have saved one without its state."""
    arrays = dict(old)
    for prefix in [name.removesuffix("regularization") for name in old if name.endswith("regularization")]:
        if f"{prefix}tiles" in old and f"{prefix}rewards" not in wanted:
            arrays.pop(f"{prefix}rewards", None)  # zeros, for a network
        if all(prefix + name in old for name in ("root", "residue", "log_det")):
            log_det = old[f"{prefix}log_det"].array
            arrays[f"{prefix}log_det"] = Entry.of(np.stack([log_det, np.zeros_like(log_det)], axis=-1))
        for name in [name for name in old if re.fullmatch(rf"{re.escape(prefix)}sums/\d+", name)]:
            residue = f"{prefix}residues/{name.rpartition('/')[2]}"
            if residue in wanted:
                arrays[residue] = Entry.of(np.zeros_like(old[name].array))
    return arrays


def _renamed(arrays: dict[str, Entry], old: str, new: str) -> dict[str, Entry]:
    """Moves the array called `old`, or all those below it."""
    below = re.compile(rf"{re.escape(old)}(/|$)")
    return {new + name.removeprefix(old) if below.match(name) else name: entry for name, entry in arrays.items()}


_MIGRATIONS: dict[int, Callable[[Contents, Collection[str]], Contents]] = {1: _from_1}
