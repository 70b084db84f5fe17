"""Leaves the rows whose rewards are still on the way for a later log, which would otherwise count as failures."""

import datetime
import math
import re
from typing import Any

import numpy as np

from neuralucb_jax.logs.learned import Learned
from neuralucb_jax.logs.repeats import old_rows
from neuralucb_jax.logs.rounds import Rounds
from neuralucb_jax.logs.stream import Log
from neuralucb_jax.logs.times import in_seconds
from neuralucb_jax.tables.words import counted

MOST_PENDING, FEWEST_REWARDS = 0.1, 20  # the share of an arm's rewards that may be still to come, once it has so many
LEAST_SEEN = 0.05  # a reward stands for at most 1 over this many that are as late
_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION = re.compile(r"(\d+\.?\d*) ?(w|weeks?|d|days?|h|hours?|m|min|minutes?|s|seconds?|)")


def seconds_to_wait(wait: Any) -> float | None:
    """Reads a duration such as "7d". A number is seconds."""
    if wait is None:
        return None
    text = f"{wait.total_seconds():f}" if isinstance(wait, datetime.timedelta) else str(wait).strip().lower()
    if not (match := _DURATION.fullmatch(text)):
        raise ValueError(f'wait must be a duration such as "7d", "36h" or "90m", or seconds, but it is {wait!r}.')
    return float(match[1]) * _SECONDS[match[2][:1] or "s"]


def settled(log: Log, rounds: Rounds, learned: Learned) -> tuple[np.ndarray, Learned, list[str]]:
    """Marks the rows that have waited long enough and are new. Also returns what to remember, and notes."""
    if (wait := log.options.wait) and not log.time:
        raise ValueError("`wait` needs the time of each choice. Name its column under `time` (`--time`).")
    if not log.time or not (wait or learned.until is not None or rounds.rewarded is not None):
        return np.ones(len(rounds.arms), bool), learned, []
    times, notes = in_seconds(rounds.times, log.time), []
    now = max(times.max(), log.source.options.get("newest_reward", -np.inf))
    if rounds.rewarded is not None:
        now = max(now, rounds.rewarded.max())
        if wait != 0 and (end := _end_of_rewards(log, times, rounds.rewarded)) is not None:
            gap = f"the table of rewards ends {_spelled(now - end)} before the log does"
            if wait is None:
                raise ValueError(
                    f"{gap}, and the rows since would count as failures. Pass a newer table, or `wait` (`--wait`) to "
                    "leave them for a later log. If they really paid nothing, pass `wait=0`."
                )
            now = end
            notes.append(f"The rows' waiting counts only up to the last reward, because {gap}.")
        if wait is None:
            _refuse_pending(rounds, now - times, rounds.rewarded - times)
    if not (is_due := times <= now - (wait or 0)).any():
        raise ValueError(f"none of its rows has waited {_spelled(wait)} for its reward. Pass them again later.")
    if count := int(np.sum(~is_due)):
        notes.append(
            f"{counted(count, 'row')} of the last {_spelled(wait)} must wait. Pass them again with a later log."
        )
    if learned.until is not None and learned.newest is not None:
        if learned.until < learned.newest < times.min():
            notes.append("The rows that had to wait last time are not in this log, and have not been learned.")
        is_old, unknown = old_rows(learned, rounds, is_due & (times <= learned.until))
        if unknown:
            raise ValueError(
                f"about {unknown:,} of the rows that are as old as those which the policy has learned are new to it, "
                "and it cannot tell which. Pass those apart, or leave the old rows out."
            )
        if is_old.any():
            if not (is_due := is_due & ~is_old).any():
                raise ValueError("the policy has already learned it, as far as its rows have waited long enough.")
            notes.append(f"It had learned {counted(int(is_old.sum()), 'row')} of these logs before, and skipped them.")
    if wait and (learned.until is None or times[is_due].max() > learned.until):
        learned = learned._replace(until=float(times[is_due].max()), newest=float(times.max()))
    return is_due, learned, notes


def _end_of_rewards(log: Log, times: np.ndarray, rewarded: np.ndarray) -> float | None:
    """Returns the time of a table's last reward, if the rows since then should have brought many more."""
    if (newest := log.source.options.get("newest_reward")) is None or not (is_paid := np.isfinite(rewarded)).any():
        return None
    is_later = times > (end := max(newest, times[is_paid].max()))
    return end if is_later.sum() * is_paid[~is_later].mean() >= FEWEST_REWARDS else None


def _refuse_pending(rounds: Rounds, ages: np.ndarray, delays: np.ndarray) -> None:
    """A reward that took d could be seen only for the rows that are older than d, and stands for the others' too."""
    worst, delay = 0.0, 0.0
    for arm in np.flatnonzero(np.bincount(rounds.arms[np.isfinite(delays)] + 1) >= FEWEST_REWARDS) - 1:
        rows = (rounds.arms == arm) & np.isfinite(ages)
        own, older = np.sort(delays[rows & np.isfinite(delays)]), np.sort(ages[rows])
        totals = np.cumsum(1 / np.maximum(1 - np.searchsorted(older, own) / len(older), LEAST_SEEN))
        if (pending := 1 - len(own) / totals[-1]) > MOST_PENDING:
            worst, delay = max(worst, pending), max(delay, own[np.searchsorted(totals, 0.85 * totals[-1])])
    if worst:
        raise ValueError(
            f"the rewards' times show that at least {worst:.0%} of an arm's rewards are still to come, and those rows "
            f'would count as failures. Say how long a reward may take, as in `wait="{_spelled(delay)}"` (`--wait`), or '
            "pass `wait=0` to learn from all the rows now."
        )


def _spelled(seconds: float) -> str:
    unit = next(
        (
            unit
            for unit in "dhm"
            if seconds >= _SECONDS[unit] and (seconds >= 3 * _SECONDS[unit] or seconds % _SECONDS[unit] == 0)
        ),
        "s",
    )
    return f"{math.ceil(seconds / _SECONDS[unit])}{unit}"
