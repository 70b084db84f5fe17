"""A labelled data set as a bandit: an arm for each class, and a reward of 1 for the right one."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.meshes import on_any_mesh
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.shuffling import draw_order, shuffled_row
from neuralucb_jax._core.tracing import numerics
from neuralucb_jax.envs.base import Environment, Round, as_array, check_finite, in_blocks


class Classification(Environment):
    """Shows the rows in a random order, which is drawn anew for each pass.

    Args:
        features: [rows, ...], numbers.
        labels: [rows], numbers or text. Unless `num_arms` is given, the arms are the distinct labels in sorted order.
        num_arms: says that the labels are already arms, from 0 to `num_arms` − 1.
        per_arm: gives each arm its own context, with the row in that arm's block, as the paper does.
        classes: the label of each arm. It is filled in from `labels`.
    """

    features: Any
    labels: Any
    num_arms: int = static(default=None)
    _: dataclasses.KW_ONLY
    per_arm: bool = static(default=False)
    classes: tuple[Any, ...] = static(default=None)

    def __post_init__(self) -> None:
        features, labels = map(as_array, (self.features, self.labels))
        is_table = features.dtype.kind in "biuf" and features.ndim >= 2 and features.size
        if not is_table or labels.shape != features.shape[:1]:
            raise ValueError(
                f"features is {features.dtype} of shape {features.shape} and labels has shape {labels.shape}. "
                "Pass numbers [rows, ...] and labels [rows], or read a file with text columns through from_file."
            )
        check_finite("features", features)
        if isinstance(labels, np.ndarray):
            labels = self._as_arms(labels)
        self._count("num_arms")
        self._flag("per_arm")
        self._set("classes", tuple(range(self.num_arms) if self.classes is None else self.classes))
        if len(self.classes) != self.num_arms:
            raise ValueError(f"classes has {len(self.classes)} labels, but there are {self.num_arms} arms.")
        is_long = features.dtype in (np.int64, np.uint64)  # JAX would cut these to their low 32 bits
        self._set("features", jnp.asarray(features, np.float32 if is_long else None))
        self._set("labels", jnp.asarray(labels, jnp.int32))

    def _as_arms(self, labels: np.ndarray) -> np.ndarray:
        if (missing := np.flatnonzero((labels != labels) | (labels == None))).size:  # noqa: E711
            raise ValueError(f"labels[{missing[0]}] is missing. Drop that row.")
        if self.num_arms is None:
            classes, labels = np.unique(labels, return_inverse=True)
            self._set("num_arms", len(classes))
            self._set("classes", classes.tolist() if self.classes is None else self.classes)
        elif not np.isin(labels, np.arange(self.num_arms)).all():
            raise ValueError(f"With num_arms={self.num_arms}, every label must be from 0 to {self.num_arms - 1}.")
        return labels

    def init(self, key: Array) -> Array:
        return draw_order(key)

    @on_any_mesh
    @numerics
    def draw(self, key: Array, instance: Array, t: ArrayLike) -> Round:
        row = shuffled_row(instance, t, len(self.labels))
        context = self.features[row].astype(jnp.result_type(self.features.dtype, jnp.float32))
        rewards = jax.nn.one_hot(self.labels[row], self.num_arms, dtype=context.dtype)
        context = in_blocks(context, self.num_arms) if self.per_arm else context
        return Round(context, rewards, rewards, jnp.ones(self.num_arms, bool))


def from_file(
    path: str | os.PathLike[str],
    label: str | None = None,
    *,
    drop: Sequence[str] = (),
    categorical: Sequence[str] = (),
    missing: Sequence[str] | None = None,
    quiet: bool = False,
    numeric: Sequence[str] = (),
    encoding: str | None = None,
) -> Classification:
    """Reads CSV or JSON Lines (gzipped too), Parquet, xlsx or npz. Numbers stay unscaled, and categories are one-hot.

    Args:
        path: the file, or a folder or a glob of several.
        label: the column of classes. By default the one named "label", or else the last.
        drop: columns to leave out.
        categorical: columns to read as text, even if they hold numbers.
        missing: the cells that stand for a missing value, besides empty ones. By default "?", "NA", "null" and so on.
        quiet: leaves out the line on stderr that says what was read.
        numeric: columns that are quantities, although they look like ids or dates.
        encoding: of a text file, such as "cp1250". By default it is detected.
    """
    from neuralucb_jax.logs.labelled import read_labelled  # it imports Arrow

    data = read_labelled(path, label, drop, categorical, numeric, missing, encoding)
    if not quiet:
        print(data.summary, file=sys.stderr)
    return Classification(data.features, data.labels, classes=data.classes)
