"""Reads a whole file of labelled rows into one matrix of features. Its fields are chosen as a policy's are."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neuralucb_jax.logs.fields import Field, Vocabulary
from neuralucb_jax.logs.schema import FieldOptions, described, fields_of_columns
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.cells import read_whole
from neuralucb_jax.tables.columns import Columns, hardly_repeats
from neuralucb_jax.tables.formats import Reading, open_table
from neuralucb_jax.tables.words import as_names, counted, find, find_each, fold, listed, missing_words


class Labelled(NamedTuple):
    """A classification set, with a line on how it was read."""

    features: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]  # each as it is first written
    summary: str


def read_labelled(
    path: str | os.PathLike[str],
    label: str | None,
    drop: Sequence[str],
    categorical: Sequence[str],
    numeric: Sequence[str],
    missing: Sequence[str] | None,
    encoding: str | None,
) -> Labelled:
    """Reads features and classes. Rows without a label are dropped and counted."""
    reading = Reading([label or "label"], True, encoding=encoding, plain=[*as_names(drop), *as_names(categorical)])
    with open_table(path, reading) as source:
        if label is None:
            names = [name for name in source.names if not name.startswith("__index_level_")]  # pandas puts these last
            label = next((name for name in names if fold(name) == "label"), (names or source.names)[-1])
        label, left_out = find([label], source.names, "label"), find_each(drop, source.names, "drop")
        asked = find_each(categorical, source.names, "categorical"), find_each(numeric, source.names, "numeric")
        options = FieldOptions(*asked, missing_words(missing))
        table = read_whole(source, [label, *options.categorical], options.missing)
        columns, unlabelled = _labelled_rows(Columns(table, source, options.missing), label)
        labels, num_arms = _classes(columns, label)
        fields, notes = fields_of_columns(columns, [n for n in source.names if n not in (label, *left_out)], options)
        if not fields:
            raise ValueError(f"no column is left to use as a feature{''.join(f' ({note})' for note in notes)}.")
        matrix, num_gaps = _matrix(columns, fields), sum(int(columns.gaps(field.name).sum()) for field in fields)
    classes = tuple(columns.cell(label, int(np.argmax(labels == arm))).strip() for arm in range(num_arms))
    size = f"{len(matrix):,} rows, {num_arms} arms in {label!r}, {counted(matrix.shape[1], 'feature')}"
    notes = [
        *described(fields),
        *source.notes,
        *[f"{counted(num_gaps, 'missing value')} filled"] * bool(num_gaps),
        *notes,
    ]
    return Labelled(matrix, labels, classes, f"Read {Path(path).name}: {size}; {'; '.join(notes + unlabelled)}.")


def _labelled_rows(columns: Columns, label: str) -> tuple[Columns, list[str]]:
    """Returns the rows that have a label, and a note on the others."""
    if not (gaps := columns.gaps(label)).any():
        return columns, []
    words = sorted({columns.cell(label, row).strip() for row in np.flatnonzero(gaps)[: limits.JUDGED_ROWS]} - {""})
    advice = f" (if {listed(words, 3)} is a class, give `missing` a list without it)" * bool(words)
    if gaps.all():
        raise ValueError(f"column {label!r} is empty{advice}. Name the column that holds the classes.")
    return columns.take(np.flatnonzero(~gaps)), [f"dropped {counted(int(gaps.sum()), 'row')} without a label{advice}"]


def _classes(columns: Columns, name: str) -> tuple[np.ndarray, int]:
    labels, count = columns.categories(name)
    if not 2 <= count <= limits.MAX_ARMS:
        problem = f", but a file may have from 2 to {limits.MAX_ARMS:,} arms"
    elif hardly_repeats(count, len(labels)):
        problem = f" in {len(labels):,} rows, so there is nothing to learn"
    else:
        return labels, count
    raise ValueError(f"column {name!r} has {count:,} distinct values{problem}. Name the column that holds the classes.")


def _matrix(columns: Columns, fields: list[Field]) -> np.ndarray:
    """Lays the fields side by side, with a one-hot block for each category."""
    categories = {field.name: columns.categories(field.name) for field in fields if isinstance(field, Vocabulary)}
    widths = [categories[field.name][1] if isinstance(field, Vocabulary) else field.width for field in fields]
    one_hot = sum(count for _, count in categories.values())
    if one_hot > limits.MAX_ONE_HOT or sum(widths) * len(columns) > limits.MAX_MATRIX_CELLS:
        raise ValueError(
            f"it makes {sum(widths):,} features, over the limit of {limits.MAX_ONE_HOT:,} one-hot ones or "
            f"{limits.MAX_MATRIX_CELLS:,} cells. Column {fields[np.argmax(widths)].name!r} alone has {max(widths):,}: "
            "name it under `drop`, or under `numeric` if it is a quantity."
        )
    matrix = np.zeros((len(columns), sum(widths)), np.float32, order="F")
    for field, start in zip(fields, np.cumsum([0, *widths]), strict=False):
        if isinstance(field, Vocabulary):
            matrix[np.arange(len(columns)), start + categories[field.name][0]] = 1
        else:
            matrix[:, start : start + field.width] = field.encode_column(columns, field.name)
    return matrix
