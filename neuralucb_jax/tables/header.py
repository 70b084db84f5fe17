"""Finds the header among the first rows of a text file or a sheet."""

import collections
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.words import fold, spelling

Record = tuple[int, list[str]]  # a row's number as a spreadsheet shows it, and its cells

_LIKE_A_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?")


class Header(NamedTuple):
    """The row that names the columns."""

    row: int
    cells: list[str]  # without the trailing empty ones, unless their columns hold data
    has_title: bool

    def fitted(self, row: int, cells: list[str]) -> list[str]:
        """Pads a blank row, and trims trailing empty cells. Any other row of the wrong length is refused."""
        if (len(cells) < (size := len(self.cells)) and is_filled(cells)) or is_filled(cells[size:]):
            problem = f"row {row} has {len(cells)} cells, but the header in row {self.row} has {size}."
            raise ValueError(f"{problem} Mend or delete that row.")
        return cells[:size] + [""] * (size - len(cells))


def is_filled(cells: Sequence[str]) -> bool:
    """Says whether a row holds more than spaces and the end-of-file mark of DOS."""
    return any(cell.strip().strip("\x1a") for cell in cells)


def row_naming(sample: list[Record], names: Sequence[str]) -> int | None:
    """Returns the index of the first row that holds one of the names, and has enough cells to be a header."""
    least = min(max((sum(map(bool, cells)) for _, cells in sample), default=0), 2)
    rows = (set(map(fold, cells)) - {""} for _, cells in sample)
    return next((index for index, cells in enumerate(rows) if len(cells) >= least and spelling(names, cells)), None)


def find_header(sample: list[Record], expected: Sequence[str]) -> Header:
    """Picks the header from the first filled rows. One that holds an `expected` name is preferred."""
    if not sample:
        raise ValueError("it is empty.")
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in sample]
    # A title is a row that is far less filled than the table. The header may lack a name, over an index column.
    least = max(min(max(filled), 2), statistics.median(filled) - 1)
    first_full = next(index for index, count in enumerate(filled) if count >= least)
    named = row_naming(sample[: first_full + limits.HEADER_SLACK], expected)
    if expected and named is None and max(filled) < 2:
        raise ValueError("it has one column. Separate the columns with commas, semicolons, tabs or bars.")
    start = first_full if named is None else named
    row, cells = sample[start]
    body = [other for _, other in sample[start + 1 :] if other != cells]
    if named is None and _is_data(cells, body):
        raise ValueError(f"the header is missing: row {row} holds data where the columns' names belong. Add a header.")
    while not cells[-1].strip() and not any(is_filled(other[len(cells) - 1 : len(cells)]) for other in body):
        cells = cells[:-1]
    return Header(row, cells, start > 0)


def _is_data(cells: list[str], body: list[list[str]]) -> bool:
    """Says whether a row is data: all but its last cell are numbers, or each is a number or recurs in its column."""
    numbers = [bool(_LIKE_A_NUMBER.fullmatch(fold(cell))) for cell in cells]
    recurring = [any(other[index : index + 1] == [cell] for other in body) for index, cell in enumerate(cells)]
    return all(numbers[:-1] or numbers) or all(map(max, numbers, recurring))


def column_names(cells: Sequence[str]) -> list[str]:
    """Tidies the names, and refuses one that comes twice."""
    names = [" ".join(cell.split()) or f"Unnamed: {index}" for index, cell in enumerate(cells)]
    for name, count in collections.Counter(map(fold, names)).most_common(1):
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}. Rename all but one.")
    return names
