"""Brings a file of format 2 to format 3. The numbers here are those by which format 2 read its arrays."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.checkpoints.contents import Contents, Entry, renamed
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.networks.inputs import ONE_HOT_SCALE, SMALL_CATEGORY
from neuralucb_jax.training.regression import kept_widths

_NEW_SETTING = re.compile(r"(^|[./])(calibrate|bonus|tuning)(\.|$)")


def settings_now(saved: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    """Returns the static settings as format 3 has them. Some are new, and `train_steps` has another default."""
    owners = [name.removesuffix("agent") for name, kind in saved.items() if kind in ("Auto", "Ensemble")]
    added = {name: x for name, x in wanted.items() if name.startswith(tuple(owners)) or _NEW_SETTING.search(name)}
    steps = {name: x for name, x in wanted.items() if name.endswith("train_steps") and saved.get(name) == "10"}
    return added | dict(saved) | steps


class _Place(NamedTuple):
    """The names of the parts of an agent's state, which may be a blend's member."""

    settings: str
    params: str
    covariance: str
    own: str

    def member(self, index: int) -> "_Place":
        parts = f"{self.params}/{index}", f"{self.covariance}/{index}", f"{self.own}/members/{index}"
        return _Place(f"{self.settings}members.{index}.", *parts)


class _Migration:
    """Changes a copy of a file's arrays, one agent at a time. Each array may start with the axes of a stack."""

    def __init__(self, contents: Contents, wanted: Mapping[str, Any]) -> None:
        self.settings, self.arrays, self.wanted = contents.settings, dict(contents.arrays), wanted

    def get(self, name: str) -> np.ndarray:
        return self.arrays[name].array

    def put(self, name: str, array: Any) -> None:
        self.arrays[name] = Entry.of(np.asarray(array, self.wanted[name].dtype if name in self.wanted else None))

    def take(self, prefix: str) -> dict[str, np.ndarray]:
        """Removes the arrays below a name, and returns them."""
        names = [name for name in self.arrays if f"{name}/".startswith(f"{prefix}/")]
        return {name[len(prefix) + 1 :]: self.arrays.pop(name).array for name in names}

    def state(self, prefix: str, context: Structure | None) -> None:
        gamma, old = self.get(f"{prefix}gamma"), self.take(f"{prefix}monitor")
        for name in [name for name in self.wanted if name.startswith(f"{prefix}monitor/")]:
            self.put(name, old.get(name.rpartition("/")[2], np.zeros(self.wanted[name].shape)))
        place = _Place(prefix, f"{prefix}params", f"{prefix}covariance", f"{prefix}mean")
        self.put(f"{prefix}gamma", self.agent(place, gamma, context))

    def agent(self, place: _Place, gamma: np.ndarray, context: Any) -> np.ndarray:
        """Migrates an agent's own part, and returns its γ."""
        kind, own = self.settings[f"{place.settings}agent"], place.own
        if kind == "Auto" and context is not None:
            return self.auto(place, context)
        if kind == "Blend":
            record, gammas = self.take(f"{own}/record"), np.moveaxis(self.get(f"{own}/gammas"), -1, 0)
            self.put(f"{own}/gammas", _stack(*(self.agent(place.member(i), x, context) for i, x in enumerate(gammas))))
            self.put(f"{own}/errors", record["errors"])
            self.put(f"{own}/total", record["total"])
        elif f"{own}/key" in self.arrays:
            return self.network(place, kind, self.settings[f"{place.settings}loss"], gamma)
        return gamma

    def network(self, place: _Place, kind: str, loss: str, gamma: np.ndarray) -> np.ndarray:
        own = place.own
        old, key = self.take(f"{own}/normalizer"), self.take(f"{own}/key")[""]
        if kind == "NeuralUCB.paper":
            self.arrays = renamed(self.arrays, f"{own}/trainer", f"{own}/trainer/start")
            self.put(f"{own}/trainer/key", key)
            old = {f"scaler/{name}": x for name, x in old.items()}
        else:
            self.put(f"{own}/trainer/steps", np.minimum(self.get(f"{own}/trainer/steps"), 2**30))
            for name in self.wanted:
                if name.startswith((f"{own}/trainer/fisher", f"{own}/trainer/evidence")):
                    self.put(name, np.zeros(self.wanted[name].shape))
        for name in ("newness", "trainer/count", "trainer/newest", "embeddings/newest"):
            self.take(f"{own}/{name}")
        if f"{own}/unfaded" not in self.wanted:
            self.take(f"{own}/unfaded")
        if (correction := self.wanted.get(f"{own}/correction")) is not None:
            self.put(f"{own}/correction", np.zeros(correction.shape))
        self.put(f"{own}/unfitted", old["unfitted"][..., 0] if "unfitted" in old else np.zeros(gamma.shape))
        if old:
            self.scales(own, old, is_logistic=loss == "'logistic'")
        if "errors/count" not in old:
            return gamma
        count, variance, signal, noise, factor = (
            old[f"errors/{n}"] for n in ("count", "variance", "signal", "noise", "factor")
        )
        self.put(f"{own}/errors/sums", _stack(1, variance, 0, signal) * count[..., None] / 3)
        self.put(f"{own}/errors/levels", _stack(factor, variance * (1 - noise) / np.maximum(noise, 1e-6)))
        steadiness = np.minimum(noise**2 * factor, 1) * noise**16 * (kind != "Ensemble")  # it shortened each g
        return gamma / np.sqrt(1 + 7 * steadiness)

    def scales(self, own: str, old: Mapping[str, np.ndarray], is_logistic: bool) -> None:
        center, slopes, spread = _scaler(old)
        low, high, baseline = old["scaler/low"][..., -1], old["scaler/high"][..., -1], old.get("baseline")
        reward, least, margin = center[..., -1], np.finfo(center.dtype).min, (high - low) / 2
        link = (
            (0 if baseline is None else baseline, 1, least)
            if is_logistic
            else (reward, spread, least if baseline is None else baseline)
        )
        self.put(
            f"{own}/scales/columns",
            np.stack([center[..., :-1], slopes, (slopes * old["scaler/scale"][..., :-1]) ** 2], axis=-2),
        )
        self.put(f"{own}/scales/rewards", _stack(reward, spread, low - margin, high + margin, *link, 0))
        if (effects := f"{own}/embeddings/effects") in self.arrays and not is_logistic:
            self.put(effects, self.get(effects) / spread[..., None])

    def auto(self, place: _Place, context: Structure) -> np.ndarray:
        """The regression had scales and rows of its own. Its weights and its Z move to the network's scales."""
        own, (ridge, network), loss = place.own, map(place.member, (0, 1)), self.settings[f"{place.settings}loss"]
        old, record, gammas = self.take(ridge.own), self.take(f"{own}/record"), self.take(f"{own}/gammas")[""]
        self.arrays = renamed(self.arrays, network.own, f"{own}/network")
        gamma = self.network(network._replace(own=f"{own}/network"), "NeuralUCB", loss, gammas[..., 1])
        columns, rewards = (self.get(f"{own}/network/scales/{name}") for name in ("columns", "rewards"))
        center, slopes, spread = _scaler(old)
        heads = self.get(ridge.params).shape[-2]
        changes = [
            _change_of_inputs(context, heads, center[i], slopes[i], *columns[i][:2]) for i in np.ndindex(gamma.shape)
        ]
        change = np.reshape([matrix for matrix, _ in changes], gamma.shape + changes[0][0].shape)
        ratio, size = (spread / rewards[..., 1])[..., None, None], change.shape[-1]
        weights = ratio * self.get(ridge.params) @ change
        weights[..., 0] += ((center[..., -1] - rewards[..., 0]) / rewards[..., 1])[..., None]
        root = self.get(f"{ridge.covariance}/root") @ change[..., None, :, :]
        self.put(ridge.params, weights)
        self.put(
            f"{ridge.covariance}/root",
            np.linalg.qr(np.pad(root, [(0, 0)] * (root.ndim - 2) + [(0, size), (0, 0)]), "r"),
        )
        self.put(
            f"{own}/ridge", np.where(np.arange(size), np.median(old["ridge"], -1, keepdims=True), old["ridge"][..., :1])
        )
        share = record["weights"][..., 1] if changes[0][1] else np.ones_like(gamma)
        self.put(f"{own}/sums", _stack(share, 1) * record["total"][..., None] / 100)
        self.put(f"{own}/levels", _stack(old["noise"] * ratio[..., 0, 0], gammas[..., 0], share))
        arms = self.settings[f"{place.settings}num_arms"]
        crowd = 0.8 if arms == "None" else (np.clip(int(arms), 7, 28) / 7) ** 0.25
        return gamma * crowd * (1.4 if loss == "'logistic'" else 1)  # its `exploration` had these factors


