"""Turns records into an agent's contexts."""

import dataclasses
import functools
import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from neuralucb_jax.contexts.nodes import Candidates, Category
from neuralucb_jax.logs.fields import Field, Vocabulary
from neuralucb_jax.logs.values import is_absent
from neuralucb_jax.tables.words import find, flattened, listed, object_in, spelling

if TYPE_CHECKING:
    from neuralucb_jax.tables.columns import Columns

IDENTITY = "(arm)"  # the categorical field by which two arms with the same features may still differ


class Packing(NamedTuple):
    """How one vector holds a record, so that it reaches the device in one piece: numbers, then categories' rows."""

    width: int
    categories: tuple[tuple[str, int], ...]  # each name with its capacity

    def context(self, packed: Any) -> Any:
        """Unpacks [..., width + categories]. Numbers alone stay a plain vector, which any network takes."""
        if not self.categories:
            return packed
        rows = packed[..., self.width :].astype(np.int32)
        categories = {name: Category(rows[..., index], size) for index, (name, size) in enumerate(self.categories)}
        return {"numbers": packed[..., : self.width], "categories": categories}


class Packings(NamedTuple):
    """How a policy's contexts are packed. It is static in the compiled programs."""

    record: Packing
    arm: Packing | None

    def context(self, record: Any, arms: Any) -> Any:
        """Unpacks a record, and the arms on offer if they have features."""
        shared = self.record.context(record)
        return Candidates(shared, self.arm.context(arms)) if self.arm else shared


@dataclasses.dataclass(frozen=True)
class Encoder:
    """The fields of a record. It is immutable: learning returns another one.

    Attributes:
        fields: in the order of the columns.
        missing: the strings that stand for a missing value, as `fold` normalises them.
        mark: the decimal mark of a number given as text, where either would fit.
        has_intercept: whether a constant 1 follows the numbers. If there are no numeric fields, it always does.
    """

    fields: tuple[Field, ...]
    missing: frozenset[str]
    mark: str
    has_intercept: bool

    @functools.cached_property
    def vocabularies(self) -> list[Vocabulary]:
        """The categorical fields."""
        return [field for field in self.fields if isinstance(field, Vocabulary)]

    @functools.cached_property
    def packing(self) -> Packing:
        """The layout of what it encodes."""
        width = sum(field.width for field in self._quantities) + len(self._intercept)
        return Packing(width, tuple((field.name, field.capacity) for field in self.vocabularies))

    @property
    def places(self) -> dict[str, slice]:
        """Where each field lies in a packed record."""
        ends = np.cumsum([0, *(field.width for field in self._quantities)]).tolist()
        places = {field.name: slice(*ends[index : index + 2]) for index, field in enumerate(self._quantities)}
        return places | {f.name: slice(at, at + 1) for at, f in enumerate(self.vocabularies, self.packing.width)}

    def clean(self, record: Any, what: str = "The record") -> dict[str, Any]:
        """Checks a record, and returns its own fields as JSON can hold them."""
        record, cleaned = as_mapping(record, what), {}
        for field in self.fields:
            value = record[field.name] if field.name in record else _value_for(field.name, record, what)
            try:
                cleaned[field.name] = field.clean(value, self.missing, self.mark)
            except ValueError as error:
                raise ValueError(
                    f"{what} has {reprlib.repr(value)} under {field.name!r}, which {error}. Pass None if it is missing."
                ) from None
        return cleaned

    def encode(self, cleaned: Mapping[str, Any]) -> np.ndarray:
        """Packs a clean record."""
        numbers: list[float] = []
        for field in self._quantities:
            numbers += field.encode(cleaned[field.name])
        rows = [field.row_of(field.key(cleaned[field.name], self.missing)) for field in self.vocabularies]
        return np.array(numbers + self._intercept + rows, np.float32)

    def with_record(self, cleaned: Mapping[str, Any]) -> Self:
        """Returns the encoder after it has learned a clean record's categories."""
        return self._with({f.name: f.with_keys([f.key(cleaned[f.name], self.missing)]) for f in self.vocabularies})

    def encode_all(
        self, columns: "Columns", learns: Any, given: Mapping[str, tuple[list[Any], np.ndarray]] | None = None
    ) -> tuple[Self, np.ndarray]:
        """Packs each row of a table, after it `learns` the categories of all, none or the marked ones.

        Some categories may be `given` in place of a column.
        """
        packed, start = np.ones((len(columns), self.packing.width + len(self.vocabularies)), np.float32), 0
        for field in self._quantities:
            numbers = field.encode_column(columns, column_for(field.name, columns.names))
            packed[:, start : (start := start + field.width)] = numbers
        learned = {}
        for index, vocabulary in enumerate(self.vocabularies, self.packing.width):
            name = vocabulary.name
            cells, codes = given[name] if given and name in given else columns.distinct(column_for(name, columns.names))
            learned[name], packed[:, index] = vocabulary.encode_all(cells, codes, self.missing, learns)
        return self._with(learned), packed

    @functools.cached_property
    def _quantities(self) -> list[Any]:
        return [field for field in self.fields if not isinstance(field, Vocabulary)]

    @property
    def _intercept(self) -> list[float]:
        return [1.0] * (self.has_intercept or not self._quantities)

    def _with(self, learned: Mapping[str, Vocabulary]) -> Self:
        if all(learned[field.name] is field for field in self.vocabularies):
            return self
        return dataclasses.replace(self, fields=tuple(learned.get(field.name, field) for field in self.fields))


def _value_for(name: str, record: Mapping[Any, Any], what: str) -> Any:
    """Finds a value under another spelling of its name, or in nested dicts, which may be missing, or in JSON."""
    flat = flattened(record, whole=[name], parses=True)
    if (found := name if name in flat else spelling([name], flat)) is not None:
        return flat[found]
    parents = [value for key, value in flattened(record).items() if name.startswith(f"{key}.")]
    if not any(is_absent(x) or x == "" or object_in(x) is not None for x in parents if np.ndim(x) == 0):
        raise ValueError(f"{what} has no key {name!r}, only {listed(flat) or 'none'}. Pass None if it is missing.")
    return None


def column_for(name: str, present: list[str]) -> str:
    """Finds the column of a policy's field."""
    return name if name in present else find([name], present, "policy")


def as_mapping(record: Any, what: str) -> Mapping[Any, Any]:
    """Takes a dict, a named tuple or a row of pandas."""
    for method in ("_asdict", "to_dict") if type(record) is not dict else ():
        if hasattr(record, method) and getattr(record, "ndim", 1) == 1:
            return getattr(record, method)()
    if isinstance(record, Mapping):
        return record
    if hasattr(record, "columns"):
        raise ValueError(f"{what} must be one row, but it is a whole table. Pass its rows one by one, as dicts.")
    raise ValueError(f"{what} must be a dict from names to values, but it is {reprlib.repr(record)}.")
