"""Opens a file of any supported format as named columns, without yet deciding what the cells mean."""

import codecs
import collections
import csv
import gzip
import io
import itertools
import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neuralucb_jax._core.machine import require
from neuralucb_jax.tables import limits

_LIKE_A_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?")
_CONVERT = "Save it as CSV, Parquet or xlsx."


class Table(NamedTuple):
    """Columns of text, or of numbers where the format has them, with each row's number as an editor shows it."""

    columns: dict[str, np.ndarray]
    rows: np.ndarray
    delimiter: str = ""
    notes: tuple[str, ...] = ()


def fold(text: str) -> str:
    """Takes out the differences that people do not mean: case, spacing, and how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\u200b", "").replace("\ufeff", "").casefold().split())


def counted(count: int, noun: str) -> str:
    """Returns "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def read_table(path: str | os.PathLike[str], expected: Sequence[str] = ()) -> Table:
    """Reads a file by its content, not its suffix. A row that holds an `expected` name is taken as the header."""
    if not Path(path).exists() or Path(path).is_dir():
        raise ValueError("it is a folder, not a file." if Path(path).is_dir() else "there is no such file.")
    _check_size(Path(path).stat().st_size)
    data = Path(path).read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.MAX_BYTES + 1)
            _check_size(len(data))
        if data.startswith(b"PAR1"):
            return _from_parquet(data)
        if data.startswith(b"PK\x03\x04"):
            return _from_archive(data, expected)
    except (EOFError, OSError, KeyError, SyntaxError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(f"it is truncated or damaged ({error}).") from error
    return _from_text(_decode(data), expected)


def _check_size(size: int, cells: int = 0) -> None:
    if size > limits.MAX_BYTES or cells > limits.MAX_CELLS:
        raise ValueError(
            f"it is over the limit of {limits.MAX_BYTES >> 20} MiB unpacked and {limits.MAX_CELLS:,} cells. "
            "Use a sample of its rows, or load the arrays yourself."
        )


def _from_parquet(data: bytes) -> Table:
    arrow, parquet = require("pyarrow", "files"), require("pyarrow.parquet", "files")
    file = parquet.ParquetFile(io.BytesIO(data))
    _check_size(0, file.metadata.num_rows * file.metadata.num_columns)
    if not file.metadata.num_rows:
        raise ValueError("it has a header and no rows.")
    table, columns = file.read(), []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if arrow.types.is_nested(column.type):
            raise ValueError(f"column {name!r} holds lists or records. Give each value a column of its own.")
        is_number = arrow.types.is_floating(column.type) or arrow.types.is_integer(column.type)
        columns.append(column.to_numpy() if is_number else np.array(list(map(_text, column.to_pylist())), object))
    return Table(_named(table.column_names, columns), np.arange(1, len(table) + 1))


def _from_archive(data: bytes, expected: Sequence[str]) -> Table:
    members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    _check_size(sum(member.file_size for member in members))
    if all(member.filename.endswith(".npy") for member in members):
        return _from_npz(data)
    if not any(member.filename == "xl/workbook.xml" for member in members):
        raise ValueError(f"it is a zip archive, but neither xlsx nor npz. {_CONVERT}")
    book = require("openpyxl", "files").load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    sheets = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some writers record a wrong size
        rows = ([_text(cell) for cell in row] for row in sheet.iter_rows(values_only=True))
        if records := _filled(enumerate(rows, start=1)):
            sheets[sheet.title] = records
    if not sheets:
        raise ValueError("it is empty.")
    title = next((title for title in sheets if _row_naming(sheets[title], expected) is not None), next(iter(sheets)))
    width = max(len(cells) for _, cells in sheets[title])
    table = _from_records([(row, cells + [""] * (width - len(cells))) for row, cells in sheets[title]], expected)
    return table._replace(notes=table.notes + (f"read the sheet {title!r} only",) * (len(sheets) > 1))


def _from_npz(data: bytes) -> Table:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        arrays = dict(archive)
    if len({array.shape[:1] for array in arrays.values()}) != 1 or not all(a.ndim and a.size for a in arrays.values()):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"its arrays must all have one entry for each row, but they are {shapes}.")
    _check_size(0, sum(array.size for array in arrays.values()))
    names, columns = [], []
    for name, array in arrays.items():
        flat = array.reshape(len(array), -1).T
        names += [name] if len(flat) == 1 else [f"{name}[{index}]" for index in range(len(flat))]
        columns += list(flat if array.dtype.kind in "iuf" else flat.astype(str).astype(object))
    return Table(_named(names, columns), np.arange(1, len(columns[0]) + 1))


