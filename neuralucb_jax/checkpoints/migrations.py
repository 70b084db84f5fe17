"""Brings a file of any released format to the current one, one version at a time.

A migration knows names and arrays only, and none of the library's classes, so it stays right when those change.
"""

import re
from collections.abc import Callable, Mapping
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
    """What a file holds. The names of a state inside a user's pytree have that state's path as a prefix."""

    settings: dict[str, str]
    arrays: dict[str, Entry]

    def states(self) -> dict[str, str]:
        """Returns the kind of agent of each state, by the prefix of its names."""
        prefixes = (name.removesuffix("context shape") for name in self.settings if name.endswith("context shape"))
        return {prefix: self.settings[f"{prefix}agent"] for prefix in prefixes}


def migrate(version: int, contents: Contents, wanted: Mapping[str, Any]) -> Contents:
    """Returns the contents in the current format. `wanted` names the arrays of the pytree that they are read into."""
    for step in range(version, VERSION):
        contents = _MIGRATIONS[step](contents, wanted)
    return contents


_RIDGE_NAMES_2 = {"_training": "mean/constants", "covariance/rewards": "mean/rewards"}
_NETWORK_NAMES_2 = {
    "_training/descent/lead": "mean/trainer/offset",
    "_training/descent": "mean/trainer",
    "_training/replay/rows/heads": "mean/replay/rows/arms",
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


def _from_1(contents: Contents, wanted: Mapping[str, Any]) -> Contents:
    """Format 1 named arrays after attributes, kept a regression's rewards in Z, and had residues for Z's root only."""
    arrays = contents.arrays
    for prefix, kind in contents.states().items():
        for old, new in _NAMES_2[kind].items():
            arrays = _renamed(arrays, prefix + old, prefix + new)
        if f"{prefix}mean/replay/rows/rewards" in arrays:
            arrays = _network_from_1(arrays, prefix, kind, contents.settings[f"{prefix}loss"])
            if (arms := contents.settings[f"{prefix}num_arms"]) != "None":
                gamma = arrays[f"{prefix}gamma"].array
                arrays[f"{prefix}mean/newness"] = Entry.of(np.zeros((*gamma.shape, int(arms)), gamma.dtype))
        elif root := arrays.get(f"{prefix}covariance/root"):
            arrays[f"{prefix}mean/residue"] = Entry.of(np.zeros_like(root.array[..., 0]))
        noted = (name for name in wanted if name.startswith(f"{prefix}monitor/"))  # the monitor starts empty
        arrays = arrays | {name: Entry.of(np.zeros(wanted[name].shape, wanted[name].dtype)) for name in noted}
    return contents._replace(arrays=_z_from_1(arrays, wanted))


def _network_from_1(arrays: dict[str, Entry], prefix: str, kind: str, loss: str) -> dict[str, Entry]:
    """Format 1 had no sample of older rows, no record of errors, and running moments in place of the buffer's."""
    count, mean = arrays[f"{prefix}num_observations"].array, f"{prefix}mean/"
    old = {name.removeprefix(mean): entry.array for name, entry in arrays.items() if name.startswith(mean)}
    new = {"replay/count": count, "replay/stored": np.minimum(count, old["replay/rows/rewards"].shape[-1])}
    new["unfaded"] = np.zeros_like(count)
    is_paper = kind == "NeuralUCB.paper"
    if not is_paper:
        new |= _ring_from_1(old, count) | {"trainer/count": count, "trainer/newest": np.zeros_like(count)}
        offsets = {name: x for name, x in old.items() if f"{name}/".startswith("trainer/offset/")}
        new |= {name.replace("offset", "anchor", 1): np.zeros_like(x) for name, x in offsets.items()}
    if "scaler/center" in old:
        varied, center = old["moments/low"] <= old["moments/high"], old["scaler/center"]
        scaler = {name: old[f"scaler/{name}"] for name in ("is_fitted", "center", "scale")}
        scaler |= {end: np.where(varied, old[f"moments/{end}"], center) for end in ("low", "high")}
        scaler["reach"] = np.zeros_like(center)
        if not is_paper:
            scaler = {f"scaler/{name}": x for name, x in scaler.items()} | _calibration_from_1(old, count, loss)
        new |= {f"normalizer/{name}": x for name, x in scaler.items()}
    gone = (f"{mean}moments/", f"{mean}scaler/", f"{mean}trainer/noise")
    kept = {name: entry for name, entry in arrays.items() if not name.startswith(gone)}
    return kept | {mean + name: Entry.of(np.asarray(array)) for name, array in new.items()}


def _ring_from_1(old: dict[str, np.ndarray], count: np.ndarray) -> dict[str, np.ndarray]:
    """Moves each row to its slot in a ring that is longer by three quarters."""
    recent = old["replay/rows/rewards"].shape[-1]
    size, newest = recent + 3 * recent // 4, count[..., None].astype(np.int64) - 1
    ages = (newest - np.arange(size)) % size
    is_used, sources = ages < np.minimum(newest + 1, recent), (newest - ages) % recent

    def moved(rows: np.ndarray) -> np.ndarray:
        shape = ages.shape + (1,) * (rows.ndim - ages.ndim)
        return is_used.reshape(shape) * np.take_along_axis(rows, sources.reshape(shape), count.ndim)

    ring = {name: moved(rows) for name, rows in old.items() if name.startswith("replay/rows/")}
    return ring | {"replay/weights": is_used.astype(old["replay/rows/rewards"].dtype)} if size > recent else ring


def _calibration_from_1(old: dict[str, np.ndarray], count: np.ndarray, loss: str) -> dict[str, np.ndarray]:
    """Returns a calibration that keeps the predictions, has no recorded errors, and refits at the next training."""
    gamma = old["scaler/optimism"]

    def full(value: Any, *shape: int) -> np.ndarray:
        return np.full(gamma.shape + shape, value, gamma.dtype)

    errors = {"count": full(0), "variance": full(1), "signal": full(0), "noise": full(0.5), "factor": full(1)}
    for part in ("new", "run"):
        errors |= {f"{part}/sums": full(0, 5), f"{part}/ends": full(0, 2)}
    return {f"errors/{name}": x for name, x in errors.items()} | {
        "baseline": full(np.finfo(gamma.dtype).min if loss == "'squared'" else 0),
        "allowance/best": old["moments/held_high"][..., 0, -1],
        "allowance/peak": old["scaler/peak_reward_scale"],
        "allowance/openness": full(1),
        "allowance/proven": full(0),
        "unfitted": np.stack([full(count), full(0)], axis=-1),
        "gamma": gamma if loss == "'squared'" else full(1),
    }


def _z_from_1(old: dict[str, Entry], wanted: Mapping[str, Any]) -> dict[str, Entry]:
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


_MIGRATIONS: dict[int, Callable[[Contents, Mapping[str, Any]], Contents]] = {1: _from_1}
