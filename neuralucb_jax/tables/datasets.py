"""Reads a whole file into one matrix of features: labelled rows, or a policy's logs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.cells import read_whole
from neuralucb_jax.tables.columns import Columns, hardly_repeats
from neuralucb_jax.tables.formats import open_table
from neuralucb_jax.tables.leaks import refuse_leaks
from neuralucb_jax.tables.logs import expected_names, find_roles, propensity_hint, read_feedback
from neuralucb_jax.tables.source import Source
from neuralucb_jax.tables.words import counted, find, find_each, fold, is_named_like_an_id, listed, missing_words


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
    propensities: np.ndarray | None
    summary: str


class _Feature(NamedTuple):
    values: np.ndarray  # [rows] or [rows, width] numbers, or [rows] codes
    size: int  # the number of a category's values, or 0 for numbers


def read_labelled(
    path: str | os.PathLike[str],
    label: str | None,
    drop: Sequence[str],
    categorical: Sequence[str],
    missing: Sequence[str] | None = None,
) -> Labelled:
    """Reads features and classes. Rows without a label are dropped and counted."""
    with open_table(path, [label] if label else ["label"]) as source:
        if label is None:
            names = [name for name in source.names if not name.startswith("__index_level_")]  # pandas puts these last
            label = next((name for name in names if fold(name) == "label"), (names or source.names)[-1])
        label = find([label], source.names, "label")
        columns, names, texts = _read(source, label, [label], drop, categorical, missing)
        columns, unlabelled = _labelled_rows(columns, label)
        labels, num_arms = _arms(columns, label)
        if hardly_repeats(num_arms, len(labels)):
            raise ValueError(
                f"column {label!r} has {num_arms:,} distinct values in {len(labels):,} rows, so there is nothing to "
                "learn. Name the column that holds the classes."
            )
        features, notes = _features(columns, names, texts)
        if not features:
            raise ValueError(f"no column is left to use as a feature{''.join(f' ({note})' for note in notes[1:])}.")
        matrix = _matrix(features, len(labels))
    classes = tuple(columns.cell(label, int(np.argmax(labels == arm))).strip() for arm in range(num_arms))
    summary = _summary(path, source, notes + unlabelled, matrix, f"{num_arms} arms in {label!r}")
    return Labelled(matrix, labels, classes, summary)


def _labelled_rows(columns: Columns, label: str) -> tuple[Columns, list[str]]:
    """Returns the rows that have a label, and a note on the others."""
    if not (gaps := columns.gaps(label)).any():
        return columns, []
    words = sorted({columns.cell(label, row).strip() for row in np.flatnonzero(gaps)[: limits.JUDGED_ROWS]} - {""})
    advice = f" (if {listed(words, 3)} is a class, give `missing` a list without it)" * bool(words)
    if gaps.all():
        raise ValueError(f"column {label!r} is empty{advice}. Name the column that holds the classes.")
    return columns.take(np.flatnonzero(~gaps)), [f"dropped {counted(int(gaps.sum()), 'row')} without a label{advice}"]


def read_logs(
    path: str | os.PathLike[str],
    named: Mapping[str, str | None],
    drop: Sequence[str],
    categorical: Sequence[str],
    missing: Sequence[str] | None = None,
    keep: Sequence[str] = (),
) -> Logs:
    """Reads logs. `named` gives the column for each role, or None for the usual names. There may be no features."""
    with open_table(path, expected_names(named)) as source:
        roles = find_roles(source.names, named)
        columns, names, texts = _read(source, roles.action, roles, drop, categorical, missing)
        rewards, propensities = read_feedback(columns, roles)
        actions, num_arms = _arms(columns, roles.action)
        features, notes = _features(columns, names, texts)
        kinds = {name: bool(size) for name, (_, size) in features.items()}
        refuse_leaks(columns, kinds, actions, rewards, propensities, find_each(keep, source.names, "keep"))
        contexts = _matrix(features, len(actions))
    if ids := [name for name, feature in features.items() if is_named_like_an_id(name) and not feature.size]:
        notes.append(f"took {listed(ids, 5)} as numbers (name an id under `categorical` or `drop`)")
    summary = _summary(path, source, notes + propensity_hint(names, roles), contexts, f"{num_arms} {roles}")
    return Logs(contexts, actions, rewards, propensities, summary)


def _read(
    source: Source, arms: str, taken: Sequence[str | None], drop: Any, categorical: Any, missing: Any
) -> tuple[Columns, list[str], list[str]]:
    """Returns the columns, the names of those that may be features, and those among them that must be text."""
    left_out, texts = find_each(drop, source.names, "drop"), find_each(categorical, source.names, "categorical")
    words = missing_words(missing)
    columns = Columns(read_whole(source, [arms, *texts], words), source.delimiter, words)
    return columns, [name for name in source.names if name not in {*taken, *left_out}], texts


def _arms(columns: Columns, name: str) -> tuple[np.ndarray, int]:
    arms, count = columns.categories(name)
    if not 2 <= count <= limits.MAX_ARMS:
        raise ValueError(
            f"column {name!r} has {count:,} distinct values, but a file may have from 2 to {limits.MAX_ARMS:,} arms. "
            "Name the column that holds the classes."
        )
    return arms, count


def _features(columns: Columns, names: list[str], texts: list[str]) -> tuple[dict[str, _Feature], list[str]]:
    """Reads the useful columns, with notes. A missing number becomes the median, and missing text a category."""
    features, useless, missing = {}, [], 0
    for name in names:
        if reason := ("empty" * columns.is_empty(name) if name in texts else columns.no_use(name)):
            useless.append(f"{name!r} ({reason})")
        elif name in texts or (kind := columns.kind(name)) == "category" or columns.holds_few_lists(name):
            features[name], gaps = _Feature(*columns.categories(name, as_text=True)), columns.gaps(name)
            missing += int(gaps.sum())
        else:
            values = columns.numbers(name) if kind == "number" else columns.vectors(name)
            if (gaps := np.isnan(values)).any():
                values = np.where(gaps, np.nanmedian(np.where(gaps.all(axis=0), 0, values), axis=0), values)
            features[name], missing = _Feature(values, 0), missing + int(gaps.sum())
    categories = [name for name, feature in features.items() if feature.size]
    notes = [f"{len(features) - len(categories)} numeric and {len(categories)} text columns"]
    notes[0] += f" ({listed(categories, 5)})" * bool(categories)
    notes += [f"{counted(missing, 'missing value')} filled"] * bool(missing)
    return features, notes + [f"dropped {', '.join(useless)}"] * bool(useless)


def _matrix(features: dict[str, _Feature], num_rows: int) -> np.ndarray:
    """Lays the features side by side, with a one-hot block for each category."""
    one_hot = sum(feature.size for feature in features.values())
    if one_hot > limits.MAX_ONE_HOT or one_hot * num_rows > limits.MAX_MATRIX_CELLS:
        widest = max(features, key=lambda name: features[name].size)
        raise ValueError(
            f"its text makes {one_hot:,} one-hot features, over the limit of {limits.MAX_ONE_HOT:,} features and "
            f"{limits.MAX_MATRIX_CELLS:,} cells. Column {widest!r} alone has {features[widest].size:,} values: "
            "name it under `drop`."
        )
    starts = np.cumsum([0, *(size or values[0].size for values, size in features.values())])
    matrix = np.zeros((num_rows, starts[-1]), np.float32, order="F")
    for start, (values, size) in zip(starts, features.values(), strict=False):
        if size:
            matrix[np.arange(num_rows), start + values] = 1
        else:
            matrix[:, start : start + values[0].size] = values.reshape(num_rows, -1)
    return matrix


def _summary(path: str | os.PathLike[str], source: Source, notes: list[str], matrix: np.ndarray, what: str) -> str:
    size = f"{len(matrix):,} rows, {what}, {counted(matrix.shape[1], 'feature')}"
    return f"Read {Path(path).name}: {size} from {'; '.join([notes[0], *source.notes, *notes[1:]])}."
