"""Turns a source's batches into columns of numbers and of text. Arrow does the work on each cell."""

import contextlib
import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.source import Batch, Source, as_arrow, as_numpy, check_size
from neuralucb_jax.tables.words import (
    DURATION,
    LETTERS,
    NO_ENTRY,
    THOUSANDS,
    TO_PLAIN,
    TRUTHS,
    WRITTEN_WITH,
    fold,
    seconds_in,
)


class Table(NamedTuple):
    """Columns in memory: NumPy arrays for plain numbers, and Arrow arrays for the rest."""

    columns: dict[str, Any]
    rows: np.ndarray
    pointed: set[str]  # the columns of numbers whose text showed that the point is the decimal mark

    def take(self, wanted: np.ndarray) -> "Table":
        """Keeps the rows at these indices."""
        rows = as_arrow(wanted)
        columns = {name: x[wanted] if isinstance(x, np.ndarray) else x.take(rows) for name, x in self.columns.items()}
        return Table(columns, self.rows[wanted], self.pointed)


def table_of(batch: Batch, as_text: Collection[str], missing: Collection[str]) -> Table:
    """Reads as numbers each column that plainly holds them, unless it is wanted `as_text`."""
    table = Table(dict(zip(batch.data.column_names, batch.data.columns, strict=True)), batch.rows, set())
    for name, column in table.columns.items():
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            numbers = as_numpy(column)
            is_rounded = pa.types.is_integer(column.type) and column.null_count and (np.abs(numbers) >= 2**53).any()
            table.columns[name] = column.cast(pa.string()) if is_rounded else numbers
        elif pa.types.is_null(column.type):
            table.columns[name] = column.cast(pa.string())
        elif name not in as_text and pa.types.is_string(column.type) and (read := _plain_numbers(column, missing)):
            table.columns[name] = read[0]
            table.pointed.update([name] * read[1])
    return table


def read_whole(source: Source, as_text: Collection[str], missing: Collection[str]) -> Table:
    """Does as `table_of` does for all the rows. It works a piece at a time, so that numbers are never held as text."""
    check_size(cells=source.num_rows * source.width)
    pieces, size, pointed = [], 0, set()
    source.hints.nulls = [spelled for word in missing for spelled in (word, word.upper(), word.title())] + ["NaN"]
    for batch in source.pieces():
        pieces.append(table_of(batch, as_text, missing))
        pointed |= pieces[-1].pointed
        plain = ((i, name) for i, name in enumerate(source.names) if isinstance(pieces[-1].columns[name], np.ndarray))
        source.hints.types = {index: pa.float64() if name in pointed else pa.int64() for index, name in plain}
        size += sum(column.nbytes for column in pieces[-1].columns.values() if not isinstance(column, np.ndarray))
        check_size(size, limits.MAX_TEXT_BYTES)
    columns, source.hints.types = {}, {}
    for name in source.names:
        parts = [piece.columns.pop(name) for piece in pieces]
        if all(isinstance(part, np.ndarray) for part in parts):
            columns[name] = np.concatenate(parts)
        elif not any(isinstance(part, np.ndarray) for part in parts):
            columns[name] = pa.chunked_array([chunk for part in parts for chunk in part.chunks])
    if mixed := [name for name in source.names if name not in columns]:  # read again, to have each cell as written
        chunks: dict[str, list[pa.Array]] = {name: [] for name in mixed}
        for batch in source.pieces():
            for name in mixed:
                chunks[name] += batch.data[name].cast(pa.string()).chunks
        columns |= {name: pa.chunked_array(chunks[name]) for name in mixed}
    rows = np.concatenate([piece.rows for piece in pieces])
    return Table({name: columns[name] for name in source.names}, rows, pointed - set(mixed))


def _plain_numbers(column: pa.ChunkedArray, missing: Collection[str]) -> tuple[np.ndarray, bool] | None:
    """Returns the numbers, and whether they prove that "." is the decimal mark. None leaves the column as text."""
    probe = column.slice(0, limits.PROBED_CELLS)
    if _cast(probe, missing) is None or (numbers := _cast(column, missing)) is None:
        return None
    if (np.abs(numbers) >= 2**53).any():  # a float would lose the last digits of an id
        return None
    for cells in (probe, column):
        points = as_numpy(pc.match_substring(cells, "."))
        if points.any() and not as_numpy(pc.match_substring_regex(cells, THOUSANDS))[points].all():
            return numbers, True
    return None if points.any() else (numbers, False)


def _cast(column: pa.ChunkedArray, missing: Collection[str]) -> np.ndarray | None:
    with contextlib.suppress(pa.ArrowInvalid):
        column.slice(0, limits.PROBED_CELLS).cast(pa.float64())  # failing on every cell would be slow
        return as_numpy(column.cast(pa.float64()))
    with contextlib.suppress(pa.ArrowInvalid):
        column = pc.ascii_trim_whitespace(column)
        is_filled = ~as_numpy(_is_among(column, missing)) & as_numpy(column.is_valid())
        numbers = np.full(len(column), np.nan)
        numbers[is_filled] = as_numpy(column.take(as_arrow(np.flatnonzero(is_filled))).cast(pa.float64()))
        return numbers
    return None


