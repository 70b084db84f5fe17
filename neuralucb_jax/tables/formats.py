"""Opens a file of any supported format, or a data frame, without yet deciding what the cells mean."""

import contextlib
import functools
import gzip
import math
import mmap
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from neuralucb_jax._core.machine import require
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.delimited import open_text
from neuralucb_jax.tables.header import Record, column_names, find_header, is_filled, row_naming
from neuralucb_jax.tables.source import Batch, Source, check_size, compacted
from neuralucb_jax.tables.words import counted


def name_of(table: Any) -> str:
    """Names a path or a data frame in a message."""
    return os.fspath(table) if isinstance(table, str | os.PathLike) else "the data frame"


@contextlib.contextmanager
def open_table(
    table: Any, expected: Sequence[str] = (), is_limited: bool = True, keeps_gaps: bool = False
) -> Iterator[Source]:
    """Opens a file by its content, not its suffix. Any `ValueError` inside the block gains the file's name.

    Args:
        table: a path, a data frame of pandas, Polars or Arrow, a dict of columns, or a list of records.
        expected: names of columns. A row that holds one is taken as the header.
        is_limited: whether to refuse a file that is too large to be read whole.
        keeps_gaps: whether to keep the rows of a text file or a sheet whose cells are all empty. Otherwise they are
            skipped. A sheet ends with its last filled row.
    """
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(table, str | os.PathLike):
                yield _from_file(Path(table), expected, is_limited, keeps_gaps, stack)
            else:
                yield _from_frame(table)
    except (EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # the system's own errors say what is wrong
            raise
        raise ValueError(f"Cannot read {name_of(table)}: it is truncated or damaged ({error}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot read {name_of(table)}: {error}") from error


def _from_file(
    path: Path, expected: Sequence[str], is_limited: bool, keeps_gaps: bool, stack: contextlib.ExitStack
) -> Source:
    if not path.exists() or path.is_dir():
        raise ValueError("it is a folder, not a file." if path.is_dir() else "there is no such file.")

    opened, size = functools.partial(open, path, "rb"), path.stat().st_size
    if not path.is_file():  # a pipe can be read only once
        opened, size = _copied(opened)
    check_size(size * is_limited)
    if is_packed := _start(opened).startswith(b"\x1f\x8b"):
        opened = functools.partial(_unpacking, opened, stack)
    if not (start := _start(opened)).startswith((b"PAR1", b"PK\x03\x04")):
        return open_text(opened, expected, is_limited, keeps_gaps)
    if is_packed:  # these formats are read from their end
        with opened() as stream:
            check_size(len(stream.read(limits.MAX_ARCHIVE_BYTES + 1)), limits.MAX_ARCHIVE_BYTES)
        opened = _copied(opened)[0]
    try:
        file = stack.enter_context(opened())
        return _from_parquet(file, is_limited) if start == b"PAR1" else _from_archive(file, expected, keeps_gaps)
    except (KeyError, SyntaxError) as error:  # from the XML in a workbook
        raise EOFError(error) from error


def _copied(opened: Callable[[], Any]) -> tuple[Any, int]:
    """Returns what opens a copy, and its size. The copy has no name, so not even a killed process leaves it behind."""
    with opened() as stream, tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.flush()
        content = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"")
    return functools.partial(pa.BufferReader, content), content.size


def _unpacking(opened: Callable[[], Any], stack: contextlib.ExitStack) -> Any:
    return gzip.open(stack.enter_context(opened()))


def _start(opened: Callable[[], Any]) -> bytes:
    with opened() as stream:
        return stream.read(4)


def _from_parquet(file: Any, is_limited: bool) -> Source:
    from pyarrow import parquet

    metadata = parquet.read_metadata(file)
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    check_size(sum(chunk.total_uncompressed_size for chunk in chunks) * is_limited)
    width = math.ceil(sum(chunk.num_values for chunk in chunks) / max(metadata.num_rows, 1))
    # A string that repeats is stored once, and must stay so in memory.
    strings = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
    deltas = {chunk.path_in_schema for chunk in strings if any("DELTA" in name for name in chunk.encodings)}
    shared = list({chunk.path_in_schema for chunk in strings} - deltas)
    reader = parquet.ParquetFile(file, read_dictionary=shared, pre_buffer=False, buffer_size=limits.BLOCK_BYTES)
    names = column_names(reader.schema_arrow.names)

    def read() -> Iterator[Batch]:
        size, row = limits.ROWS_UNPACKED if deltas else limits.CELLS_IN_PIECE // max(width, 1) + 1, 1
        for batch in reader.iter_batches(size, use_threads=False):
            yield Batch(pa.table(list(map(_plain, batch.columns)), names), np.arange(row, row := row + len(batch)))

    return Source(names, read, metadata.num_rows, width)


def _plain(column: Any) -> Any:
    """Leaves numbers, lists and text as they are, and writes anything else as text."""
    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        column = compacted(column)
        return pa.DictionaryArray.from_arrays(column.indices, _plain(column.dictionary).cast(pa.string()))
    if types.is_boolean(kind):
        return pc.if_else(column, "True", "False")
    if types.is_timestamp(kind):  # without its zone, for which Arrow would need a database
        return column.cast(pa.timestamp(kind.unit)).cast(pa.string())
    if types.is_duration(kind):  # in seconds
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, np.timedelta64(1, "s") / np.timedelta64(1, kind.unit))
    if types.is_floating(kind) or types.is_nested(kind) or types.is_integer(kind):
        return column
    if getattr(kind, "extension_name", "").startswith("pandas."):  # an interval or a period, as a record would show it
        column = column.to_pandas().astype(object)
        return _as_text(column.where(column.notna(), None))
    if "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType):
        return _as_text(column.to_pylist())
    return column.cast(pa.string())


