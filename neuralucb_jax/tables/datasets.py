"""The two kinds of file that users bring: labelled rows, and a policy's logs."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.columns import Columns, hardly_repeats
from neuralucb_jax.tables.formats import counted, fold, read_table

LOG_COLUMNS = {
    "action": ("action", "arm", "item_id"),
    "reward": ("reward", "click", "label"),
    "propensity": ("propensity", "propensity_score", "pscore"),
}


class Labelled(NamedTuple):
    """A classification set, with a line on how it was read."""

    features: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]  # each as it is first written
    summary: str


class Logs(NamedTuple):
    """Logged rounds, with a line on how they were read."""

    contexts: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    propensities: np.ndarray
    summary: str


def read_labelled(
    path: str | os.PathLike[str], label: str | None, drop: Sequence[str], categorical: Sequence[str]
) -> Labelled:
    """Reads features and classes. Rows without a label are dropped and counted."""
    with _naming(path):
        columns = Columns(read_table(path, [label or "label"]))
        if label is None:
            names = list(columns.table.columns)
            names = [name for name in names if not name.startswith("__index_level_")] or names  # pandas puts these last
            label = next((name for name in names if fold(name) == "label"), names[-1])
        label = columns.find([label], "label")
        rows = ~columns.gaps(label)
        labels, num_arms = _arms(columns, label, rows)
        if hardly_repeats(num_arms, len(labels)):
            raise ValueError(
                f"column {label!r} has {num_arms:,} distinct values in {len(labels):,} rows, so there is nothing to "
                "learn. Name the column that holds the classes."
            )
        firsts = columns.table.columns[label][rows][np.unique(labels, return_index=True)[1]]
        features = _features(columns, [label], drop, categorical, rows)
    if not rows.all():
        columns.notes.append(f"dropped {counted(int((~rows).sum()), 'row')} without a label")
    summary = _summary(path, columns, features, f"{num_arms} arms in {label!r}")
    return Labelled(features, labels, tuple(str(cell).strip() for cell in firsts), summary)


def read_logs(
    path: str | os.PathLike[str], named: dict[str, str | None], drop: Sequence[str], categorical: Sequence[str]
) -> Logs:
    """Reads logs. `named` gives the column for each role in `LOG_COLUMNS`, or None for the usual names."""
    wanted = {role: [name] if (name := named[role]) else usual for role, usual in LOG_COLUMNS.items()}
    with _naming(path):
        columns = Columns(read_table(path, [name for names in wanted.values() for name in names]))
        action, reward, propensity = roles = [columns.find(names, role) for role, names in wanted.items()]
        for role, name in zip(wanted, roles, strict=True):
            columns.refuse(name, columns.gaps(name), f"is a missing {role}", "Fill it in, or delete the row.")
        propensities, rewards = (
            columns.numbers(name, "Write it as one, such as 1, 0 or 0.25.") for name in (propensity, reward)
        )
        impossible = (propensities <= 0) | (propensities > 1)
        columns.refuse(
            propensity, impossible, "is not a propensity in (0, 1]", "Log the probability that the action had."
        )
        rows = np.ones(len(rewards), bool)
        actions, num_arms = _arms(columns, action, rows)
        contexts = _features(columns, roles, drop, categorical, rows)
    what = f"{num_arms} arms in {action!r}, rewards in {reward!r}, propensities in {propensity!r}"
    return Logs(contexts, actions, rewards, propensities, _summary(path, columns, contexts, what))


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _arms(columns: Columns, name: str, rows: np.ndarray) -> tuple[np.ndarray, int]:
    arms, count = columns.categories(name, rows)
    if not 2 <= count <= limits.MAX_ARMS:
        raise ValueError(
            f"column {name!r} has {count:,} distinct values, but a file may have from 2 to {limits.MAX_ARMS:,} arms. "
            "Name the column that holds the classes."
        )
    return arms, count


def _features(
    columns: Columns, taken: list[str], drop: Sequence[str], categorical: Sequence[str], rows: np.ndarray
) -> np.ndarray:
    def found(names: Sequence[str], option: str) -> list[str]:
        return [columns.find([name], f"option `{option}`") for name in ([names] if isinstance(names, str) else names)]

    left_out = {*taken, *found(drop, "drop")}
    names = [name for name in columns.table.columns if name not in left_out]
    return columns.features(names, found(categorical, "categorical"), rows)


def _summary(path: str | os.PathLike[str], columns: Columns, features: np.ndarray, what: str) -> str:
    size = f"{len(features):,} rows, {what}, {counted(features.shape[1], 'feature')}"
    return f"Read {Path(path).name}: {size} from {'; '.join(columns.notes)}."
