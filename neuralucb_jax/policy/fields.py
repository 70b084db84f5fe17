"""The three kinds of field in a record. Each encodes one value, or a whole column, to the same numbers."""

import dataclasses
import functools
import secrets
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

import numpy as np

from neuralucb_jax._core import tuning
from neuralucb_jax.policy.values import as_number, as_scalar, as_vector, digest_of, key_of, salted


@dataclasses.dataclass(frozen=True)
class Number:
    """A quantity, encoded as (value − centre) / scale. A missing one becomes `fill`. `has_flag` adds an indicator."""

    name: str
    fill: float
    centre: float
    scale: float
    has_flag: bool

    @property
    def width(self) -> int:
        """The length of its encoding."""
        return 1 + self.has_flag

    def clean(self, value: Any, missing: Collection[str], mark: str) -> float | None:
        """Returns the value as JSON can hold it."""
        return as_number(value, missing, mark)

    def encode(self, value: float | None) -> list[float]:
        """Encodes a clean value."""
        number = ((self.fill if value is None else value) - self.centre) / self.scale
        return [number, value is None] if self.has_flag else [number]

    def encode_all(self, values: np.ndarray) -> np.ndarray:
        """Encodes [rows], with NaN for a missing value, to [rows, width]."""
        gaps = np.isnan(values)
        return np.stack([(np.where(gaps, self.fill, values) - self.centre) / self.scale, gaps][: self.width], axis=1)


@dataclasses.dataclass(frozen=True)
class Vector:
    """A list of numbers, such as an embedding. It is encoded as a `Number` is, with one flag for the whole."""

    name: str
    fill: list[float]
    centre: list[float]
    scale: float
    has_flag: bool

    @property
    def width(self) -> int:
        """The length of its encoding."""
        return len(self.fill) + self.has_flag

    def clean(self, value: Any, missing: Collection[str], mark: str) -> list[float | None] | None:
        """Returns the value as JSON can hold it."""
        if (vector := as_vector(value, missing)) is None:
            return None
        if len(vector) != len(self.fill):
            raise ValueError(f"is not a list of {len(self.fill)} numbers")
        return [None if x != x else x for x in vector.tolist()] if np.isnan(vector).any() else vector.tolist()

    def encode(self, value: list[float | None] | None) -> list[float]:
        """Encodes a clean value."""
        return self.encode_all(np.array([value or [None] * len(self.fill)], float))[0].tolist()

    def encode_all(self, values: np.ndarray) -> np.ndarray:
        """Encodes [rows, entries], with NaN for a missing one, to [rows, width]."""
        (fill, centre), gaps = self._arrays, np.isnan(values)
        numbers = (np.where(gaps, fill, values) - centre) / self.scale
        return np.column_stack([numbers, gaps.all(axis=1)]) if self.has_flag else numbers

    @functools.cached_property
    def _arrays(self) -> np.ndarray:
        return np.array([self.fill, self.centre])


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A categorical field, which gives each value a row among `capacity`.

    Row 0 stands for a missing value, and the next rows for the values in the order in which they were learned. A value
    never seen takes the first free row, which nothing has trained. Once none is free, it shares one of the last rows.
    """

    name: str
    capacity: int
    rows: Mapping[int, int] = dataclasses.field(default_factory=dict, repr=False)  # by the value's salted digest
    has_overflowed: bool = False
    salt: str = dataclasses.field(default_factory=functools.partial(secrets.token_hex, 16))

    def clean(self, value: Any, missing: Collection[str], mark: str) -> str | int | float | None:
        """Returns the value as JSON can hold it."""
        return as_scalar(value)

    def row_of(self, key: str) -> int:
        """Returns the row for a value's key."""
        if not key:
            return 0
        digest = digest_of(key)
        if row := self.rows.get(salted(digest, self.salt)):
            return row
        room = self._room
        return len(self.rows) + 1 if len(self.rows) < room else room + 1 + digest % (self.capacity - room - 1)

    def with_keys(self, keys: Iterable[str]) -> Self:
        """Returns the vocabulary after it has learned these values."""
        digests = dict.fromkeys(salted(digest_of(key), self.salt) for key in keys if key)
        new = [digest for digest in digests if digest not in self.rows]
        fitting = new[: self._room - len(self.rows)]
        overflows = len(fitting) < len(new)
        if overflows and not self.has_overflowed:
            warnings.warn(
                f"{self.name!r} has more values than its capacity of {self.capacity:,} has rows for, so new ones "
                "now share rows. To tell them apart, build the policy with a larger `capacity`.",
                stacklevel=2,
            )
        if not fitting and overflows <= self.has_overflowed:
            return self
        rows = {**self.rows, **{digest: row for row, digest in enumerate(fitting, len(self.rows) + 1)}}
        return dataclasses.replace(self, rows=rows, has_overflowed=overflows)

    def encode_all(
        self, cells: list[Any], codes: np.ndarray, missing: Collection[str], learns: Any
    ) -> tuple[Self, np.ndarray]:
        """Encodes a column from its distinct `cells` and each row's index into them. It adds those that it `learns`."""
        keys = [key_of(as_scalar(cell), missing) for cell in cells]
        if np.any(learns):  # in the order of the rows, as updates would
            firsts = np.full(len(keys), len(codes))
            np.minimum.at(firsts, codes, np.where(learns, np.arange(len(codes)), len(codes)))
            self = self.with_keys(keys[index] for index in np.argsort(firsts) if firsts[index] < len(codes))
        return self, np.array(list(map(self.row_of, keys)))[codes]

    @property
    def _room(self) -> int:
        return self.capacity - 1 - max(self.capacity // tuning.SHARED_ROWS_PART, 1)


Field = Number | Vector | Vocabulary
