"""Decides what a table's cells mean: numbers, categories, lists or missing values, which the code calls gaps."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.cells import Table, Texts, as_vectors, renumbered, table_of
from neuralucb_jax.tables.source import Batch, Source, as_arrow, as_numpy, is_list
from neuralucb_jax.tables.typed import table_from
from neuralucb_jax.tables.words import DATE, count_words, is_named_like_an_id

Kind = Literal["number", "category", "vector", "tags", "records"]

_AMOUNT = r"[+-]?\d[\d., ']*"
_CURRENCIES = "usd|eur|gbp|jpy|cny|inr|chf|cad|aud|nzd|brl|mxn|krw|sek|nok|dkk|pln|zar|sgd|hkd|us\\$|r\\$|rs\\.?|₹"
_WITH_SIGN = r"[+-]?(?:[$€£¥] ?[+-]?[\d., ']+|[\d., ']+ ?[%$€£¥])"
_WITH_UNIT = rf"\([$€£¥]?{_AMOUNT}\)|{_AMOUNT}[\pL°/]{{1,8}}\d?|(?:{_CURRENCIES}) ?{_AMOUNT}"
_LONG_LIST = r"\[(.*\S ?,.*|[-\d\s.e+]* [-\d\s.e+]*)\]"
_MOMENTS = {"dates": DATE, "times of day": r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]\.?m\.?)?"}
_FEATURE_REMEDY = "Write plain numbers in that column, or leave it out with `drop`. If it is text, use `categorical`."
_TOO_LARGE = "is too large to compute with", "Rescale the column, or empty the cell."


class Columns:
    """Reads the columns of one table.

    Args:
        table: the cells.
        source: where they come from. A text file's delimiter hints at its decimal mark.
        missing: the folded cells that stand for a missing value.
        mark: the decimal mark that other rows of the file showed. It is used for columns that do not show their own.
        spared: for some columns, the folded cells that are values there although they are among `missing`.
    """

    def __init__(
        self,
        table: Table,
        source: Source,
        missing: frozenset[str],
        mark: str | None = None,
        spared: Mapping[str, frozenset[str]] | None = None,
    ) -> None:
        self.table, self.names = table, list(table.columns)
        self._source, self._missing, self._given_mark, self._spared = source, missing, mark, spared or {}
        self._texts: dict[str, Texts] = {}
        self._samples: dict[str, Texts] = {}

    def __len__(self) -> int:
        return len(self.table.rows)

    def kind(self, name: str) -> Kind:
        """Says what a column looks like."""
        if self._is_plain(name):
            return "number"
        if pa.types.is_nested(kind := (column := self.table.columns[name]).type):
            if not is_list(kind) or pa.types.is_nested(kind.value_type):
                return "records"
            is_whole = pa.types.is_integer(kind.value_type)
            if not is_whole and not pa.types.is_floating(kind.value_type):
                return "tags"
            return "tags" if is_whole and _is_ragged(as_numpy(pc.list_value_length(column).fill_null(0))) else "vector"
        sample = self._sample(name)
        if (sample.match(r"\[.*\]") | sample.gaps).all() and sample.match(_LONG_LIST).any():
            if (read := as_vectors(column, self._missing)) is None or not _is_ragged(read[1]):
                return "vector" if read else "tags"
            has_fractions = sample.match(r".*\d\.\d.*").any()  # then a wrong length is a mistake, unless they are few
            return "tags" if not has_fractions else "vector" if len(sample.written) > limits.MANY_VALUES else "category"
        return "number" if _is_numeric(sample) else "category"

    def numbers(self, name: str, remedy: str = _FEATURE_REMEDY, largest: float = limits.MAX_NUMBER) -> np.ndarray:
        """Reads a column that must be numeric, with NaN for a gap."""
        if self._is_plain(name):
            numbers = self._plain(name).astype(float, copy=False)
        else:
            numbers = self._reading(name)[self.texts(name).codes]
            self.refuse(name, np.isnan(numbers) & ~self.gaps(name), "is not a number", remedy)
        self.refuse(name, np.abs(numbers) > largest, *_TOO_LARGE)
        return numbers

    def vectors(self, name: str, width: int | None = None) -> np.ndarray:
        """Reads a column of lists of numbers as [rows, width], with NaN for a gap."""
        remedy = "Mend it, or leave the column out with `drop`."
        if self._is_plain(name):
            self.refuse(name, ~self.gaps(name), "is not a list of numbers", remedy)
            return np.full((len(self), width or 1), np.nan, np.float32)
        if (read := as_vectors(self.table.columns[name], self._missing)) is None:
            raise ValueError(f"column {name!r} holds something other than lists of numbers. {remedy}")
        entries, lengths = read
        width = width or int(np.argmax(np.bincount(lengths, lengths > 0))) or 1
        self.refuse(name, (lengths != width) & (lengths > 0), f"is not a list of {width} numbers", remedy)
        vectors = np.full((len(self), width), np.nan, np.float32)
        vectors[lengths > 0] = entries.reshape(-1, width)
        self.refuse(name, np.asarray((np.abs(vectors) > limits.MAX_NUMBER).any(axis=1)), *_TOO_LARGE)
        return vectors

    def texts(self, name: str) -> Texts:
        """Reads a column that is not plain numbers."""
        if name not in self._texts:
            if pa.types.is_nested((column := self.table.columns[name]).type):
                raise ValueError(f"column {name!r} holds lists or records, where single values are needed.")
            self._texts[name] = Texts(column, self._missing.difference(self._spared.get(name, ())))
        return self._texts[name]

    def distinct(self, name: str) -> tuple[list[Any], np.ndarray]:
        """Returns a column's distinct cells as written, with None for a gap, and each row's index into them."""
        if self._is_plain(name):
            values, codes = np.unique(self._plain(name), return_inverse=True)
            return [None if value != value else value for value in values], codes
        texts = self.texts(name)
        return [None if gap else x for x, gap in zip(texts.written.to_pylist(), texts.gaps, strict=True)], texts.codes

    def gaps(self, name: str) -> np.ndarray:
        """Marks the rows where a column's value is missing."""
        if self._is_plain(name):
            return np.isnan(self._plain(name))
        if pa.types.is_nested((column := self.table.columns[name]).type):
            return as_numpy(column.is_null())
        return self.texts(name).gaps[self.texts(name).codes]

    def categories(self, name: str) -> tuple[np.ndarray, int]:
        """Numbers the distinct values in sorted order, and counts them. 1.1 and 1.10 are one value."""
        if self._is_plain(name):
            distinct, codes = np.unique(self._plain(name), return_inverse=True)
            return codes, len(distinct)
        texts = self.texts(name)
        keys = texts.ranks()
        if _is_numeric(self._sample(name)):
            numbers = max(texts.numbers.values(), key=lambda numbers: np.isfinite(numbers).sum())
            if ((np.abs(numbers) < 2**53) | texts.gaps).all():
                keys = np.unique(numbers, return_inverse=True)[1]
        codes, used = renumbered(keys[texts.codes])
        return codes, len(used)

    def lists(self, name: str) -> tuple[list[Any], np.ndarray]:
        """Does as `distinct` does, but also for a column of lists, of which each row is its own."""
        column = self.table.columns[name]
        is_listed = not self._is_plain(name) and is_list(column.type)
        return (column.to_pylist(), np.arange(len(self))) if is_listed else self.distinct(name)

    def cell(self, name: str, index: int) -> str:
        """Shows one cell."""
        value = self.table.columns[name][index]
        value = value if self._is_plain(name) else value.as_py()
        return "" if value is None or value != value else str(value)

    def refuse(self, name: str, bad: np.ndarray, problem: str, remedy: str) -> None:
        """Raises for the first `bad` row, if there is one."""
        if bad.any():
            place = self._source.place(self.table.rows[first := int(np.argmax(bad))])
            raise ValueError(f"column {name!r}, {place}: {self.cell(name, first)[:60]!r} {problem}. {remedy}")

    def holds_free_text(self, name: str) -> bool:
        """Says whether a column of text has several words in a cell, and many cells that come only once."""
        sample = self._sample(name)
        counts = np.bincount(sample.codes) * ~sample.gaps
        if len(counts) <= limits.MANY_VALUES or np.sum(counts == 1) < limits.UNIQUE_SHARE * counts.sum():
            return False
        cells = sample.values.take(as_arrow(np.flatnonzero(counts)[: limits.SAMPLE_ROWS])).to_pylist()
        return bool(np.mean(list(map(count_words, cells))) >= limits.FEWEST_WORDS)

    def no_use(self, name: str) -> str | None:
        """Says why a column of numbers or of text would only add noise, if it would."""
        is_named = is_named_like_an_id(name)
        if self.kind(name) == "number":
            values = self.numbers(name)
            values = values[~gaps] if (gaps := np.isnan(values)).any() else values
            counts_rows = len(values) > limits.MANY_VALUES and values[1] - values[0] == 1
            is_whole = (is_named or (counts_rows and (np.diff(values) == 1).all())) and (values % 1 == 0).all()
            return "an ID" if is_whole and len(np.unique(values)) == len(values) else None
        sample, least = self._sample(name), 0 if is_named else limits.MANY_VALUES
        for reason, pattern in _MOMENTS.items():
            count, others = (matches := sample.match(pattern)).sum(), np.sum(~matches & ~sample.gaps)
            if count > limits.MANY_VALUES and count >= limits.NUMBERS_PER_WORD * others:
                return reason
        filled = ~sample.gaps[sample.codes]
        if not hardly_repeats(len(np.unique(sample.ranks()[~sample.gaps])), filled.sum(), least):
            return None
        return "an ID" if hardly_repeats(len(self.texts(name).written), filled.mean() * len(self), least) else None

    def take(self, wanted: np.ndarray) -> "Columns":
        """Keeps the rows at these indices."""
        return Columns(self.table.take(wanted), self._source, self._missing, self._given_mark, self._spared)

    def beside(self, records: Sequence[Mapping[str, Any]], counts: np.ndarray, as_text: Collection[str]) -> "Columns":
        """Makes a table of flat records, of which so many come from each row."""
        table = table_of(Batch(table_from(records), np.repeat(self.table.rows, counts)), as_text, self._missing)
        return Columns(table, self._source, self._missing, ".")

    @functools.cached_property
    def mark(self) -> str | None:
        """The decimal mark that the file's numeric columns show, if they show one."""
        unread = [name for name in self.names if not self._is_plain(name) and self.kind(name) == "number"]
        return self._given_mark or _evident_mark(list(map(self.texts, unread)), len(self.table.pointed) * len(self))

    def _is_plain(self, name: str) -> bool:
        return isinstance(self.table.columns[name], np.ndarray)

    def _plain(self, name: str) -> np.ndarray:
        numbers = self.table.columns[name]
        codes = [float(word) for word in self._missing if word.lstrip("-").replace(".", "", 1).isdecimal()]
        return np.where(np.isin(numbers, codes), np.nan, numbers) if codes else numbers

    def _sample(self, name: str) -> Texts:
        if len(self) <= limits.JUDGED_ROWS:
            return self.texts(name)
        if name not in self._samples:
            rows = np.sort(np.random.default_rng(0).choice(len(self), limits.JUDGED_ROWS, replace=False))
            sample = Texts(self.table.columns[name].take(as_arrow(rows)), self._missing)
            self._samples[name] = self.texts(name) if sample.gaps[sample.codes].mean() > 0.9 else sample
        return self._samples[name]

    def _reading(self, name: str) -> np.ndarray:
        """Reads a column's distinct values with the decimal mark that the column, or else the file, shows."""
        texts = self.texts(name)
        if mark := _evident_mark([texts]) or self.mark:
            return texts.as_numbers(mark)
        # Between semicolons a comma is the decimal mark, and elsewhere a point is. The other one could be either.
        usual, other = (",", ".") if self._source.delimiter == ";" else (".", ",")
        doubtful = (np.abs(texts.numbers["."] - texts.numbers[","]) > 0) & texts.match(f".*[{other}].*")
        problem = f"may have a decimal {'comma' if other == ',' else 'point'} or a thousands separator"
        remedy = f"Save the numbers with {usual!r} for decimals and no separators."
        self.refuse(name, doubtful[texts.codes], problem, remedy)
        return texts.as_numbers(usual)


