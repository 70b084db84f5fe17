"""Reads a table that is too long to hold: a sample of its rows, and then all of them in parts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from neuralucb_jax._core import sizes
from neuralucb_jax.logs.arms import Name, played
from neuralucb_jax.logs.encoder import IDENTITY, column_for
from neuralucb_jax.logs.fields import Bag, Field, Number, Vocabulary
from neuralucb_jax.logs.offers import describes
from neuralucb_jax.logs.rewards import REWARDED
from neuralucb_jax.logs.roles import Feedback, LogOptions, Roles, read_feedback
from neuralucb_jax.logs.times import Time, find_time, follows_reward, holds_times, time_in
from neuralucb_jax.logs.units import find_ids
from neuralucb_jax.logs.values import key_of
from neuralucb_jax.tables.cells import table_of
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.source import Source
from neuralucb_jax.tables.words import find, fold, is_named_like_an_id, spelling


def with_fields(source: Source, fields: Sequence[Field], others: Iterable[str] = ()) -> Source:
    """Lets a sparse table lack some of a policy's fields altogether."""
    number = source.options.get("absent_number")
    wanted = {field.name: number if isinstance(field, Number) else None for field in fields if field.name != IDENTITY}
    return source.with_columns(wanted | dict.fromkeys(others))


class Stream:
    """A table with a sample of its rows.

    Args:
        source: the table.
        missing: the cells that stand for a missing value, as `fold` normalises them.
        as_text: the columns that stay text even if they look like numbers.
        spared: for some columns, the cells among `missing` that are real values there.
    """

    def __init__(
        self,
        source: Source,
        missing: frozenset[str],
        as_text: Iterable[str | None],
        spared: Mapping[str, frozenset[str]] | None = None,
    ) -> None:
        self.source, self.missing, self._spared = source, missing, spared
        self._as_text = [spelling([name], source.names) or name for name in as_text if name]
        sample = table_of(source.sample(), [*self._as_text, *filter(is_named_like_an_id, source.names)], missing)
        self.sample = Columns(sample, source, missing, spared=spared)

    def parts(self, fields: Sequence[Field], others: Iterable[str | None] = ()) -> Iterator[Columns]:
        """Yields the columns of these fields and some `others`. The fields alone decide how many rows a part has."""
        fields = [field for field in fields if field.name != IDENTITY]
        names = [column_for(field.name, self.source.names) for field in fields]
        as_text = [name for name, field in zip(names, fields, strict=True) if isinstance(field, Vocabulary | Bag)]
        width = sum(1 if isinstance(field, Vocabulary) else field.width for field in fields)
        size = min(sizes.ROWS_IN_PART, sizes.VALUES_IN_PART // max(width, 1))
        wanted = list(dict.fromkeys([*names, *filter(None, others)])) or self.source.names[:1]
        for batch in self.source.pieces(size, wanted):
            table = table_of(batch, [*as_text, *self._as_text], self.missing)
            yield Columns(table, self.source, self.missing, self.sample.mark, self._spared)


class Log(Stream):
    """A stream of logged rounds. A known arm may have a name, such as "NA", that is a missing value elsewhere.

    Its time is in the column that `options` names, or else in the `usual_time` or one of the `dated` ones.
    """

    def __init__(
        self,
        source: Source,
        missing: frozenset[str],
        as_text: Iterable[str],
        options: LogOptions,
        roles: Roles,
        dated: Sequence[str],
        arms: Iterable[Name] = (),
        usual_time: str | None = None,
    ) -> None:
        spared = {roles.action: frozenset(fold(str(name)) for name in arms)}
        super().__init__(source, missing, [roles.action, roles.available, options.key, options.unit, *as_text], spared)
        self.options, self.roles = options, roles
        self.seen: set[str] = set()  # the keys of the arms in the rows that have been encoded
        feedback, (written, codes) = self.feedback(self.sample), played(self.sample, roles.action)
        self.actions = np.unique(list(map(key_of, written)), return_inverse=True)[1][codes]  # of the sample
        self.time, self.rewarded = self._times([n for n in dated if n not in roles], usual_time, feedback.rewards)
        self.describes = describes(self.sample, roles.available)  # each request gives the offered arms features
        self.key = options.key and spelling([options.key], source.names)
        names = [name for name in source.names if name not in roles]
        self.id, self.unit = find_ids(self.sample, names, self.actions, feedback.propensities)
        self.id = None if self.key else self.id
        self.unit = find([options.unit], source.names, "unit") if options.unit else self.unit
        self._as_text += filter(None, (self.id, self.unit))

    def rounds(self, fields: Sequence[Field], has_ids: bool = True) -> Iterator[Columns]:
        """Yields the log in parts, each with the columns of these fields and those that have a role."""
        times = (time and time.name for time in (self.time, self.rewarded))
        return self.parts(fields, [*self.roles, *times, *(self.key, self.id, self.unit) * has_ids])

    def _times(self, names: list[str], usual: str | None, rewards: np.ndarray) -> tuple[Time | None, Time | None]:
        """Returns the time of the choice, which is known whatever the reward, and that of the reward."""
        sample, given = self.sample, self.options.time and find([self.options.time], self.source.names, "time")
        names = [name for name in names if name == usual or (name != REWARDED and holds_times(sample, name))]
        outcomes = [name for name in filter(None, [given, *names]) if follows_reward(sample, name, rewards)]
        if given in outcomes:
            raise ValueError(
                f"column {given!r} is filled in or not as the reward is, so it cannot be the time of the choice. Name "
                "another under `time`, or none."
            )
        names = [name for name in names if name not in outcomes]
        name = given or (usual in names and usual)
        joined = Time(REWARDED, False, True) if REWARDED in sample.names else None
        return time_in(sample, name) if name else find_time(sample, names), joined or find_time(
            sample, [n for n in outcomes if sample.gaps(n).any()]
        )

    def feedback(self, columns: Columns) -> Feedback:
        """Reads the feedback in a part."""
        return read_feedback(columns, self.roles, self.options.default_reward)

    def __str__(self) -> str:
        found = {"times": self.time and self.time.name, "units": self.unit}
        named = (f"{kind} in {name!r}" for kind, name in found.items() if name)
        return "; ".join([str(self.roles), *named, *self.source.notes])