def _from_frame(frame: Any) -> Source:
    if isinstance(frame, list) and frame and all(isinstance(record, dict) for record in frame):
        frame = {name: [record.get(name) for record in frame] for name in {n: 0 for record in frame for n in record}}
    if hasattr(frame, "items"):  # a dict, or pandas, whose columns may hold objects of any types
        names, columns = [str(name) for name, _ in frame.items()], [_from_objects(part) for _, part in frame.items()]
    elif hasattr(frame, "__arrow_c_stream__"):
        names, columns = (table := pa.table(frame)).column_names, table.columns
    else:
        raise ValueError(f"it is a {type(frame).__name__}. Pass a path, a data frame or a list of records.")
    if len(lengths := {len(column) for column in columns}) != 1:
        raise ValueError(f"its columns must all have one length, but they have {sorted(lengths)}.")
    return _in_memory(names, list(map(_plain, columns)), np.arange(1, len(columns[0]) + 1))


def _from_objects(values: Any) -> Any:
    try:
        return pa.array(list(values) if getattr(values, "ndim", 1) > 1 else values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):  # numbers beside text, as a CSV file could hold them
        return _as_text(values)


def _in_memory(names: Sequence[str], columns: list[Any], rows: np.ndarray, notes: Sequence[str] = ()) -> Source:
    names = column_names(names)
    sizes = (len(pc.list_flatten(column)) if "list" in str(column.type)[:16] else len(rows) for column in columns)
    width = math.ceil(sum(sizes) / max(len(rows), 1))
    return Source(names, lambda: iter([Batch(pa.table(columns, names), rows)]), len(rows), width, notes=list(notes))


def _from_archive(file: Any, expected: Sequence[str], keeps_gaps: bool) -> Source:
    members = zipfile.ZipFile(file).infolist()
    check_size(sum(member.file_size for member in members), limits.MAX_ARCHIVE_BYTES)
    file.seek(0)
    if all(member.filename.endswith(".npy") for member in members):
        return _from_npz(file)
    if not any(member.filename == "xl/workbook.xml" for member in members):
        raise ValueError("it is a zip archive, but neither xlsx nor npz. Save it as CSV, Parquet or xlsx.")
    book = require("openpyxl", "files").load_workbook(file, read_only=True, data_only=True)
    sheets = {sheet.title: records for sheet in book.worksheets if (records := _records(sheet))}
    titles = [title for title in sheets if book[title].sheet_state == "visible"] or list(sheets)
    if not titles:
        raise ValueError("it is empty.")
    title = next((t for t in titles if row_naming(sheets[t][: limits.SAMPLE_ROWS], expected) is not None), titles[0])
    return _from_sheet(sheets[title], expected, keeps_gaps, [f"read the sheet {title!r} only"] * (len(sheets) > 1))


def _records(sheet: Any) -> list[Record]:
    sheet.reset_dimensions()  # some writers record a wrong size
    records, size = [], 0
    for row, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
        check_size(cells=(size := size + len(cells)))
        if any(cell is not None for cell in cells) and is_filled(texts := list(map(_text, cells))):
            records.append((row, texts))
    return records


def _from_sheet(records: list[Record], expected: Sequence[str], keeps_gaps: bool, notes: list[str]) -> Source:
    width = max(len(cells) for _, cells in records)
    check_size(cells=width * len(records))
    records = [(row, cells + [""] * (width - len(cells))) for row, cells in records]
    header = find_header(records[: limits.SAMPLE_ROWS], expected)
    below = [(row, cells) for row, cells in records if row > header.row]
    if keeps_gaps:
        check_size(cells=width * records[-1][0])
        filled = dict(below)
        below = [(row, filled.get(row, [""] * width)) for row in range(header.row + 1, records[-1][0] + 1)]
    names = dict(records)[header.row]
    body = [(row, cells) for row, cells in below if cells != names]
    used = max([len(header.cells), *(i + 1 for i in range(width) if any(cells[i].strip() for _, cells in body))])
    columns = [pa.array([cells[index] for _, cells in body], pa.string()) for index in range(used)]
    notes = [f"skipped the lines above the header in row {header.row}"] * header.has_title + notes
    notes += [f"skipped {counted(len(below) - len(body), 'repeat')} of the header"] * (len(below) > len(body))
    return _in_memory(names[:used], columns, np.array([row for row, _ in body], int), notes)


def _from_npz(file: Any) -> Source:
    with np.load(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    if len({array.shape[:1] for array in arrays.values()}) != 1 or not all(a.ndim and a.size for a in arrays.values()):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"its arrays must all have one entry for each row, but they are {shapes}.")
    check_size(cells=sum(array.size for array in arrays.values()))
    names: list[str] = []
    columns: list[pa.Array] = []
    for name, array in arrays.items():
        flat = array.reshape(len(array), -1).T
        names += [name] if len(flat) == 1 else [f"{name}[{index}]" for index in range(len(flat))]
        flat = flat.astype(float) if flat.dtype == np.longdouble else flat
        columns += map(pa.array, flat.astype(flat.dtype.newbyteorder("=") if flat.dtype.kind in "iuf" else str))
    return _in_memory(names, columns, np.arange(1, len(columns[0]) + 1))


def _as_text(cells: Any) -> Any:
    return pa.array(list(map(_text, cells)), pa.string())


def _text(cell: object) -> str:
    return "" if cell is None else str(cell)