def _is_ragged(lengths: np.ndarray) -> bool:
    return len(np.unique(lengths[lengths > 0])) != 1


def _is_numeric(texts: Texts) -> bool:
    """Says whether half the filled cells look like numbers, or nearly all distinct values do. The rest are typos."""
    is_number = ~np.isnan(texts.numbers["."]) | ~np.isnan(texts.numbers[","]) | texts.match(_WITH_SIGN)
    may_have_units = np.sum(~is_number) > limits.MANY_VALUES  # their pattern takes long to compile
    if may_have_units and (has_unit := texts.match(_WITH_UNIT) & ~is_number).sum() > limits.MANY_VALUES:
        units = pc.replace_substring_regex(texts.values.take(as_arrow(np.flatnonzero(has_unit))), r"[\d., '+-]", "")
        units = set(pc.unique(units).to_pylist())
        are_codes = len(units) > limits.FEW_UNITS or (len(units) > 1 and units <= set("abcdef"))  # such as seats
        is_number |= has_unit & (not are_codes)
    if is_number.sum() >= limits.NUMBERS_PER_WORD * max(np.sum(~is_number), 1):
        return True
    return bool(2 * is_number[texts.codes].sum() >= (~texts.gaps[texts.codes]).sum())


def _evident_mark(columns: list[Texts], points: int = 0) -> str | None:
    """Returns the decimal mark under which more cells are numbers, if there is one."""
    point, comma = (sum(int((~np.isnan(c.numbers[mark]))[c.codes].sum()) for c in columns) for mark in ".,")
    return None if point + points == comma else "." if point + points > comma else ","


def hardly_repeats(num_distinct: int, num_rows: float, least: int = limits.MANY_VALUES) -> bool:
    """Says whether there are more than `least` distinct values, and nearly as many as there are rows."""
    return num_distinct > max(limits.DISTINCT_SHARE * num_rows, least)
