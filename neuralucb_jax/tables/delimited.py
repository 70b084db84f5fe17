"""Opens delimited text. Arrow parses each regular block of lines, and Python's `csv` any other."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.header import Header, Record, column_names, find_header, is_filled
from neuralucb_jax.tables.source import Batch, Hints, Source, as_numpy, check_size
from neuralucb_jax.tables.text import NOT_TEXT, Text, check_length
from neuralucb_jax.tables.words import counted


def open_delimited(text: Text, expected: Sequence[str], keeps_gaps: bool, delimiters: str = "\t;|,") -> Source:
    """Finds the dialect and the header. The comma is tried last, since it also stands inside numbers."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))

    def fit(delimiter: str) -> int:
        """Counts the early rows that this delimiter cuts to one width."""
        widths = collections.Counter(len(cells) for _, cells in first_rows(text.head, delimiter) if len(cells) > 1)
        return max(widths.values(), default=0)

    lines, escape = _survey(text, delimiter := max(delimiters, key=fit))
    header = find_header(first_rows(text.head, delimiter, escape), expected)
    names, text, hints = column_names(header.cells), text._replace(head=""), Hints()
    notes = [f"skipped the lines above the header in row {header.row}"] * header.has_title

    def read() -> Iterator[Batch]:
        """Yields the rows under the header, less the blank ones and the header's repeats."""
        repeats = 0
        for batch in _blocks(text, delimiter, escape, header, hints, keeps_gaps):
            is_kept = np.ones(len(batch.rows), bool)
            if len(names) > 1 or not keeps_gaps:  # otherwise every line is a record, whatever it holds
                is_kept = ~_rows_like(batch.data, header.cells)
                repeats += int(np.sum(~is_kept))
                is_kept &= keeps_gaps or ~_rows_like(batch.data, [""] * len(names))
            batch = Batch(batch.data.rename_columns(names), batch.rows)
            yield batch if is_kept.all() else batch.take(np.flatnonzero(is_kept))
        if repeats and (note := f"skipped {counted(repeats, 'repeat')} of the header") not in notes:
            notes.append(note)

    return Source(names, read, lines - header.row, len(names), delimiter, notes, hints)


def first_rows(head: str, delimiter: str, escape: str | None = None) -> list[Record]:
    """Returns the first filled rows of a file, after their numbers."""
    rows: list[Record] = []
    with contextlib.suppress(csv.Error):
        numbered = enumerate(_reader(io.StringIO(head, newline=""), delimiter, escape), 1)
        rows.extend(itertools.islice((row for row in numbered if is_filled(row[1])), limits.SAMPLE_ROWS))
    return rows


def _survey(text: Text, delimiter: str) -> tuple[int, str | None]:
    """Counts the lines, and returns a backslash if the rows fit only where that escapes, as in MySQL's dumps."""
    size, lines, may_escape = 0, 0, '\\"' in text.head
    with text.opened() as stream:
        while block := stream.read(limits.BLOCK_BYTES):
            check_size((size := size + len(block)) * text.is_limited)
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n" if b"\n" in block else "\r")))
            may_escape |= b"\\" in block and b'\\"' in block

    def misfits(escape: str | None) -> float:
        with text.decoded() as file, contextlib.suppress(csv.Error):
            rows = _reader(iter(lambda: file.readline(limits.MAX_ROW_CHARACTERS), ""), delimiter, escape, strict=True)
            return (widths := collections.Counter(map(len, filter(None, rows)))).total() - max(widths.values())
        return np.inf

    return lines, "\\" if may_escape and (count := misfits(None)) and misfits("\\") < count else None


def _reader(lines: Iterable[str], delimiter: str, escape: str | None, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, escapechar=escape, skipinitialspace=True, strict=strict)


