"""The kinds of field in a record. Each encodes one value, or a whole column, to the same numbers."""

import dataclasses
import functools
import hashlib
import itertools
import math
import secrets
import struct
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from neuralucb_jax._core import tuning
from neuralucb_jax.logs.times import Time, in_seconds, read_times, seconds_of
from neuralucb_jax.logs.values import as_entries, as_number, as_scalar, as_vector, digest_of, key_of, salted
from neuralucb_jax.tables.words import LETTERS, TRUTHS, fold, split_words

if TYPE_CHECKING:
    from neuralucb_jax.tables.columns import Columns

WEEKDAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"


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

    def encode_column(self, columns: "Columns", name: str) -> np.ndarray:
        """Returns [rows, width]."""
        gaps = np.isnan(values := columns.numbers(name))
        values = np.where(gaps, self.fill, values) if gaps.any() else values
        values = (values - self.centre) / self.scale if (self.centre, self.scale) != (0, 1) else values
        return np.stack([values, gaps], axis=1) if self.has_flag else values[:, None]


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
        return self._encoded(np.array([value or [None] * len(self.fill)], float))[0].tolist()

    def encode_column(self, columns: "Columns", name: str) -> np.ndarray:
        """Returns [rows, width]."""
        return self._encoded(columns.vectors(name, len(self.fill)))

    def _encoded(self, values: np.ndarray) -> np.ndarray:
        (fill, centre), gaps = self._arrays, np.isnan(values)
        numbers = (np.where(gaps, fill, values) - centre) / self.scale
        return np.column_stack([numbers, gaps.all(axis=1)]) if self.has_flag else numbers

    @functools.cached_property
    def _arrays(self) -> np.ndarray:
        return np.array([self.fill, self.centre])


@dataclasses.dataclass(frozen=True)
class Moment:
    """A time, as the share of the day that has passed, two waves of that, and flags for each weekday and the weekend.

    One with a zone counts in UTC. A missing one has no waves and no flags.
    """

    name: str
    has_day_first: bool
    DAYS: ClassVar[int] = 5  # where the flags start
    width: ClassVar[int] = 13

    def clean(self, value: Any, missing: Collection[str], mark: str) -> Any:
        """Returns the value as JSON can hold it."""
        if (value := as_scalar(value)) is None or fold(str(value)) in missing:
            return None
        if np.isnan(seconds_of(value, self.has_day_first)):
            raise ValueError("is not a time")
        return value

    def encode(self, value: Any) -> list[float]:
        """Encodes a clean value."""
        return self._encoded(np.array([np.nan if value is None else seconds_of(value, self.has_day_first)]))[0].tolist()

    def encode_column(self, columns: "Columns", name: str) -> np.ndarray:
        """Returns [rows, width]."""
        time = Time(name, self.has_day_first, columns.kind(name) == "number")
        return self._encoded(in_seconds(read_times(columns, time), time))

    def _encoded(self, seconds: np.ndarray) -> np.ndarray:
        is_known = np.isfinite(seconds)
        days, share = np.divmod(np.where(is_known, seconds, 43_200) / 86_400, 1)
        weekday, angles = (days[:, None] + 3) % 7, 2 * np.pi * share[:, None] * [1, 2]  # 1970 began on a Thursday
        return np.c_[
            share, is_known[:, None] * np.c_[np.sin(angles), np.cos(angles), weekday == np.arange(7), weekday > 4]
        ]


@dataclasses.dataclass(frozen=True)
class Bag:
    """The words of free text, or a list of tags. Each adds ±1 to two columns that its hash chooses.

    The sums for a text are divided by the root of its number of words. The last column is the logarithm of that number.
    """

    name: str
    width: int
    is_text: bool

    def clean(self, value: Any, missing: Collection[str], mark: str) -> Any:
        """Returns the value as JSON can hold it."""
        if not self.is_text:
            return as_entries(value, missing)
        return None if (text := as_scalar(value)) is None or fold(str(text)) in missing else str(text)

    def encode(self, value: Any) -> list[float]:
        """Encodes a clean value."""
        keys = split_words(value or "") if self.is_text else list(map(key_of, value or ()))
        places = b"".join(map(_places_of(self.width - 1), distinct := set(keys)))
        counts = np.bincount(np.frombuffer(places, np.uint16), minlength=2 * self.width).reshape(-1, 2)
        numbers = (counts[:, 1] - counts[:, 0]) * (max(len(distinct), 1) ** -0.5 if self.is_text else 1.0)
        numbers[-1] = math.log1p(len(keys)) / 2
        return numbers.tolist()

    def encode_column(self, columns: "Columns", name: str) -> np.ndarray:
        """Returns [rows, width]."""
        cells, codes = columns.lists(name)
        encoded = np.empty((len(cells), self.width), np.float32)
        for index, cell in enumerate(cells):
            encoded[index] = self.encode(self.clean(cell, (), "."))
        return encoded[codes]


