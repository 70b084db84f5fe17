"""Opens delimited text. A sample shows the delimiter and the header, and Arrow parses."""

import collections
import contextlib
import csv
import dataclasses
import functools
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
from neuralucb_jax.tables.source import Batch, Hints, Source, as_numpy, check_size, joined
from neuralucb_jax.tables.text import NOT_TEXT, Text, check_length
from neuralucb_jax.tables.words import counted


def open_delimited(text: Text, expected: Sequence[str], keeps_gaps: bool) -> Source:
    """Detects the delimiter and the header."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))
    lines, head_lines = _count_lines(text), io.StringIO(text.head, newline="").readlines()

    def sample(delimiter: str) -> list[Record]:
        records = _records(head_lines, delimiter, strict=False)
        return list(itertools.islice((record for record in records if is_filled(record[1])), limits.SAMPLE_ROWS))

    def fit(delimiter: str) -> int:
        """Counts the early rows that this delimiter cuts to one width."""
        widths = collections.Counter(len(cells) for _, cells in sample(delimiter) if len(cells) > 1)
        return max(widths.values(), default=0)

    delimiter = max("\t;|,", key=fit)  # the comma last, since it also stands inside numbers
    records = sample(delimiter)
    header = find_header(records, expected)
    names, lengths = column_names(header.cells), [len(cells) for row, cells in records if row > header.row]
    body = _Body(
        text,
        delimiter,
        header,
        skipped=sum(map(len, head_lines[: _lines_through(head_lines, delimiter, header.row)])),
        width=max(collections.Counter(lengths or [0]).most_common(1)[0][0], len(names)),
        keeps_gaps=keeps_gaps,
        notes=[f"skipped the lines above the header in row {header.row}"] * header.has_title,
    )
    read = functools.partial(body.batches, names)
    return Source(names, read, lines - header.row, len(names), delimiter, body.notes, body.hints)


def _count_lines(text: Text) -> int:
    size, lines = 0, 0
    with text.opened() as stream:
        while block := stream.read(limits.BLOCK_BYTES):
            check_size((size := size + len(block)) * text.is_limited)
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n" if b"\n" in block else "\r")))
    return lines


def _records(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[Record]:
    row = 0
    try:
        for row, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1):
            yield row, cells
    except csv.Error as error:
        if strict:
            raise ValueError(f"row {row + 1} has a broken quotation mark or a huge cell ({error}).") from error


def _lines_through(lines: list[str], delimiter: str, row: int) -> int:
    """Counts the lines up to the end of a row. There are more lines than rows if a cell holds a line break."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    collections.deque(itertools.islice(reader, row), maxlen=0)
    return reader.line_num


