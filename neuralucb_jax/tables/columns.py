"""Decides what a table's cells mean: numbers, categories or gaps."""

import difflib
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.formats import Table, counted, fold

_MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"])
_ID_NAME = re.compile(r"(.*[ _.-])?(id|uuid|index)|idx|row|no\.?|#|unnamed: \d+|__index_level_\d+__")
_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{point}]\d*)?|[{point}]\d+)(?:e[+-]?\d+)?"
_WITH_UNIT = re.compile(r"[+-]?(?:[$€£¥] ?[+-]?[\d., ']+|[\d., ']+ ?[%$€£¥])")
_MONTH = r"(\d\d?|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
_DATE = re.compile(r"[ ,./-]+".join([rf"(\d{{4}}|{_MONTH})", _MONTH, r"\d{1,4}([ t]\d.*)?"]))
_FEATURE_REMEDY = "Write plain numbers in that column, or leave it out with `drop`. If it is text, use `categorical`."
_WRITTEN_WITH = {
    ".": re.compile(_NUMBER.format(point=".", group=",") + "|[+-]?inf(?:inity)?"),
    ",": re.compile(_NUMBER.format(point=",", group=".")),
}


class _Cells(NamedTuple):
    """A column of text as its distinct values."""

    values: list[str]  # folded, and "" for a gap
    codes: np.ndarray  # [rows] into `values`
    numbers: dict[str, np.ndarray]  # `values` as read with each decimal mark, NaN where that fails


class Columns:
    """Reads the columns of one table, and keeps notes on what it filled in or left out."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.notes = list(table.notes)
        self._cells = {name: _parse(column) for name, column in table.columns.items() if column.dtype == object}

    def find(self, names: Sequence[str], role: str) -> str:
        """Returns the first of `names` that is a column, in the file's own spelling."""
        present = {fold(name): name for name in self.table.columns}
        for name in names:
            if found := present.get(fold(name)) or present.get(fold(name.replace("_", " "))):
                return found
        close = difflib.get_close_matches(fold(names[0]), present, n=1)
        listed = ", ".join(map(repr, list(present.values())[:20])) + ", …" * (len(present) > 20)
        hint = f"Did you mean {present[close[0]]!r}?" if close else f"Its columns are {listed}."
        raise ValueError(f"it has no column {' or '.join(map(repr, names))} for the {role}. {hint}")

    def numbers(self, name: str, remedy: str = _FEATURE_REMEDY) -> np.ndarray:
        """Reads a column that must be numeric, with NaN for a gap."""
        if name not in self._cells:
            numbers = self.table.columns[name].astype(float)
        else:
            cells = self._cells[name]
            numbers = self._reading(name)[cells.codes]
            self.refuse(name, np.isnan(numbers) & ~self.gaps(name), "is not a number", remedy)
        self.refuse(
            name,
            np.abs(numbers) > limits.MAX_NUMBER,
            "is too large to compute with",
            "Rescale the column, or empty the cell.",
        )
        return numbers

    def gaps(self, name: str) -> np.ndarray:
        """Marks the rows where a column's value is missing."""
        if name not in self._cells:
            return np.isnan(self.table.columns[name])
        return np.array([not value for value in self._cells[name].values])[self._cells[name].codes]

    def categories(self, name: str, rows: np.ndarray, as_text: bool = False) -> tuple[np.ndarray, int]:
        """Numbers the distinct values among `rows` in sorted order, and counts them.

        1.1 and 1.10 are one value, unless they are read `as_text`.
        """
        values = self.table.columns[name]
        if name in self._cells:
            cells = self._cells[name]
            numbers = max(cells.numbers.values(), key=lambda numbers: np.isfinite(numbers).sum())
            exact = (np.abs(numbers) < 2**53) | [not value for value in cells.values]
            by_number, by_text = (np.unique(keys, return_inverse=True)[1] for keys in (numbers, cells.values))
            values = (by_number * len(by_text) + by_text * as_text if exact.all() else by_text)[cells.codes]
        distinct, codes = np.unique(values[rows], return_inverse=True)
        return codes, len(distinct)

    def refuse(self, name: str, bad: np.ndarray, problem: str, remedy: str) -> None:
        """Raises for the first `bad` row, if there is one."""
        if bad.any():
            first = int(np.argmax(bad))
            cell = str(self.table.columns[name][first])[:60]
            raise ValueError(f"column {name!r}, row {self.table.rows[first]}: {cell!r} {problem}. {remedy}")

    def features(self, names: Sequence[str], categorical: Sequence[str], rows: np.ndarray) -> np.ndarray:
        """Builds [rows, features]. A missing number becomes its column's median, and missing text a category."""
        parts: list[tuple[np.ndarray, int]] = []
        widths, useless, missing = {}, [], 0
        for name in names:
            gaps = self.gaps(name)[rows]
            is_text = name in categorical or not self._is_numeric(name)
            values, width = self.categories(name, rows, as_text=True) if is_text else (self.numbers(name)[rows], 0)
            reason = "empty" if gaps.all() else name not in categorical and self._no_use(name, values[~gaps], is_text)
            if reason:
                useless.append(f"{name!r} ({reason})")
                continue
            parts.append((values if is_text else np.where(gaps, np.median(values[~gaps]), values), width))
            widths[name] = width
            missing += int(gaps.sum())
        if not parts:
            raise ValueError(
                f"no column is left to use as a feature{' after dropping ' * bool(useless)}{', '.join(useless)}."
            )
        _check_width(widths, int(rows.sum()))
        texts = [repr(name) for name, width in widths.items() if width]
        listed = f" ({', '.join(texts[:5])}{', …' * (len(texts) > 5)})" * bool(texts)
        self.notes.insert(0, f"{len(parts) - len(texts)} numeric and {len(texts)} text columns{listed}")
        self.notes += [f"{counted(missing, 'missing value')} filled"] * bool(missing)
        self.notes += [f"dropped {', '.join(useless)}"] * bool(useless)
        blocks = [v[:, None] == np.arange(width) if width else v[:, None] for v, width in parts]
        return np.concatenate(blocks, axis=1, dtype=np.float32)

    def _no_use(self, name: str, values: np.ndarray, is_text: bool) -> str | None:
        """Says why a column would only add noise, if it would."""
        texts = set(self._cells[name].values) - {""} if is_text else ()
        if len(texts) > limits.MANY_VALUES and all(map(_DATE.fullmatch, texts)):
            return "dates"
        return "an ID" if _is_id(name, values, is_text) else None

    def _is_numeric(self, name: str) -> bool:
        """Half the filled cells look like amounts, or nearly all of many values do. The rest are then mistakes."""
        if name not in self._cells:
            return True
        cells = self._cells[name]
        is_number = ~np.isnan(cells.numbers["."]) | ~np.isnan(cells.numbers[","])
        is_number |= [bool(_WITH_UNIT.fullmatch(value)) for value in cells.values]
        if is_number.sum() >= limits.NUMBERS_PER_WORD * max(np.sum(~is_number), 1):
            return True
        return bool(2 * is_number[cells.codes].sum() >= (~self.gaps(name)).sum())

    def _reading(self, name: str) -> np.ndarray:
        """Reads a column's distinct values with the decimal mark that the column, or else the file, shows."""
        cells = self._cells[name]
        if mark := _evident_mark([cells]):
            return cells.numbers[mark]
        if self._file_mark:
            return cells.numbers[self._file_mark]
        # Between semicolons a comma is the decimal mark, and elsewhere a point is. The other one could be either.
        usual, other = (",", ".") if self.table.delimiter == ";" else (".", ",")
        doubtful = (np.abs(cells.numbers["."] - cells.numbers[","]) > 0) & [other in value for value in cells.values]
        problem = f"may have a decimal {'comma' if other == ',' else 'point'} or a thousands separator"
        self.refuse(
            name, doubtful[cells.codes], problem, f"Save the numbers with {usual!r} for decimals and no separators."
        )
        return cells.numbers[usual]

    @functools.cached_property
    def _file_mark(self) -> str | None:
        return _evident_mark([cells for name, cells in self._cells.items() if self._is_numeric(name)])