@functools.cache
def _places_of(width: int) -> Callable[[str], bytes]:
    """Returns what gives a key's two columns as uint16, each doubled, and plus 1 if its sign is positive."""

    @functools.lru_cache(2**17)
    def places(key: str) -> bytes:
        digest = hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest()
        return struct.pack(
            "2H", *(int.from_bytes(half[1:]) % width * 2 + half[0] % 2 for half in (digest[:4], digest[4:]))
        )

    return places


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A categorical field, which gives each value a row among `capacity`.

    Row 0 stands for a missing value, and the next rows for the values in the order in which they were learned. A value
    never seen takes the first free row, which nothing has trained. Once none is free, it shares one of the last rows.

    The vocabularies that grow from one share its `rows`, which is only ever added to. Each owns the first `size`.
    """

    name: str
    capacity: int
    has_day_first: bool | None = None  # None unless its values are dates
    has_overflowed: bool = False
    holds_truths: bool = False  # then "t" and "f" are true and false too
    salt: str = dataclasses.field(default_factory=functools.partial(secrets.token_hex, 16))
    rows: dict[int, int] = dataclasses.field(default_factory=dict, repr=False)  # by the value's salted digest
    size: int = dataclasses.field(default=0, repr=False)

    @property
    def digests(self) -> list[int]:
        """Those of its values, in the order of their rows."""
        return list(self.rows)[: self.size]

    def clean(self, value: Any, missing: Collection[str], mark: str) -> str | int | float | None:
        """Returns the value as JSON can hold it."""
        return as_scalar(value)

    def key(self, value: Any, missing: Collection[str]) -> str:
        """Returns what the spellings of one value share, such as "yes" and True, or 20260301 and "1 March 2026"."""
        if (key := key_of(value, missing)) and self.has_day_first is not None:
            seconds = seconds_of(value, self.has_day_first)
            return key if np.isnan(seconds) else f"{seconds:.3f} s"
        digit = TRUTHS.get(key) or (self.holds_truths and LETTERS.get(key))
        return key_of(digit) if digit else key

    def row_of(self, key: str) -> int:
        """Returns the row for a value's key."""
        if not key:
            return 0
        digest, room = digest_of(key), self._room
        if (row := self.rows.get(salted(digest, self.salt), self.capacity)) <= self.size:
            return row
        return self.size + 1 if self.size < room else room + 1 + digest % (self.capacity - room - 1)

    def with_keys(self, keys: Iterable[str]) -> Self:
        """Returns the vocabulary after it has learned these values."""
        digests = dict.fromkeys(salted(digest_of(key), self.salt) for key in keys if key)
        new = [digest for digest in digests if self.rows.get(digest, self.capacity) > self.size]
        fitting = new[: self._room - self.size]
        overflows = len(fitting) < len(new)
        if overflows and not self.has_overflowed:
            warnings.warn(
                f"{self.name!r} has more values than its capacity of {self.capacity:,} has rows for, so new ones "
                "now share rows. To tell them apart, build the policy with a larger `capacity`.",
                stacklevel=2,
            )
        if not fitting and overflows <= self.has_overflowed:
            return self
        rows = self.rows if len(self.rows) == self.size else dict(zip(self.digests, itertools.count(1)))
        rows.update(zip(fitting, itertools.count(self.size + 1)))
        return dataclasses.replace(self, rows=rows, size=len(rows), has_overflowed=overflows)

    def encode_all(
        self, cells: list[Any], codes: np.ndarray, missing: Collection[str], learns: Any
    ) -> tuple[Self, np.ndarray]:
        """Encodes a column from its distinct `cells` and each row's index into them. It adds those that it `learns`."""
        keys = [self.key(as_scalar(cell), missing) for cell in cells]
        if np.any(learns):  # in the order of the rows, as updates would
            firsts = np.full(len(keys), len(codes))
            np.minimum.at(firsts, codes, np.where(learns, np.arange(len(codes)), len(codes)))
            self = self.with_keys(keys[index] for index in np.argsort(firsts) if firsts[index] < len(codes))
        return self, np.array(list(map(self.row_of, keys)))[codes]

    @property
    def _room(self) -> int:
        return self.capacity - 1 - max(self.capacity // tuning.SHARED_ROWS_PART, 1)


Field = Number | Vector | Moment | Bag | Vocabulary
