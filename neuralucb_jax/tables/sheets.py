"""Opens a sheet of an xlsx workbook, which openpyxl reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from neuralucb_jax._core.machine import require
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.header import Record, find_header, is_filled, row_naming
from neuralucb_jax.tables.source import Source, check_size
from neuralucb_jax.tables.typed import as_text, from_objects, in_memory, text_of
from neuralucb_jax.tables.words import counted

Row = tuple[int, list[Any]]  # its number, and its cells with their types


def open_workbook(file: Any, expected: Sequence[str], keeps_gaps: bool) -> Source:
    """Opens the first visible sheet that names an `expected` column, or else the first."""
    book = require("openpyxl", "files").load_workbook(file, read_only=True, data_only=True)
    sheets = {sheet.title: rows for sheet in book.worksheets if (rows := _filled_rows(sheet))}
    titles = [title for title in sheets if book[title].sheet_state == "visible"] or list(sheets)
    if not titles:
        raise ValueError("it is empty.")
    title = next((title for title in titles if row_naming(_first(sheets[title]), expected) is not None), titles[0])
    return _from_sheet(sheets[title], expected, keeps_gaps, [f"read the sheet {title!r} only"] * (len(sheets) > 1))


def _filled_rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some writers record a wrong size
    rows, size = [], 0
    for row, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
        check_size(cells=(size := size + len(cells)))
        if _is_filled(cells):
            rows.append((row, list(cells)))
    return rows


def _is_filled(cells: Sequence[Any]) -> bool:
    return is_filled([str(cell) for cell in cells if cell is not None])


def _first(rows: list[Row]) -> list[Record]:
    return [(row, list(map(text_of, cells))) for row, cells in rows[: limits.SAMPLE_ROWS]]


def _from_sheet(rows: list[Row], expected: Sequence[str], keeps_gaps: bool, notes: list[str]) -> Source:
    width = max(len(cells) for _, cells in rows)
    check_size(cells=width * (rows[-1][0] if keeps_gaps else len(rows)))
    rows = [(row, cells + [None] * (width - len(cells))) for row, cells in rows]
    header = find_header(_first(rows), expected)
    below = [(row, cells) for row, cells in rows if row > header.row]
    if keeps_gaps:
        filled = dict(below)
        below = [(row, filled.get(row, [None] * width)) for row in range(header.row + 1, rows[-1][0] + 1)]
    names = dict(rows)[header.row]
    body = [(row, cells) for row, cells in below if cells != names]
    columns = [[cells[index] for _, cells in body] for index in range(width)]
    used = max([len(header.cells), *(index + 1 for index in range(width) if _is_filled(columns[index]))])
    notes = [f"skipped the lines above the header in row {header.row}"] * header.has_title + notes
    notes += [f"skipped {counted(len(below) - len(body), 'repeat')} of the header"] * (len(below) > len(body))
    names, numbers = list(map(text_of, names[:used])), np.array([row for row, _ in body], int)
    return in_memory(names, list(map(_column, columns[:used])), numbers, notes)


def _column(cells: list[Any]) -> pa.Array:
    return from_objects(cells) if {int, float} >= set(map(type, cells)) - {type(None)} else as_text(cells)
