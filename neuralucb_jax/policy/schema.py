"""Chooses a policy's fields, from an example record or from a sample of the logs."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neuralucb_jax._core import tuning
from neuralucb_jax._core.settings import check_count
from neuralucb_jax.policy.arms import IDENTITY
from neuralucb_jax.policy.encoder import Encoder
from neuralucb_jax.policy.fields import Field, Number, Vector, Vocabulary
from neuralucb_jax.policy.values import as_number, as_vector, is_absent
from neuralucb_jax.tables.scales import centre_and_scale
from neuralucb_jax.tables.words import fold, is_named_like_an_id, listed, spelling

if TYPE_CHECKING:
    from neuralucb_jax.tables.columns import Columns

_WHOLE = re.compile(r"\s*[+-]?\d+(\.0*)?\s*")


class Wishes(NamedTuple):
    """The options that decide the fields: the user's arguments, and what the agent needs of its inputs."""

    categorical: Sequence[str]
    capacity: int | Mapping[str, int] | None
    missing: frozenset[str]
    standardises: bool  # the encoder standardises numbers, since the agent has no normaliser of its own
    flags_gaps: bool  # a quantity may have a further column, which marks its missing values
    embeds: bool  # the agent embeds categories, so it can take a large vocabulary
    is_linear: bool  # whatever part of the agent needs standardised inputs is linear in them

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

    def vocabulary(self, name: str, expected: float) -> Vocabulary:
        """Returns an empty vocabulary, with room for about twice the `expected` values unless its capacity is given."""
        if (given := self._given(name)) is not None:
            return Vocabulary(name, check_count("A capacity", given, least=3, most=2**24))  # a float32 holds the row
        capacity = max(2 ** math.ceil(math.log2(2 * expected + 2)), tuning.LEAST_CAPACITY)
        if expected <= tuning.SMALL_VOCABULARY:
            capacity = min(capacity, tuning.SMALL_CAPACITY)
        return Vocabulary(name, min(capacity, tuning.MOST_CAPACITY if self.embeds else tuning.ONE_HOT_CAPACITY))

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
            halved = Vocabulary(widest.name, widest.capacity // 2)
            groups = [[halved if field is widest else field for field in group] for group in groups]
        return groups


def _num_columns(fields: Sequence[Field]) -> int:
    """Counts the columns after one-hot encoding, with two intercepts, since policy and agent may each add one."""
    return 2 * bool(fields) + sum(f.capacity if isinstance(f, Vocabulary) else f.width for f in fields) or 1


def field_of_example(name: str, values: Sequence[Any], wishes: Wishes) -> Field:
    """Chooses a field from one or a few of its values. Any may be missing later, so a quantity asks for a flag."""
    known = [v for v in values if not is_absent(v) and not (isinstance(v, str) and fold(v) in wishes.missing)]
    is_id, is_asked = is_named_like_an_id(name), spelling([name], wishes.categorical) is not None
    if fold(name).endswith("index") and any(isinstance(value, float) for value in known):
        is_id = False  # such as a price index, which is whole only by chance
    expected = max(tuning.EXPECTED_IDS if is_id else tuning.SMALL_VOCABULARY, len(set(map(str, known))))
    if not known and not is_asked:
        raise ValueError(
            f"The example has no value under {name!r}. Give a typical one, or name it under `categorical`."
        )
    if is_asked or (is_id and _WHOLE.fullmatch(str(known[0]))) or fold(str(known[0])) in ("true", "false"):
        return wishes.vocabulary(name, expected)
    is_list = np.ndim(known[0]) > 0 or str(known[0]).startswith("[")
    try:
        numbers = np.array([as_vector(value) if is_list else as_number(value) for value in known], float)
    except ValueError as error:
        if np.ndim(known[0]) or isinstance(known[0], Mapping | set | float):
            raise ValueError(f"The example's {name!r} is neither a number, a list of numbers nor text.") from error
        return wishes.vocabulary(name, expected)
    field = _quantity(name, numbers, wishes, has_flag=True)
    if len(known) > 1 or not wishes.standardises:
        return field
    size = float(np.nanmax(np.abs(numbers))) or 1.0  # one value shows no spread, only the order of magnitude
    if isinstance(field, Vector):
        return Vector(name, field.fill, [0.0] * len(field.fill), size, True)
    # A linear model learns as well from inputs that are far too large, but slowly from those that are too small.
    return Number(name, field.fill, field.fill, max(min(size, 1), size / 1000) if wishes.is_linear else size, True)


def field_of_column(columns: "Columns", name: str, wishes: Wishes) -> Field | str:
    """Chooses a field from a sample of its column, or says why the column is of no use for later decisions."""
    from neuralucb_jax.tables.times import holds_times  # it imports Arrow

    if name in wishes.categorical:
        return _vocabulary(columns, name, wishes)
    if (kind := columns.kind(name)) == "vector":
        return _quantity(name, vectors := columns.vectors(name), wishes, has_flag=bool(np.isnan(vectors).any()))
    if columns.is_empty(name):
        return "empty"
    if holds_times(columns, name):
        return "dates"
    if is_named_like_an_id(name):
        cells, codes = columns.distinct(name)
        if kind == "category" or all(cell is None or _WHOLE.fullmatch(str(cell)) for cell in cells):
            repeats = np.bincount(codes)[[cell is not None for cell in cells]].max() > 1
            return _vocabulary(columns, name, wishes) if repeats else "an ID that never repeats"
    if reason := columns.no_use(name):
        return reason
    if kind == "category":
        return _vocabulary(columns, name, wishes)
    return _quantity(name, numbers := columns.numbers(name), wishes, has_flag=bool(np.isnan(numbers).any()))


def expected_values(codes: np.ndarray) -> float:
    """Estimates how many values there are, seen or not, from those seen once and twice (Chao, 1984)."""
    counts = np.bincount(codes)
    once, twice = (int(np.sum(counts == times)) for times in (1, 2))
    return min(len(counts) + once * (once - 1) / (2 * twice + 2), tuning.MOST_GROWTH * len(counts))


def _vocabulary(columns: "Columns", name: str, wishes: Wishes) -> Vocabulary:
    return wishes.vocabulary(name, expected_values(columns.distinct(name)[1]))


def _quantity(name: str, values: np.ndarray, wishes: Wishes, has_flag: bool) -> Number | Vector:
    has_flag &= wishes.flags_gaps
    values = np.where(np.isnan(values).all(axis=0), 0, values)
    fill = np.nanquantile(values.astype(float), np.linspace(0.45, 0.55, 11), axis=0).mean(axis=0)  # no one row's value
    centre, scale = centre_and_scale(values) if wishes.standardises else (np.zeros_like(fill), 1.0)
    return (Vector if values.ndim > 1 else Number)(name, fill.tolist(), centre.tolist(), scale, has_flag)
