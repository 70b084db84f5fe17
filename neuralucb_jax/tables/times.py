"""Finds the column that says when each round was played, and reads it."""

import contextlib
import datetime
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from dateutil import parser

from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.words import fold

_TIME_NAME = re.compile(r".*(time|date|epoch).*|(.*[ _.-])?(ts|at)|created|updated")
_UNIX_TIME = re.compile(r"1\d{9}(\d{3}){0,3}(\.\d*)?|1\.\d+e\+1[58]")
_OTHER_EVENT = re.compile(
    r"birth|born|dob|sign|regist|join|member|account|user|customer|expir|last|first|since|due|end"
)
_NO_DAY = datetime.datetime(2000, 1, 1)


class Time(NamedTuple):
    """A column of times."""

    name: str
    has_day_first: bool


def holds_times(columns: Columns, name: str) -> bool:
    """Recognises dates, and Unix times under a name that suggests them."""
    first = columns.cell(name, int(np.argmin(columns.gaps(name)))).strip()
    return columns.holds_dates(name) or bool(_TIME_NAME.fullmatch(fold(name)) and _UNIX_TIME.fullmatch(first))


def find_time(sample: Columns, names: Sequence[str]) -> Time | None:
    """Returns the column of dates with the latest ones, unless it is named after another event, such as a birth."""
    dated = (name for name in names if sample.kind(name) != "vector" and not _OTHER_EVENT.search(fold(name)))
    medians = {}
    for name in (name for name in dated if holds_times(sample, name)):
        with contextlib.suppress(ValueError):  # they only look like dates
            time = time_in(sample, name)
            medians[time] = np.median(read_times(sample.take(np.arange(0, len(sample), len(sample) // 999 + 1)), time))
    return max(medians, key=medians.__getitem__, default=None)


def time_in(sample: Columns, name: str) -> Time:
    """Describes a column. Its day comes first if any first number is no month, or if points separate them."""
    starts = (re.match(r"\s*(\d\d?)([./-])\d", str(cell)) for cell in sample.distinct(name)[0])
    return Time(name, any(int(start[1]) > 12 or start[2] == "." for start in starts if start))


def read_times(columns: Columns, time: Time) -> np.ndarray:
    """Returns numbers that rise with the time. A row without one counts as the oldest."""
    if columns.kind(time.name) == "number":
        return np.nan_to_num(columns.numbers(time.name, largest=np.inf), nan=-np.inf)
    cells, codes = columns.distinct(time.name)
    seconds = np.array([-np.inf if cell is None else _seconds(cell, time.has_day_first) for cell in cells])[codes]
    columns.refuse(time.name, np.isnan(seconds), "is not a time", "Mend it, or name another column under `time`.")
    return seconds


def _seconds(cell: str, has_day_first: bool) -> float:
    try:
        moment = datetime.datetime.fromisoformat(cell)  # a hundred times as fast
    except ValueError:
        try:
            moment = parser.parse(cell, default=_NO_DAY, dayfirst=has_day_first)
        except (ValueError, OverflowError):
            return np.nan
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