@dataclasses.dataclass
class _Body:
    text: Text
    delimiter: str
    header: Header
    skipped: int  # the characters up to the end of the header
    width: int  # the cells in most rows, which may have more trailing empty ones than the header
    keeps_gaps: bool
    notes: list[str]
    hints: Hints = dataclasses.field(default_factory=Hints)
    are_quotes_sound: bool = False

    def batches(self, names: list[str]) -> Iterator[Batch]:
        """Yields the rows under the header, less the blank ones and the header's repeats."""
        repeats = 0
        for batch, text, first_row in self._parsed():
            if '"' in text and any(_has_line_break(column) for column in batch.data.columns):
                self._check_quotes()
            # Arrow does not look for an opening quotation mark after spaces.
            if _has_spaced_quotes(text, self.delimiter):
                batch = batch._replace(data=pa.table(list(map(_unquoted, batch.data.columns)), batch.data.column_names))
            for column in batch.data.columns[len(names) :]:
                if not (is_blank := _equals(column, "")).all():
                    raise self.header.wrong_length(batch.rows[np.argmin(is_blank)], self.width)
            batch = batch._replace(data=pa.table(batch.data.columns[: len(names)], names))
            blank, repeated = _rows_like(batch.data, [""] * len(names)), _rows_like(batch.data, self.header.cells)
            if self.keeps_gaps and len(names) == 1:  # every line is a record, whatever it holds
                blank[:], repeated[:] = False, False
            if self.keeps_gaps and blank.any():
                lines = _records(io.StringIO(text, newline=""), self.delimiter, strict=False)
                blank &= np.isin(batch.rows, [first_row + row - 1 for row, cells in lines if not cells])
            repeats += int(repeated.sum())
            yield batch.take(np.flatnonzero(~blank & ~repeated)) if blank.any() or repeated.any() else batch
        if repeats and (note := f"skipped {counted(repeats, 'repeat')} of the header") not in self.notes:
            self.notes.append(note)

    def _parsed(self) -> Iterator[tuple[Batch, str, int]]:
        """Has Arrow parse blocks of whole lines. A block that ends inside a quoted cell waits for the next one."""
        row = self.header.row + 1
        with self.text.decoded() as file:
            file.read(self.skipped)
            sizes = itertools.chain([limits.FIRST_BLOCK_BYTES], itertools.repeat(limits.BLOCK_BYTES))
            while text := file.read(next(sizes)) + file.readline(limits.MAX_ROW_CHARACTERS):
                check_length(text, file)
                if "\0" in text:
                    raise ValueError(NOT_TEXT)
                if '"' in text and _ends_in_quotes(text, self.delimiter):
                    text += _rest_of_cell(file)
                batch, count = self._parse(text.encode(), row)
                yield batch, text, row
                row += count

    def _parse(self, data: bytes, first_row: int) -> tuple[Batch, int]:
        """Returns the rows of a block, and how many there are with the blank ones."""
        names, odd = list(map(str, range(self.width))), {}
        texts = dict.fromkeys(names, pa.string())
        with contextlib.suppress(pa.ArrowInvalid):  # a regular block is parsed on all cores, straight into numbers
            has_hex = pa.int64() in self.hints.types.values() and (b"0x" in data or b"0X" in data)  # Arrow reads it
            types = texts | {str(index): kind for index, kind in self.hints.types.items() if not has_hex}
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(column_names=names, block_size=limits.BLOCK_BYTES // 8),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, ignore_empty_lines=False, newlines_in_values=b'"' in data
                ),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=self.hints.nulls, check_utf8=False),
            )
            return Batch(table, first_row + np.arange(len(table))), len(table)

        def set_aside(row: Any) -> str:
            odd[row.number - 1] = row.text
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False, invalid_row_handler=set_aside),
            pyarrow.csv.ConvertOptions(column_types=texts, check_utf8=False),
        )
        count = len(table) + len(odd)
        batch = Batch(table, first_row + np.delete(np.arange(count), list(odd)))
        mended = {first_row + at: cells for at, line in odd.items() if (cells := self._mended(first_row + at, line))}
        if mended:
            extra = pa.table(list(map(pa.array, zip(*mended.values(), strict=True))), names)
            batch = joined([batch, Batch(extra, np.array(list(mended)))])
            batch = batch.take(np.argsort(batch.rows))
        return batch, count

    def _mended(self, row: int, line: str) -> list[str]:
        """Pads or trims a row whose length differs only by trailing empty cells. A blank row gives no cells."""
        cells = next(_records([line], self.delimiter, strict=False), (0, [line]))[1]
        size = len(self.header.cells)
        if not is_filled(cells):
            return []
        if len(cells) < size or is_filled(cells[size:]):
            if "\n" in line or "\r" in line:
                self._check_quotes()
            raise self.header.wrong_length(row, len(cells))
        return cells[:size] + [""] * (self.width - size)

    def _check_quotes(self) -> None:
        """Makes sure that cells with line breaks are meant, since a quotation that is never closed swallows rows."""
        if not self.are_quotes_sound:
            with self.text.decoded() as file:
                collections.deque(_records(file, self.delimiter, strict=True), maxlen=0)
        self.are_quotes_sound = True


def _has_spaced_quotes(text: str, delimiter: str) -> bool:
    """Says whether spaces come before the quotation mark that opens some cell. The fastest tests come first."""
    opening = rf'(^|[{delimiter}]) +"([^"{delimiter}]|" *([{delimiter}\r]|$))'  # of a cell with text, or an empty one
    return '"' in text and ' "' in text and bool(re.search(opening, text, re.MULTILINE))


def _ends_in_quotes(text: str, delimiter: str) -> bool:
    """Says whether a quoted cell is still open. A mark that opens no cell, as in 5" pipe, does not count."""
    ends = rf"{delimiter}\r\n"
    cell = rf'(?:"(?:[^"]|"")*")?(?:[^"{ends}][^{ends}]*)?'
    return not pc.match_substring_regex(text, rf"^(?:{cell}[{ends}])*{cell}$").as_py()


def _rest_of_cell(file: io.TextIOWrapper) -> str:
    """Reads on to the line that closes a quotation."""
    rest = io.StringIO(newline="")
    while rest.tell() < limits.MAX_ROW_CHARACTERS and (line := file.readline(limits.MAX_ROW_CHARACTERS)):
        rest.write(line)
        if line.count('"') % 2:
            break
    return rest.getvalue()


def _has_line_break(column: pa.ChunkedArray) -> bool:
    texts = (chunk.buffers()[2].to_pybytes() for chunk in column.chunks if len(chunk) and chunk.type == pa.string())
    return any(b"\n" in text or b"\r" in text for text in texts)


def _unquoted(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type != pa.string():
        return column
    quoted = r'(?s)^ +"(.*)" *$'
    inner = pc.replace_substring(pc.replace_substring_regex(column, quoted, r"\1"), '""', '"')
    return pc.if_else(pc.match_substring_regex(column, quoted), inner, column)


def _equals(column: pa.ChunkedArray, cell: str) -> np.ndarray:
    if column.type != pa.string():
        return np.zeros(len(column), bool) if cell or not column.null_count else as_numpy(column.is_null())
    pattern = rf"^[\s\x{{feff}}\x{{a0}}\x1a]*{re.escape(cell.strip())}[\s\x{{a0}}]*$"
    return as_numpy(pc.match_substring_regex(column, pattern))


def _rows_like(data: pa.Table, cells: Sequence[str]) -> np.ndarray:
    alike = np.ones(len(data), bool)
    for column, cell in sorted(zip(data.columns, cells, strict=True), key=lambda pair: pair[0].type == pa.string()):
        if alike.any():
            alike = alike & _equals(column, cell)
    return alike
