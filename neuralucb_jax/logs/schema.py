"""Chooses the fields, from an example record or from a sample of a table. Every reader decides here."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neuralucb_jax._core import tuning
from neuralucb_jax._core.settings import check_count
from neuralucb_jax.logs.encoder import IDENTITY, Encoder
from neuralucb_jax.logs.fields import Bag, Field, Moment, Number, Vector, Vocabulary
from neuralucb_jax.logs.scales import centre_and_scale, fill_of, rounded
from neuralucb_jax.logs.times import are_dates, has_day_first, holds_times, time_in
from neuralucb_jax.logs.values import as_entries, as_number, as_vector, is_absent
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.words import (
    LETTERS,
    TRUTHS,
    count_words,
    fold,
    is_named_like_an_id,
    listed,
    spelling,
    split_words,
)

if TYPE_CHECKING:
    from neuralucb_jax.tables.columns import Columns

_WHOLE = re.compile(r"\s*[+-]?\d+(\.0*)?\s*")


class FieldOptions(NamedTuple):
    """The options that decide the fields: the user's arguments, and what the agent needs of its inputs."""

    categorical: Sequence[str]
    numeric: Sequence[str]
    missing: frozenset[str]
    capacity: int | Mapping[str, int] | None = None
    standardises: bool = False  # the encoder standardises numbers, since the agent has no normaliser of its own
    flags_gaps: bool = False  # a quantity may have a further column, which marks its missing values
    embeds: bool = True  # the agent embeds categories, so it can take a large vocabulary
    is_linear: bool = False  # whatever part of the agent needs standardised inputs is linear in them
    is_private: bool = False  # the fields will be saved, so they must show no single row's value
    kept: Sequence[str] = ()  # the columns under `keep`, whose times are fields

    def encoders(
        self, shared: Sequence[Field], described: Sequence[Field] | None, num_arms: float, mark: str = "."
    ) -> tuple[Encoder, Encoder | None]:
        """Returns the encoder of the records, and that of the arms if they are `described`."""
        # Arms with features come and go, so their names get room for more.
        identity = self.vocabulary(IDENTITY, max(num_arms, tuning.SMALL_VOCABULARY * self.embeds))
        groups = [list(shared), [] if described is None else [*described, identity]]
        names = [field.name for group in groups for field in group if isinstance(field, Vocabulary)]
        for name in self.capacity if isinstance(self.capacity, Mapping) else ():
            if spelling([name], names) is None:
                raise ValueError(f"capacity names {name!r}, but the categorical fields are {listed(names) or 'none'}.")
        for budget, least in () if self.embeds else tuning.ONE_HOT_BUDGETS:
            groups = self._narrowed(groups, budget, least)
        arms = Encoder(tuple(groups[1]), self.missing, mark, False) if groups[1] else None
        return Encoder(tuple(groups[0]), self.missing, mark, self.standardises), arms

    def vocabulary(self, name: str, expected: float, dates: Sequence[Any] = ()) -> Vocabulary:
        """Returns an empty vocabulary, with room for about twice the `expected` values unless its capacity is given."""
        order = has_day_first(dates) if dates else None
        if (given := self._given(name)) is not None:  # a float32 must hold the row
            return Vocabulary(name, check_count("A capacity", given, least=3, most=2**24), order)
        capacity = max(2 ** math.ceil(math.log2(2 * expected + 2)), tuning.LEAST_CAPACITY)
        if expected <= tuning.SMALL_VOCABULARY:
            capacity = min(capacity, tuning.SMALL_CAPACITY)
        return Vocabulary(name, min(capacity, tuning.MOST_CAPACITY if self.embeds else tuning.ONE_HOT_CAPACITY), order)

    def _given(self, name: str) -> int | None:
        if isinstance(self.capacity, Mapping):
            return self.capacity.get(spelling([name], self.capacity) or "")
        return self.capacity

    def _narrowed(self, groups: list[list[Any]], budget: int, least: int) -> list[list[Any]]:
        """Halves the widest vocabulary until the record's one-hot columns times the arm's fit the `budget`."""
        while math.prod(map(_num_columns, groups)) > budget:
            free = [f for group in groups for f in group if isinstance(f, Vocabulary) and self._given(f.name) is None]
            if (
                widest := max(free, key=lambda field: field.capacity, default=None)
            ) is None or widest.capacity <= least:
                break
            halved = dataclasses.replace(widest, capacity=widest.capacity // 2)
            groups = [[halved if field is widest else field for field in group] for group in groups]
        return groups


def _num_columns(fields: Sequence[Field]) -> int:
    """Counts the columns after one-hot encoding, with two intercepts, since policy and agent may each add one."""
    return 2 * bool(fields) + sum(f.capacity if isinstance(f, Vocabulary) else f.width for f in fields) or 1


def field_of_example(name: str, values: Sequence[Any], options: FieldOptions) -> Field | str:
    """Chooses a field from one or a few of its values. Any may be missing later, so a quantity asks for a flag."""
    known = [v for v in values if not is_absent(v) and not (isinstance(v, str) and fold(v) in options.missing)]
    is_asked, is_quantity = (spelling([name], names) is not None for names in (options.categorical, options.numeric))
    is_id = is_named_like_an_id(name) and not is_quantity
    if fold(name).endswith("index") and any(isinstance(value, float) for value in known):
        is_id = False  # such as a price index, which is whole only by chance
    expected = max(tuning.EXPECTED_IDS if is_id else tuning.SMALL_VOCABULARY, len(set(map(str, known))))
    if not known and not is_asked:
        raise ValueError(
            f"The example has no value under {name!r}. Give a typical one, or name it under `categorical`."
        )
    is_list = any(isinstance(value, list | tuple | set) or getattr(value, "ndim", 0) for value in known)
    dates = known if not is_list and not is_quantity and are_dates(name, known) else []
    if is_list and (is_asked or is_id or not all(map(len, known)) or _holds_text(known)):
        return Bag(name, limits.USUAL_BAG, is_text=False)
    if is_asked or (is_id and _WHOLE.fullmatch(str(known[0]))):
        return options.vocabulary(name, expected, dates)
    if dates:
        return "dates"
    if fold(str(known[0])) in TRUTHS and not is_quantity:
        return _with_truths(options.vocabulary(name, expected), known)
    try:
        read = as_vector if is_list or str(known[0]).startswith("[") else as_number
        numbers = np.array(list(map(read, known)), float)
    except ValueError as error:
        if is_list or is_quantity or isinstance(known[0], Mapping | float):
            wanted = "a number nor a list of numbers" if is_quantity else "a number, a list nor text"
            raise ValueError(f"The example's {name!r} is neither {wanted}.") from error
        is_text = count_words(str(known[0])) >= limits.EXAMPLE_WORDS and not is_id
        return Bag(name, limits.USUAL_BAG, is_text=True) if is_text else options.vocabulary(name, expected)
    field = _quantity(name, numbers, options, has_flag=True, are_private=False)
    if len(known) > 1:  # they describe the arms
        return field
    field = dataclasses.replace(field, fill=rounded(np.array(field.fill)).tolist())  # it may be a user's own record
    if not options.standardises:
        return field
    size = float(np.max(np.abs(field.fill))) or 1.0  # one value shows no spread, only the order of magnitude
    if isinstance(field, Vector):
        return Vector(name, field.fill, [0.0] * len(field.fill), size, True)
    # A linear model learns as well from inputs that are far too large, but slowly from those that are too small.
    return Number(name, field.fill, field.fill, max(min(size, 1), size / 1000) if options.is_linear else size, True)


def fields_of_columns(columns: "Columns", names: Sequence[str], options: FieldOptions) -> tuple[list[Field], list[str]]:
    """Chooses the fields from a sample of a table, with a note on the columns that are of no use."""
    return useful({name: _field_of_column(columns, name, options) for name in names})


def useful(found: Mapping[str, Field | str]) -> tuple[list[Field], list[str]]:
    """Parts the fields from the reasons why a name has none."""
    useless = [f"{name!r} ({reason})" for name, reason in found.items() if isinstance(reason, str)]
    return [field for field in found.values() if not isinstance(field, str)], [f"dropped {', '.join(useless)}"] * bool(
        useless
    )


def described(fields: Sequence[Field], whose: str = "") -> list[str]:
    """Says which fields there are of each kind."""
    kinds: dict[str, list[str]] = {}
    for field in (field for field in fields if field.name != IDENTITY):
        kind = {Vocabulary: "categories", Moment: "the time of day and the weekday"}.get(type(field), "numbers")
        kinds.setdefault(("words" if field.is_text else "tags") if isinstance(field, Bag) else kind, []).append(
            field.name
        )
    return [f"{whose}{kind} in {listed(names, 10)}" for kind, names in kinds.items()]


def _field_of_column(columns: "Columns", name: str, options: FieldOptions) -> Field | str:
    kind, is_asked, is_quantity = columns.kind(name), name in options.categorical, name in options.numeric
    if kind == "records":
        return "lists of records"
    if columns.gaps(name).all():
        return _vocabulary(columns, name, options) if is_asked and kind == "category" else "empty"
    if kind in ("vector", "tags"):
        if (kind == "tags" or is_asked) and not is_quantity:
            return _bag(columns, name, is_text=False)
        return _quantity(name, vectors := columns.vectors(name), options, has_flag=bool(np.isnan(vectors).any()))
    if is_asked:
        return _vocabulary(columns, name, options)
    if not is_quantity and (other := _unless_quantity(columns, name, kind, options)):
        return other
    return _quantity(name, numbers := columns.numbers(name), options, has_flag=bool(np.isnan(numbers).any()))


def _unless_quantity(columns: "Columns", name: str, kind: str, options: FieldOptions) -> Field | str | None:
    reason = "dates" if holds_times(columns, name) else columns.no_use(name)
    if reason in ("dates", "times of day"):
        return Moment(name, time_in(columns, name).has_day_first) if name in options.kept else reason
    if is_named_like_an_id(name):
        cells, codes = columns.distinct(name)
        if kind == "category" or all(cell is None or _WHOLE.fullmatch(str(cell)) for cell in cells):
            repeats = np.bincount(codes)[[cell is not None for cell in cells]].max() > 1
            return _vocabulary(columns, name, options) if repeats else "an ID"
    if kind == "category" and reason in (None, "an ID") and columns.holds_free_text(name):
        return _bag(columns, name, is_text=True)
    return reason or (_vocabulary(columns, name, options) if kind == "category" else None)


def expected_values(codes: np.ndarray) -> float:
    """Estimates how many values there are, seen or not, from those seen once and twice (Chao, 1984)."""
    counts = np.bincount(codes)
    once, twice = (int(np.sum(counts == times)) for times in (1, 2))
    return min(len(counts) + once * (once - 1) / (2 * twice + 2), tuning.MOST_GROWTH * len(counts))


def _vocabulary(columns: "Columns", name: str, options: FieldOptions) -> Vocabulary:
    cells, codes = columns.distinct(name)
    field = options.vocabulary(name, expected_values(codes), cells if holds_times(columns, name) else ())
    return _with_truths(field, cells)


def _with_truths(field: Vocabulary, values: Sequence[Any]) -> Vocabulary:
    are_truths = all(fold(str(value)) in TRUTHS | LETTERS for value in values if value is not None)
    return dataclasses.replace(field, holds_truths=are_truths and any(value is not None for value in values))


def _bag(columns: "Columns", name: str, is_text: bool) -> Bag:
    """Gives a bag about four columns for each of its words or tags, as far as there are rows to learn them from."""
    cells = columns.take(np.arange(0, len(columns), len(columns) // limits.JUDGED_ROWS + 1)).lists(name)[0]
    count = len({key for cell in cells if cell for key in (split_words(cell) if is_text else as_entries(cell) or ())})
    width = 2 ** math.ceil(math.log2(max(min(4 * count, len(columns) / limits.ROWS_PER_COLUMN), limits.LEAST_BAG)))
    return Bag(name, min(width, limits.MOST_BAG), is_text)


def _holds_text(lists: Sequence[Any]) -> bool:
    """Says whether an entry of some lists is text that is no number."""
    try:
        return any(isinstance(entry, str) and as_number(entry) is None for each in lists for entry in each)
    except ValueError:
        return True


def _quantity(
    name: str, values: np.ndarray, options: FieldOptions, has_flag: bool, are_private: bool = True
) -> Number | Vector:
    fewest = tuning.FEWEST_BEHIND if are_private and options.is_private else 1
    fill = fill_of(values, fewest)
    centre, scale = centre_and_scale(values, fewest) if options.standardises else (np.zeros_like(fill), 1.0)
    kind = Vector if values.ndim > 1 else Number
    return kind(name, fill.tolist(), centre.tolist(), scale, has_flag and options.flags_gaps)
