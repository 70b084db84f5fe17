"""Recognises dates in any usual spelling, and finds the column that says when each round was played."""

import contextlib
import datetime
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.words import DATE, fold, is_named_like_an_id, words_in

if TYPE_CHECKING:
    from neuralucb_jax.tables.columns import Columns

_VERSION = r"\d\d?\.\d\d?\.\d"
_COMPACT = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(t?\d{6}z?|\.0)?"
_UNIX_TIME = r"[12]\d{9}(\d{3}){0,3}(\.\d*)?|[12]\.\d+e\+1[58]"  # in seconds, or any thousandth of them
_SERIAL = r"[1-5]\d{4}([.,]\d*)?"  # a spreadsheet's days since 1899
_DAY_WORDS = {"date", "datetime", "timestamp", "day", "at", "ts", "created", "updated"}
_TIME_NAME = re.compile(r".*(time|date|epoch).*")
GAP_STDERRS, PLACEHOLDER_RATIO = 4, 10  # by which gaps follow the reward, and a placeholder outnumbers any other date
_OTHER_EVENT = re.compile(
    r"birth|born|dob|sign|regist|join|member|account|user|customer|expir|last|first|since|due|end"
)


class Time(NamedTuple):
    """A column of times."""

    name: str
    has_day_first: bool
    is_number: bool  # in the unit that the column has, such as milliseconds


def are_dates(name: str, cells: Sequence[Any]) -> bool:
    """Says whether all these values are dates. Most numbers count only under a name that suggests dates."""
    is_day = bool(_DAY_WORDS & {*words_in(name)[-1:], *{"date", "timestamp"}.intersection(words_in(name))})
    patterns = [f"(?!{_VERSION}$){DATE}", *[_COMPACT] * (not is_named_like_an_id(name))]
    patterns += [_UNIX_TIME] * bool(is_day or _TIME_NAME.fullmatch(fold(name))) + [_SERIAL] * is_day
    return bool(cells) and all(re.fullmatch("|".join(patterns), fold(str(cell))) for cell in cells)


def holds_times(columns: "Columns", name: str) -> bool:
    """Says whether a column holds dates, however few they are."""
    if columns.kind(name) not in ("number", "category"):
        return False
    filled = np.flatnonzero(~columns.gaps(name))
    return are_dates(name, [columns.cell(name, row) for row in filled[:: len(filled) // limits.SAMPLE_ROWS + 1]])


def find_time(sample: "Columns", names: Sequence[str]) -> Time | None:
    """Returns the column of dates with the latest ones, unless it is named after another event, such as a birth."""
    medians = {}
    for name in (name for name in names if not _OTHER_EVENT.search(fold(name)) and holds_times(sample, name)):
        with contextlib.suppress(ValueError):  # they only look like dates
            time, some = time_in(sample, name), sample.take(np.arange(0, len(sample), len(sample) // 999 + 1))
            cells = (cell for cell in some.distinct(name)[0] if cell is not None)
            read_times(some, time)
            medians[time] = np.median([seconds_of(cell, time.has_day_first) for cell in cells])
    return max(medians, key=medians.__getitem__, default=None)


def time_in(sample: "Columns", name: str) -> Time:
    """Describes a column."""
    is_number = sample.kind(name) == "number"
    return Time(name, not is_number and has_day_first(sample.distinct(name)[0]), is_number)


def follows_reward(sample: "Columns", name: str, rewards: np.ndarray) -> bool:
    """Says whether the reward differs where a column is empty, or has a placeholder such as 1970-01-01."""
    counts = np.bincount(codes := sample.categories(name)[0])
    has_placeholder = len(counts) > PLACEHOLDER_RATIO and counts.max() > PLACEHOLDER_RATIO * np.sort(counts)[-2]
    gaps = sample.gaps(name) | (has_placeholder & (codes == np.argmax(counts)))
    distinct, counts = np.unique(rewards, return_counts=True)
    is_usual = rewards == distinct[np.argmax(counts)]
    return bool(gaps.std() * is_usual.std() and abs(np.corrcoef(gaps, is_usual)[0, 1]) * len(gaps) ** 0.5 > GAP_STDERRS)


def has_day_first(cells: Sequence[Any]) -> bool:
    """Says whether any first number is no month, or points separate the numbers."""
    starts = (re.match(r"\s*(\d\d?)([./-])\d", str(cell)) for cell in cells)
    return any(int(start[1]) > 12 or start[2] == "." for start in starts if start)


def read_times(columns: "Columns", time: Time) -> np.ndarray:
    """Returns numbers that rise with the time. A row without one counts as the oldest."""
    if columns.kind(time.name) == "number":
        return np.nan_to_num(columns.numbers(time.name, largest=np.inf), nan=-np.inf)
    cells, codes = columns.distinct(time.name)
    seconds = np.array([-np.inf if cell is None else seconds_of(cell, time.has_day_first) for cell in cells])[codes]
    columns.refuse(time.name, np.isnan(seconds), "is not a time", "Mend it, or name another column under `time`.")
    return seconds


def in_seconds(times: np.ndarray, time: Time) -> np.ndarray:
    """Turns what `read_times` returned into Unix times. Numbers that are no dates count as seconds."""
    if not time.is_number or not len(known := times[np.isfinite(times)]):
        return times
    if re.fullmatch(_COMPACT, first := f"{known.min():.0f}"):
        distinct, codes = np.unique(times, return_inverse=True)
        spelled = (re.sub(r"(?<=^\d{8})(?=\d)", "T", f"{value:.0f}") for value in distinct)
        return np.nan_to_num([seconds_of(text, False) for text in spelled], nan=-np.inf)[codes]
    if re.fullmatch(_UNIX_TIME, first):
        return times / 1000 ** ((len(first) - 10) // 3)
    return (times - 25_569) * 86_400 if are_dates(time.name, [first]) else times


def seconds_of(value: Any, is_day_first: bool) -> float:
    """Returns a date as a Unix time, or NaN if it is none."""
    text = str(value).strip().removesuffix(".0")
    if re.fullmatch(_SERIAL, text):
        return round((float(text.replace(",", ".")) - 25_569) * 86_400)
    if re.fullmatch(_UNIX_TIME, text):
        return float(text) / 1000 ** ((len(str(int(float(text)))) - 10) // 3)
    try:
        moment = datetime.datetime.fromisoformat(text)  # a hundred times as fast
    except ValueError:
        from dateutil import parser

        try:
            is_day_first = is_day_first and not text[:4].isdigit()
            moment = parser.parse(text, default=datetime.datetime(2000, 1, 1), dayfirst=is_day_first)
        except (ValueError, OverflowError):
            return np.nan
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