def _blocks(text: Text, delimiter: str, escape: Any, header: Header, hints: Hints, keeps_gaps: bool) -> Iterator[Batch]:
    null, row = re.compile(rf"\\N(?<![^{delimiter}\r\n]\\N)(?![^{delimiter}\r\n])"), header.row + 1

    def whole_lines(start: str = "") -> str:
        check_length(lines := start + file.readline(limits.MAX_ROW_CHARACTERS), file)
        if "\0" in lines:
            raise ValueError(NOT_TEXT)
        return null.sub(r"\\\\N", lines) if escape else lines

    with text.decoded() as file:
        collections.deque(itertools.islice(_reader(iter(whole_lines, ""), delimiter, escape), header.row), maxlen=0)
        while block := whole_lines(file.read(limits.BLOCK_BYTES if row > header.row + 1 else limits.FIRST_BLOCK_BYTES)):
            if table := _by_arrow(block, delimiter, escape, len(header.cells), hints, keeps_gaps):
                yield Batch(_without_nulls(table, block), np.arange(row, row := row + len(table)))
                continue
            rows = _by_python(block, iter(whole_lines, ""), delimiter, escape, row)
            kept, row = {i: header.fitted(i, x) for i, x in rows if x or len(header.cells) == 1}, row + len(rows)
            if kept:
                columns = [pa.array(column, pa.string()) for column in zip(*kept.values(), strict=True)]
                yield Batch(_without_nulls(pa.table(columns, header.cells), r"\N"), np.array(list(kept)))


def _without_nulls(table: pa.Table, block: str) -> pa.Table:
    """Empties the cells that are a database's null."""
    if "\\" not in block:
        return table
    columns = [pc.replace_substring_regex(x, r"^\\N$", "") if x.type == pa.string() else x for x in table.columns]
    return pa.table(columns, table.column_names)


def _by_arrow(block: str, delimiter: str, escape: Any, width: int, hints: Hints, keeps_gaps: bool) -> pa.Table | None:
    """Parses on all cores, straight into numbers, if each line is one whole row and no quotation follows a space."""
    data, names, has_quotes = block.encode(), list(map(str, range(width))), '"' in block
    is_spaced = has_quotes and any(f'{start} "' in block or f"{start}  " in block for start in (delimiter, "\n"))
    if is_spaced or block.startswith(" ") or (keeps_gaps and re.search(r"(\A|\n)\r?\n|\r\r", block)):
        return None
    has_hex = pa.int64() in hints.types.values() and (b"0x" in data or b"0X" in data)  # which Arrow would read
    reading = pyarrow.csv.ReadOptions(column_names=names, block_size=limits.BLOCK_BYTES // 8)
    parsing = pyarrow.csv.ParseOptions(delimiter=delimiter, escape_char=escape or False, ignore_empty_lines=False)
    parsing.newlines_in_values, padded = has_quotes, data + b"\n" * has_quotes  # an open quotation swallows that line
    for types in ({} if has_hex else hints.types, {})[: 1 + bool(hints.types)]:
        kinds = {name: types.get(int(name), pa.string()) for name in names}
        with contextlib.suppress(pa.ArrowInvalid):
            converting = pyarrow.csv.ConvertOptions(column_types=kinds, null_values=hints.nulls, check_utf8=False)
            table = pyarrow.csv.read_csv(pa.py_buffer(padded), reading, parsing, converting)
            is_regular = not has_quotes or len(table) == padded.count(b"\n")
            return table[: len(table) - (has_quotes and block.endswith("\n"))] if is_regular else None
    return None


def _by_python(block: str, rest: Iterator[str], delimiter: str, escape: Any, first: int) -> list[Record]:
    """Reads on to the end of the block's last row. Line breaks in cells must be meant, or they could swallow rows."""
    lines, rows = io.StringIO(block, newline="").readlines(), list[Record]()
    more = (lines.append(line) or line for line in rest)  # type: ignore[func-returns-value]
    count, reader = len(lines), _reader(itertools.chain(lines[:], more), delimiter, escape)
    try:
        while (start := reader.line_num) < count:
            cells = next(reader)
            if reader.line_num > start + 1:
                next(_reader(lines[start : reader.line_num], delimiter, escape, strict=True))
            rows.append((first + len(rows), cells))
    except csv.Error as error:
        raise ValueError(f"row {first + len(rows)} has a broken quotation mark or a huge cell ({error}).") from error
    return rows


def _rows_like(data: pa.Table, cells: Sequence[str]) -> np.ndarray:
    alike = np.ones(len(data), bool)
    for column, cell in sorted(zip(data.columns, cells, strict=True), key=lambda pair: pair[0].type == pa.string()):
        if column.type != pa.string():
            alike &= not cell and column.null_count > 0 and as_numpy(column.is_null())
        elif alike.any():
            pattern = rf"^[\s\x{{feff}}\x{{a0}}\x1a]*{re.escape(cell.strip())}[\s\x{{a0}}]*$"
            alike &= as_numpy(pc.match_substring_regex(column, pattern))
    return alike
