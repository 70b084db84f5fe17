"""Brings a file of format 1 to format 2, less what format 3 has no use for."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuralucb_jax.checkpoints.contents import Contents, Entry, renamed

_RIDGE_NAMES = {"_training": "mean/constants", "covariance/rewards": "mean/rewards"}
_NETWORK_NAMES = {
    "_training/descent/lead": "mean/trainer/offset",
    "_training/descent": "mean/trainer",
    "_training/replay/rows/heads": "mean/replay/rows/arms",
    "_training": "mean",
}
_NAMES = {
    "LinUCB": _RIDGE_NAMES,
    "KernelUCB": _RIDGE_NAMES,
    "NeuralUCB0": _RIDGE_NAMES,
    "NeuralUCB": _NETWORK_NAMES,
    "NTKUCB": _NETWORK_NAMES,
    "NeuralUCB.paper": {"_training/initial": "mean/trainer", **_NETWORK_NAMES},
}


def migrate(contents: Contents, wanted: Mapping[str, Any]) -> Contents:
    """Format 1 named arrays after attributes, kept a regression's rewards in Z, and had residues for Z's root only."""
    arrays = contents.arrays
    for prefix, kind in contents.states().items():
        for old, new in _NAMES[kind].items():
            arrays = renamed(arrays, prefix + old, prefix + new)
        if f"{prefix}mean/replay/rows/rewards" in arrays:
            arrays = _network_from_1(arrays, prefix, kind, contents.settings[f"{prefix}loss"])
        elif root := arrays.get(f"{prefix}covariance/root"):
            arrays[f"{prefix}mean/residue"] = Entry.of(np.zeros_like(root.array[..., 0]))
    return contents._replace(arrays=_z_from_1(arrays, wanted))


def _network_from_1(arrays: dict[str, Entry], prefix: str, kind: str, loss: str) -> dict[str, Entry]:
    """Format 1 had no sample of older rows, no record of errors, and running moments in place of the buffer's."""
    count, mean = arrays[f"{prefix}num_observations"].array, f"{prefix}mean/"
    old = {name.removeprefix(mean): entry.array for name, entry in arrays.items() if name.startswith(mean)}
    new = {"replay/count": count, "replay/stored": np.minimum(count, old["replay/rows/rewards"].shape[-1])}
    new["unfaded"] = np.zeros_like(count)
    is_paper = kind == "NeuralUCB.paper"
    if not is_paper:
        new |= _ring_from_1(old, count)
        offsets = {name: x for name, x in old.items() if f"{name}/".startswith("trainer/offset/")}
        new |= {name.replace("offset", "anchor", 1): np.zeros_like(x) for name, x in offsets.items()}
    if "scaler/center" in old:
        varied, center = old["moments/low"] <= old["moments/high"], old["scaler/center"]
        scaler = {name: old[f"scaler/{name}"] for name in ("is_fitted", "center", "scale")}
        scaler |= {end: np.where(varied, old[f"moments/{end}"], center) for end in ("low", "high")}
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
    zero = np.zeros_like(old["scaler/optimism"])
    errors = {"count": zero, "variance": zero, "signal": zero, "noise": zero, "factor": zero + 1}
    baseline = zero + (np.finfo(zero.dtype).min if loss == "'squared'" else 0)
    return {f"errors/{name}": x for name, x in errors.items()} | {"baseline": baseline, "unfitted": count[..., None]}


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
