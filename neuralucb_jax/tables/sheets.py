"""Opens a sheet of an xlsx workbook. openpyxl reads its cells, which then go the way of any delimited text."""

import csv
import functools
import io
import re
from collections.abc import Sequence
from typing import Any

from neuralucb_jax._core.machine import require
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.delimited import open_delimited
from neuralucb_jax.tables.header import Record, find_header, is_filled, row_naming
from neuralucb_jax.tables.source import Source, check_size
from neuralucb_jax.tables.text import Text
from neuralucb_jax.tables.typed import text_of


def open_workbook(file: Any, expected: Sequence[str], keeps_gaps: bool) -> Source:
    """Opens the first visible sheet that names an `expected` column, or else the first."""
    reader = require("openpyxl.reader.excel", "files").ExcelReader(file, read_only=True, data_only=True)
    reader.read()
    sheets = {sheet.title: rows for sheet in reader.wb.worksheets if (rows := _filled_rows(sheet))}
    titles = [title for title in sheets if reader.wb[title].sheet_state == "visible"] or list(sheets)
    named = (title for title in titles if row_naming(sheets[title][: limits.SAMPLE_ROWS], expected) is not None)
    rows = sheets.get(title := next(named, "".join(titles[:1])), [])
    header, width = find_header(rows[: limits.SAMPLE_ROWS], expected), max(len(cells) for _, cells in rows)
    check_size(cells=width * (rows[-1][0] if keeps_gaps else len(rows)))
    filled = {row: cells + [""] * (width - len(cells)) for row, cells in rows}
    content = reader.archive.read(next(x.target for sheet, x in reader.parser.find_sheets() if sheet.name == title))
    for merged in re.findall(rb"mergeCell\s+ref=.(\w+:\w+)", content):  # openpyxl's streaming mode leaves these out
        left, top, right, bottom = require("openpyxl.utils", "files").range_boundaries(merged.decode())
        for row in range(top, min(bottom, rows[-1][0]) + 1) if top > header.row and top in filled else ():
            if row in filled:
                filled[row][left - 1 : right] = filled[top][left - 1 : left] * (min(right, width) - left + 1)
    written, blank = io.StringIO(), [""] * width * keeps_gaps
    csv.writer(written).writerows(filled.get(row, blank) for row in range(1, rows[-1][0] + 1))
    text = Text.of(functools.partial(io.BytesIO, written.getvalue().encode()), "utf-8", is_limited=False)
    source = open_delimited(text, expected, keeps_gaps, ",")
    source.notes.extend([f"read the sheet {title!r} only"] * (len(sheets) > 1))
    return source


def _filled_rows(sheet: Any) -> list[Record]:
    sheet.reset_dimensions()  # some writers record a wrong size
    rows, size = [], 0
    for row, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
        check_size(cells=(size := size + len(cells)))
        if any(cell is not None for cell in cells) and is_filled(texts := list(map(text_of, cells))):
            rows.append((row, texts))
    return rows