def _text(cell: object) -> str:
    return "" if cell is None else str(cell)


def _decode(data: bytes) -> str:
    start = data[: limits.ENCODING_BYTES]
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif start.count(0) > len(start) // 4:
        encodings = ["utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding).rstrip("\x1a")
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise ValueError(f"it is not text in UTF-8, UTF-16 or Windows-1252, nor another known format. {_CONVERT}")


def _records(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    row = 1
    try:
        for cells in reader:
            yield row, cells
            row = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"row {row} has a broken quotation mark or a huge cell ({error}).") from error


def _from_text(text: str, expected: Sequence[str]) -> Table:
    def fit(delimiter: str) -> int:
        """Counts the early rows that this delimiter cuts to one width."""
        records = _records(text[: limits.DELIMITER_CHARACTERS], delimiter, strict=False)
        sample = _filled(itertools.islice(records, limits.SAMPLE_ROWS))
        return max(collections.Counter(len(cells) for _, cells in sample if len(cells) > 1).values(), default=0)

    delimiter = max("\t;|,", key=fit)  # the comma last, since it also stands inside numbers
    return _from_records(_filled(_records(text, delimiter, strict=True)), expected)._replace(delimiter=delimiter)


def _filled(records: Iterable[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    kept, size = [], 0
    for row, cells in records:
        _check_size(0, size := size + len(cells))
        if any(map(str.strip, cells)):
            kept.append((row, cells))
    return kept


def _row_naming(records: list[tuple[int, list[str]]], names: Sequence[str]) -> int | None:
    wanted = set(map(fold, names))
    rows = (set(map(fold, cells)) - {""} for _, cells in records[: limits.SAMPLE_ROWS])
    return next((index for index, cells in enumerate(rows) if len(cells) > 1 and cells & wanted), None)


def _from_records(records: list[tuple[int, list[str]]], expected: Sequence[str]) -> Table:
    if not records:
        raise ValueError("it is empty.")
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in records[: limits.SAMPLE_ROWS]]
    if max(filled) < 2:
        raise ValueError("it has one column. Separate the columns with commas, semicolons, tabs or bars.")
    # A title is a row that is far less filled than the table. The header may lack a name, over an index column.
    first_full = next(index for index, count in enumerate(filled) if count >= max(2, np.median(filled) - 1))
    start = _row_naming(records[: first_full + limits.HEADER_SLACK], expected)
    start = first_full if start is None else start
    (header_row, header), body = records[start], records[start + 1 :]
    while not header[-1].strip() and not any(
        len(cells) >= len(header) and cells[len(header) - 1].strip() for _, cells in body
    ):
        header = header[:-1]
    repeats = sum(cells == records[start][1] for _, cells in body)
    body = [(row, cells) for row, cells in body if cells != records[start][1]]
    if not body:
        raise ValueError("it has a header and no rows.")
    for row, cells in body:
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            raise ValueError(
                f"row {row} has {len(cells)} cells, but the header in row {header_row} has {len(header)}. "
                "Mend or delete that row."
            )
    is_expected = set(map(fold, header)) & set(map(fold, expected))
    if all(_LIKE_A_NUMBER.fullmatch(fold(cell)) for cell in header[:-1]) and not is_expected:
        raise ValueError(f"row {header_row} holds numbers where the columns' names belong. Add a header.")
    columns = np.array([cells[: len(header)] for _, cells in body], object).T
    notes = (f"skipped the lines above the header in row {header_row}",) * (start > 0)
    notes += (f"skipped {counted(repeats, 'repeat')} of the header",) * (repeats > 0)
    return Table(_named(header, list(columns)), np.array([row for row, _ in body]), notes=notes)


def _named(names: Sequence[str], columns: list[np.ndarray]) -> dict[str, np.ndarray]:
    names = [" ".join(name.split()) or f"Unnamed: {index}" for index, name in enumerate(names)]
    for name, count in collections.Counter(map(fold, names)).most_common(1):
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}. Rename all but one.")
    return dict(zip(names, columns, strict=True))