def migrate(contents: Contents, wanted: Mapping[str, Any], contexts: Mapping[str, Structure]) -> Contents:
    """Returns the contents in format 3. `wanted` and `contexts` describe what they are read into."""
    migration = _Migration(contents, wanted)
    for prefix in contents.states():
        migration.state(prefix, contexts.get(prefix))
    for name in [name for name in migration.arrays if re.search(r"(^|/)residue$", name) and name not in wanted]:
        del migration.arrays[name]  # of a Z that is now rebuilt, which a user may have saved without its state
    return contents._replace(arrays=migration.arrays)


def _stack(*values: Any) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*values), axis=-1)


def _scaler(old: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each column's centre, with the reward's last, each feature's slope, and the rewards' unit."""
    center, scale = old["scaler/center"], old["scaler/scale"]
    shrinking = (1 + (scale.shape[-1] - 1) / 100) ** -0.5
    slopes = np.where(scale > 1e-30, shrinking / np.maximum(scale, 1e-30), 0)[..., :-1]
    return center, slopes, np.where(scale[..., -1] > 0, scale[..., -1], np.maximum(np.abs(center[..., -1]), 1))


def _change_of_inputs(
    context: Structure,
    heads: int,
    old_center: np.ndarray,
    old_slopes: np.ndarray,
    center: np.ndarray,
    slopes: np.ndarray,
) -> tuple[np.ndarray, bool]:
    """Returns the matrix that turns the regression's new inputs into its old ones, and whether they all stay."""
    parts: dict[bool, list[np.ndarray]] = {field.is_shared: [] for field in context.fields}
    start = 0
    for field in context.fields:
        if not field.vocabulary:
            at = slice(start, start := start + math.prod(field.shape))
            parts[field.is_shared].append(np.stack([center[at], slopes[at]]))
        elif field.vocabulary <= SMALL_CATEGORY:
            parts[field.is_shared].append(np.tile([[0], [ONE_HOT_SCALE]], field.vocabulary))
    sides = [np.hstack([np.zeros((2, 0)), *sorted(part, key=np.size)]) for part in parts.values()]
    widths = [max(side.shape[1], 1) for side in sides]
    if len(widths) == 1:
        widths = [min(widths[0], 2_048)]
    else:
        arms = min(widths[1], max(1_024 // (1 + widths[0]), 64) - 1)
        widths = [min(widths[0], 1_024 // (1 + arms) - 1), arms]
    matrices: list[Any] = []
    is_whole, start = True, 0
    for side, width, kept in zip(sides, widths, kept_widths([1 + side.shape[1] for side in sides], heads), strict=True):
        both = min(width, kept - 1)
        (new_center, new_slope), at = side[:, :both], slice(start, start + both)
        matrix = np.zeros((1 + width, kept))
        matrix[: 1 + both, 0] = [1, *old_slopes[at] * (new_center - old_center[at])]
        matrix[1 : 1 + both, 1 : 1 + both] = np.diag(old_slopes[at] / np.where(new_slope > 0, new_slope, np.inf))
        matrices.append(matrix)
        is_whole, start = is_whole and both >= min(width, side.shape[1]), start + width
    return functools.reduce(np.kron, matrices), is_whole
