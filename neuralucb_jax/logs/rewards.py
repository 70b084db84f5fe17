"""Joins a log with rewards that were logged apart. Each may have come twice, or never."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from neuralucb_jax.logs.roles import LogOptions
from neuralucb_jax.logs.times import holds_times
from neuralucb_jax.logs.values import as_scalar, digest_of
from neuralucb_jax.tables.cells import table_of
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.formats import Reading, open_table
from neuralucb_jax.tables.source import Batch, Source
from neuralucb_jax.tables.words import counted, find, spelling


def with_rewards(source: Source, options: LogOptions, missing: frozenset[str]) -> Source:
    """Gives each row the last reward, and any cost, that its key has in `options.rewards`.

    A table of keys alone lists the rounds that paid 1.
    """
    if not options.key:
        raise ValueError("`rewards` needs `key` (`--key`), the column that names a request in both tables.")
    key = find([options.key], source.names, "key")
    keys, columns, notes = _read_rewards(options, missing)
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

    source.notes.extend(notes)
    return dataclasses.replace(source, names=[*names, *columns], read=read)


def _read_rewards(options: LogOptions, missing: frozenset[str]) -> tuple[np.ndarray, dict[str, np.ndarray], list[str]]:
    """Returns the sorted digests of the keys, the columns in that order, and notes."""
    with open_table(options.rewards, Reading([options.key or ""], encoding=options.encoding)) as source:
        key, wanted = find([options.key or ""], source.names, "key"), options.names_for("reward")
        reward = spelling(wanted, source.names)
        if reward is None and _has_numbers(source, key, missing):
            find(wanted, source.names, "reward")
        names, parts = [name for name in (reward, options.cost and spelling([options.cost], source.names)) if name], []
        for batch in source.pieces(names=[key, *names]):
            part = Columns(table_of(batch, [key], missing), source, missing)
            parts.append([_keys(part, key), *(part.numbers(name, "Write it as one.") for name in names)])
    keys, *values = map(np.concatenate, zip(*parts, strict=True))
    columns = ({} if reward else {wanted[0]: np.ones(len(keys))}) | dict(zip(names, values, strict=True))
    distinct, places = np.unique(keys, return_inverse=True)
    lasts, notes = {name: np.full(len(distinct), np.nan) for name in columns}, []
    for name, column in columns.items():
        is_filled = ~np.isnan(column)
        lasts[name][places[is_filled]] = column[is_filled]  # the last one stays
        if count := int(np.sum(is_filled & (lasts[name][places] != column))):
            notes.append(f"{counted(count, 'value')} under {name!r} gave way to a later one for the same request")
    return distinct, lasts, notes


def _has_numbers(source: Source, key: str, missing: frozenset[str]) -> bool:
    """Says whether another column holds numbers that are no times, and so may be meant as the reward."""
    first = Columns(table_of(next(source.pieces()), [key], missing), source, missing)
    return any(name != key and first.kind(name) == "number" and not holds_times(first, name) for name in source.names)


def _keys(columns: Columns, name: str) -> np.ndarray:
    columns.refuse(name, columns.gaps(name), "is a missing key", "Fill it in, or delete the row.")
    cells, codes = columns.distinct(name)
    texts = (str(as_scalar(cell)).strip() for cell in cells)
    # Ids such as YouTube's differ by case alone. A whole number may have been written as 17.0.
    return np.array([digest_of(text.removesuffix(".0")) for text in texts], np.uint64)[codes]
