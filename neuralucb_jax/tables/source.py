"""An open file of any format: its columns' names, and its rows in batches that can be read again and again."""

import contextlib
import dataclasses
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.words import listed, spelling

ROWS_IN_FILE = 2**40  # the rows of the i-th of several files are numbered from i times this


class Batch(NamedTuple):
    """Rows as the format holds them, with each one's number as an editor shows it."""

    data: pa.Table
    rows: np.ndarray

    def take(self, wanted: np.ndarray) -> "Batch":
        """Keeps the rows at these indices."""
        data = self.data.take(as_arrow(wanted))
        return Batch(pa.table(list(map(compacted, data.columns)), data.column_names), self.rows[wanted])


@dataclasses.dataclass
class Hints:
    """The column types that earlier rows have shown, so that the CSV parser can read later ones straight as numbers."""

    types: dict[int, pa.DataType] = dataclasses.field(default_factory=dict)  # by the column's place
    nulls: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Source:
    """A table that has not been read yet."""

    names: list[str]
    read: Callable[[], Iterator[Batch]]
    num_rows: int  # for a text file it is an estimate, from the number of lines
    width: int  # the number of values in a row, counting each entry of a list
    delimiter: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)  # on what was skipped
    hints: Hints = dataclasses.field(default_factory=Hints)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # those of a log that its format implies
    files: list[str] = dataclasses.field(default_factory=list)  # their names, if there are several
    is_sparse: bool = False  # each record has only the keys that it needs
    objects: Sequence[str] = ()  # the columns whose cells were JSON objects, which are sparse too
    index: Sequence[str] = ()  # the columns that came from a data frame's index

    def with_columns(self, wanted: Mapping[str, Any]) -> "Source":
        """Adds the columns that no record of a sparse table has, each with the given value in every row, and a note."""
        starts = ("",) if self.is_sparse else tuple(f"{name}." for name in self.objects)
        absent = {x: value for x, value in wanted.items() if x.startswith(starts) and not spelling([x], self.names)}
        if not absent or (self.is_sparse and len(absent) == len(wanted) > 1):  # then it is more likely the wrong file
            return self
        self.notes.append(f"no record has {listed(absent, 5)}")
        return self.with_constants({name: pa.scalar(value, pa.float64()) for name, value in absent.items()})

    def with_constants(self, values: Mapping[str, Any]) -> "Source":
        """Adds columns that have one value in every row."""

        def read() -> Iterator[Batch]:
            for data, rows in self.read():
                added = (pa.repeat(value, len(rows)) for value in values.values())
                yield Batch(pa.table([*data.columns, *added], [*self.names, *values]), rows)

        return dataclasses.replace(self, names=[*self.names, *values], read=read) if values else self

    def place(self, row: int) -> str:
        """Says where a row is."""
        index, row = divmod(row, ROWS_IN_FILE)
        return f"row {row}" + (f" of {self.files[index]}" if self.files else "")

    def pieces(self, size: int | None = None, names: list[str] | None = None) -> Iterator[Batch]:
        """Yields all the rows of some columns, or of all: `size` at a time, or as the format gives them."""
        batches = (Batch(data.select(names) if names else data, rows) for data, rows in self.read())
        is_empty = True
        for batch in batches if size is None else _regrouped(batches, size):
            if len(batch.rows):
                is_empty = False
                yield batch
        if is_empty:
            raise ValueError("it has a header and no rows.")

    def sample(self) -> Batch:
        """Returns rows from all over the table: all of them, unless they are too many to hold."""
        # Random rows with a fixed seed, since every n-th row could fall in step with a pattern in the file.
        random, kept, share = np.random.default_rng(0), [], 0.0
        for batch in self.pieces():
            row_bytes = max(batch.data.nbytes / len(batch.rows), 1)
            size = min(limits.SAMPLED_ROWS, limits.SAMPLED_CELLS / self.width, limits.SAMPLED_BYTES / row_bytes)
            share = share or size / max(self.num_rows, 1)
            kept.append(batch if share >= 1 else batch.take(np.flatnonzero(random.random(len(batch.rows)) < share)))
        return joined(kept)


# Arrow's own conversions import pandas if it is installed, which takes longer than reading most files. These do not.


def as_numpy(array: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns numbers or truth values, with NaN for a null."""
    if isinstance(array, pa.ChunkedArray):
        array = pa.concat_arrays(array.chunks or [pa.nulls(0, array.type)])
    if pa.types.is_boolean(array.type):
        return as_numpy(array.cast(pa.uint8())) == 1
    kind = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    dtype = np.dtype(f"{kind}{array.type.byte_width}")
    numbers = np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)
    return np.where(as_numpy(array.is_null()), np.nan, numbers) if array.null_count else numbers


def as_arrow(numbers: np.ndarray) -> pa.Array:
    """Wraps a vector of numbers."""
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def is_list(kind: pa.DataType) -> bool:
    """Recognises Arrow's types of lists."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def compacted(column: Any) -> Any:
    """Frees the values of a dictionary that no row uses."""
    if not pa.types.is_dictionary(column.type):
        return column
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    used = column.indices.cast(pa.int32()).dictionary_encode()
    return pa.DictionaryArray.from_arrays(used.indices, column.dictionary.take(used.dictionary))


def joined(batches: list[Batch]) -> Batch:
    """Puts batches end to end."""
    return Batch(pa.concat_tables([batch.data for batch in batches]), np.concatenate([batch.rows for batch in batches]))


@contextlib.contextmanager
def blamed(name: str) -> Iterator[None]:
    """Adds a file's name to what goes wrong in reading it."""
    try:
        yield
    except (EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # the system's own errors say what is wrong
            raise
        raise ValueError(f"Cannot read {name}: it is truncated or damaged ({error}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot read {name}: {str(error).removeprefix('Cannot read ')}") from error


def check_size(size: int = 0, limit: int = limits.MAX_BYTES, cells: int = 0) -> None:
    """Refuses a file that is too large to read whole."""
    if size > limit or cells > limits.MAX_CELLS:
        what = f"{limit >> 20:,} MiB unpacked" if size > limit else f"{limits.MAX_CELLS:,} cells"
        raise ValueError(f"it is over the limit of {what}. Use a sample of its rows, or load the arrays yourself.")


def _regrouped(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    waiting, count = [], 0
    for batch in batches:
        waiting.append(batch)
        count += len(batch.rows)
        while count >= size:
            data, rows = joined(waiting)
            waiting, count = [Batch(data.slice(size), rows[size:])], count - size
            yield Batch(data.slice(0, size), rows[:size])
    if count:
        yield joined(waiting)
