"""Joins a log with rewards that were logged apart. A request may have several, or none."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from neuralucb_jax._core.settings import check_choice
from neuralucb_jax.logs.roles import LogOptions
from neuralucb_jax.logs.times import find_time, holds_times, in_seconds, read_times
from neuralucb_jax.logs.units import digests_of
from neuralucb_jax.tables.cells import table_of
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.formats import Reading, open_table
from neuralucb_jax.tables.source import Batch, Source
from neuralucb_jax.tables.words import counted, find, spelling

REWARDED = "(rewarded at)"  # the joined column of the Unix time of each request's last reward


def with_rewards(source: Source, options: LogOptions, missing: frozenset[str]) -> Source:
    """Gives each row the reward, any cost and their time, that its key has in `options.rewards`.

    A table of keys alone lists the rounds that paid 1.
    """
    if not options.key:
        raise ValueError("`rewards` needs `key` (`--key`), the column that names a request in both tables.")
    key = find([options.key], source.names, "key")
    keys, columns = _read_rewards(options, missing)
    names = [name for name in source.names if not spelling([name], columns)]
    is_used, is_checked = np.zeros(len(keys), bool), False

    def read() -> Iterator[Batch]:
        nonlocal is_checked
        for batch in source.read():
            if not len(batch.rows):
                continue
            own = _keys(
                Columns(table_of(Batch(batch.data.select([key]), batch.rows), [key], missing), source, missing), key
            )
            places = np.minimum(np.searchsorted(keys, own), len(keys) - 1)
            is_used[places[is_found := keys[places] == own]] = True
            joined = (
                pa.array(values[places], mask=~is_found | np.isnan(values[places])) for values in columns.values()
            )
            yield Batch(pa.table([*batch.data.select(names).columns, *joined], [*names, *columns]), batch.rows)
        if not is_used.any():
            raise ValueError(f"none of its values under {key!r} is among the rewards'. Are they of the same days?")
        if not is_checked and not is_used.all():
            source.notes.append(f"{counted(int(np.sum(~is_used)), 'reward')} matched no row")
        is_checked = True

    newest = {"newest_reward": np.nanmax(columns[REWARDED])} if REWARDED in columns else {}
    return dataclasses.replace(source, names=[*names, *columns], read=read, options=source.options | newest)


def _read_rewards(options: LogOptions, missing: frozenset[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the sorted digests of the keys, and the columns in that order."""
    if options.combine is not None:
        check_choice("combine", options.combine, ("sum", "last", "max"))
    with open_table(options.rewards, Reading([options.key or ""], encoding=options.encoding)) as source:
        key, wanted = find([options.key or ""], source.names, "key"), options.names_for("reward")
        first = Columns(table_of(next(source.pieces()), [key], missing), source, missing)
        others, reward = [name for name in source.names if name != key], spelling(wanted, source.names)
        if reward is None and any(first.kind(name) == "number" and not holds_times(first, name) for name in others):
            find(wanted, source.names, "reward")  # that column may be meant as the reward
        names, parts = [name for name in (reward, options.cost and spelling([options.cost], source.names)) if name], []
        time = find_time(first, [name for name in others if name not in names])
        for batch in source.pieces(names=[key, *names, *([time.name] if time else [])]):
            part = Columns(table_of(batch, [key], missing), source, missing)
            times = in_seconds(read_times(part, time), time) if time else np.zeros(len(part))
            parts.append([_keys(part, key), times, *(part.numbers(name, "Write it as one.") for name in names)])
        keys, times, *values = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((times, keys))
        distinct, places = np.unique(keys[order], return_inverse=True)
        columns = {
            name: _combined(name, x[order], places, options.combine) for name, x in zip(names, values, strict=True)
        }
    if not reward:
        columns = {
            wanted[0]: np.bincount(places) * 1.0 if options.combine == "sum" else np.ones(len(distinct))
        } | columns
    if times.min() < times.max():  # one time for all is that of the export
        columns[REWARDED] = _combined(REWARDED, np.where(times > -np.inf, times, np.nan)[order], places, "last")
    return distinct, columns


def _combined(name: str, values: np.ndarray, places: np.ndarray, combine: str | None) -> np.ndarray:
    """Makes one of each request's values, which are in order. NaN stands for none."""
    sums, lasts, greatest = np.full((3, places.max() + 1), np.nan)
    values, places = values[~np.isnan(values)], places[~np.isnan(values)]
    sums[places], lasts[places] = np.bincount(places, values)[places], values
    np.fmax.at(greatest, places, values)
    if combine is None and (count := int(np.sum((sums != lasts) & ~np.isnan(sums) | (greatest > lasts)))):
        raise ValueError(
            f"column {name!r} has several values for {counted(count, 'request')}. Say whether their sum, the last or "
            'the greatest counts, with `combine="sum"`, "last" or "max" (`--combine`).'
        )
    return {"sum": sums, "max": greatest}.get(combine or "last", lasts)


def _keys(columns: Columns, name: str) -> np.ndarray:
    columns.refuse(name, columns.gaps(name), "is a missing key", "Fill it in, or delete the row.")
    return digests_of(columns, name)