def _parse(column: np.ndarray) -> _Cells:
    seen: dict[str, int] = {}
    index = np.array([seen.setdefault(cell, len(seen)) for cell in column])
    values = ["" if value in _MISSING else value for value in map(fold, seen)]

    def read(mark: str) -> np.ndarray:
        plain = str.maketrans({".": "", ",": "", " ": "", "'": "", mark: "."})
        texts = (value.replace("\u2212", "-") for value in values)
        return np.array(
            [float(text.translate(plain)) if _WRITTEN_WITH[mark].fullmatch(text) else np.nan for text in texts]
        )

    return _Cells(values, index, {mark: read(mark) for mark in ".,"})


def _evident_mark(columns: list[_Cells]) -> str | None:
    """Returns the decimal mark under which more cells are numbers, if there is one."""
    point, comma = (sum(int((~np.isnan(c.numbers[mark]))[c.codes].sum()) for c in columns) for mark in ".,")
    return None if point == comma else "." if point > comma else ","


def hardly_repeats(num_distinct: int, num_rows: int, least: int = limits.MANY_VALUES) -> bool:
    """Says whether over `least` distinct values are nearly as many as the rows."""
    return num_distinct > max(limits.DISTINCT_SHARE * num_rows, least)


def _is_id(name: str, values: np.ndarray, is_text: bool) -> bool:
    """Text that hardly ever repeats, or whole numbers that never do and either count the rows or are named so."""
    distinct = len(np.unique(values))
    named = bool(_ID_NAME.fullmatch(fold(name))) or name.endswith(("Id", "ID"))
    if is_text:
        return hardly_repeats(distinct, len(values), least=0 if named else limits.MANY_VALUES)
    counts_rows = len(values) > limits.MANY_VALUES and bool(np.all(np.diff(values) == 1))
    return distinct == len(values) and bool(np.all(values % 1 == 0)) and (named or counts_rows)


def _check_width(widths: dict[str, int], num_rows: int) -> None:
    widest = max(widths, key=widths.__getitem__)
    one_hot = sum(widths.values())
    if one_hot > limits.MAX_ONE_HOT or one_hot * num_rows > limits.MAX_MATRIX_CELLS:
        raise ValueError(
            f"its text makes {one_hot:,} one-hot features, over the limit of {limits.MAX_ONE_HOT:,} features and "
            f"{limits.MAX_MATRIX_CELLS:,} cells. Column {widest!r} alone has {widths[widest]:,} values: "
            "name it under `drop`."
        )