def _is_among(texts: Any, words: Collection[str]) -> Any:
    return pc.match_substring_regex(texts, "^(?:" + "|".join(map(re.escape, words)) + ")$", ignore_case=True)


class Texts:
    """A column of text as its distinct values, `written`, and each row's index into them, `codes`."""

    def __init__(self, column: pa.ChunkedArray, missing: Collection[str]) -> None:
        self._missing = missing
        if not pa.types.is_dictionary(column.type):
            column = pc.dictionary_encode(column.cast(pa.large_string()))  # its chunks share one dictionary
            dictionary = column.chunk(column.num_chunks - 1).dictionary
        else:
            column = column.cast(pa.dictionary(pa.int32(), pa.string())).unify_dictionaries()
            dictionary = column.chunk(0).dictionary
        indices = pa.chunked_array([chunk.indices for chunk in column.chunks])
        if indices.null_count:
            indices = indices.fill_null(len(dictionary))
            dictionary = pa.concat_arrays([dictionary, pa.array([""], dictionary.type)])
        self.codes, used = renumbered(as_numpy(indices))
        self.written = dictionary.take(as_arrow(used))

    @functools.cached_property
    def values(self) -> pa.Array:
        """The distinct values after `fold`, with "" for a missing one."""
        values = pc.ascii_lower(pc.ascii_trim_whitespace(self.written))
        is_odd = pc.match_substring_regex(values, "[^ -~]|  ")
        if is_odd.true_count:
            folded = list(map(fold, self.written.filter(is_odd).to_pylist()))
            values = pc.replace_with_mask(values, is_odd, pa.array(folded, values.type))
        return pc.if_else(_is_among(values, self._missing), pc.utf8_slice_codeunits(values, 0, 0), values)

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        """Marks the distinct values that are missing."""
        return as_numpy(pc.binary_length(self.values)) == 0

    @functools.cached_property
    def numbers(self) -> dict[str, np.ndarray]:
        """The distinct values as read with each decimal mark, and NaN where that fails. A duration is in seconds."""
        readings, durations = {}, np.flatnonzero(self.match(DURATION))
        seconds = list(map(seconds_in, self.values.take(as_arrow(durations)).to_pylist()))
        for mark, pattern in WRITTEN_WITH.items():
            readings[mark], is_number = np.full(len(self.values), np.nan), self.match(pattern)
            texts = self.values.take(as_arrow(np.flatnonzero(is_number)))
            for old, new in TO_PLAIN[mark].items():
                texts = pc.replace_substring(texts, old, new)
            readings[mark][is_number] = as_numpy(texts.cast(pa.float64()))
            readings[mark][durations] = seconds
        return readings

    @property
    def are_truths(self) -> bool:
        """Whether it holds nothing but truth values."""
        return bool((self.match("|".join(TRUTHS | LETTERS)) | self.gaps).all())

    def as_numbers(self, mark: str) -> np.ndarray:
        """Reads the distinct values of a column that must be numeric, where true and false are 1 and 0."""
        numbers = self.numbers[mark].copy()
        for word, digit in (TRUTHS | (LETTERS if self.are_truths else {})).items():
            numbers[self.match(word)] = float(digit)
        return numbers

    def match(self, pattern: str) -> np.ndarray:
        """Marks the distinct values that a pattern matches whole."""
        return as_numpy(pc.match_substring_regex(self.values, f"^(?:{pattern})$"))

    def ranks(self) -> np.ndarray:
        """Gives each distinct value its place in the sorted order of the folded ones."""
        return as_numpy(pc.rank(self.values, tiebreaker="dense")).astype(int) - 1


def renumbered(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Renumbers codes from 0 without gaps. Returns the new codes, and the old code for each new value."""
    is_used = np.bincount(codes) > 0
    return (np.cumsum(is_used, dtype=np.int32) - 1)[codes], np.flatnonzero(is_used)


def as_vectors(column: pa.ChunkedArray, missing: Collection[str]) -> tuple[np.ndarray, np.ndarray] | None:
    """Reads lists of numbers, or text such as "[0.5, 2]". It returns all their entries, and each row's count."""
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if not pa.types.is_nested(column.type):
            texts = pc.ascii_trim_whitespace(column.cast(pa.string()))
            inner = pc.ascii_trim(texts, "[] \t\r\n")
            is_gap = _is_among(inner, missing)
            if not pc.all(pc.or_(is_gap, pc.match_substring_regex(texts, r"(?s)^\[.*\]$"))).as_py():
                return None
            entries = pc.replace_substring_regex(pc.if_else(is_gap, None, inner), NO_ENTRY, "nan")
            column = pc.ascii_split_whitespace(pc.replace_substring(entries, ",", " "))
        lengths = as_numpy(pc.list_value_length(column).fill_null(0))
        return as_numpy(pc.list_flatten(column).cast(pa.float32(), safe=False)), lengths
    return None
