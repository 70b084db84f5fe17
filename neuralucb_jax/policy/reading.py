"""Encodes a whole log under a policy's fields, and gives the policy the log's arms and categories."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from neuralucb_jax.logs.arms import Name, in_order, played
from neuralucb_jax.logs.encoder import IDENTITY, column_for
from neuralucb_jax.logs.fields import Field, Number, Vector
from neuralucb_jax.logs.offers import pairs_in
from neuralucb_jax.logs.rounds import Rounds, numbered_offers, on_disk
from neuralucb_jax.logs.stream import Log
from neuralucb_jax.logs.times import in_seconds, read_times
from neuralucb_jax.logs.units import digests_of
from neuralucb_jax.logs.values import as_scalar, digest_of, key_of
from neuralucb_jax.policy.agents import needs_unit_rewards
from neuralucb_jax.policy.snapshot import Snapshot, with_arms
from neuralucb_jax.policy.updating import UNIT_REWARDS
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.source import ROWS_IN_FILE
from neuralucb_jax.tables.words import SAMPLING_WEIGHT

MOST_LABELS = 20  # of a category's values, that a report may name


def encoded(snapshot: Snapshot, log: Log, learns: bool = True) -> tuple[Snapshot, Rounds]:
    """Reads a whole log. If it `learns`, the policy gains its arms and its categories, but not yet its rewards."""
    newest: dict[str, float] = {}
    offered: dict[frozenset[str], int] = {}
    counts = np.zeros(len(log.source.files) or 1, int)

    is_described, num_pairs = bool(log.describes and snapshot.arms.encoder), 0
    if is_described and snapshot.has_budget and learns:
        raise ValueError(
            "a budget needs arms whose features are the same in every request. Put the others in the record."
        )

    def parts() -> Iterator[tuple[Any, ...]]:
        nonlocal snapshot, num_pairs
        for columns in log.rounds(snapshot.encoder.fields if is_described else snapshot.all_fields):
            feedback, times = log.feedback(columns), log.time and read_times(columns, log.time)
            names, codes = played(columns, log.roles.action)
            counts[:] += np.bincount(columns.table.rows // ROWS_IN_FILE, minlength=len(counts))
            log.seen.update(map(key_of, names))
            if learns:
                _check_range(snapshot, columns, log.roles.reward, feedback.rewards)
            if is_described:
                snapshot, features, offers, pairs = _described_arms(snapshot, columns, log, learns)
                offers[:, 0], num_pairs = offers[:, 0] + num_pairs, num_pairs + len(pairs[0])
            else:
                offers, pairs = (
                    log.roles.available and numbered_offers(columns, log.roles, names, codes, offered),
                    (None, None),
                )
                snapshot = _with_logged_arms(snapshot, columns, log.roles.action, times, newest) if learns else snapshot
            arms = snapshot.arms
            places = np.array([arms.actions.get(key_of(name), -1) for name in names], np.int32)[codes]
            encoder, records = snapshot.encoder.encode_all(columns, learns & (places >= 0))
            snapshot = snapshot._replace(encoder=encoder)
            if not is_described:
                snapshot, features = _encoded_arms(snapshot, columns, names, codes, learns & (places >= 0))
            yield (
                *(records, features, places, _digests(names).astype(np.uint32)[codes], times, offers, *feedback),
                *(name and digests_of(columns, name) for name in (log.key, log.id, log.unit)),
                log.rewarded and in_seconds(read_times(columns, log.rewarded), log.rewarded),
                *pairs,
            )

    *arrays, keys, features = on_disk(parts())
    files = dict(zip(log.source.files, counts.tolist(), strict=False))
    pairs = (keys, features) if is_described else None
    return snapshot, Rounds(*arrays)._replace(
        offered=list(offered),
        files=files,
        pairs=pairs,
        labels=_labels(snapshot, log),
        is_sampled=log.roles.weight == SAMPLING_WEIGHT,
    )


def _digests(names: list[Name]) -> np.ndarray:
    return np.array([digest_of(key_of(name)) for name in names], np.uint64)


def _labels(snapshot: Snapshot, log: Log) -> dict[str, dict[int, str]]:
    """Names each category's commonest values, of which the policy keeps only hashes."""
    sample, labels = log.sample.take(np.arange(0, len(log.sample), len(log.sample) // limits.JUDGED_ROWS + 1)), {}
    for field in snapshot.encoder.vocabularies:
        cells, codes = sample.distinct(column_for(field.name, sample.names))
        common = [as_scalar(cells[code]) for code in np.argsort(-np.bincount(codes))[:MOST_LABELS]]
        rows = {field.row_of(field.key(cell, snapshot.encoder.missing)): cell for cell in reversed(common)}
        labels[field.name] = {
            row: "missing" if cell is None else repr(cell) for row, cell in rows.items() if row <= field.size
        }
    return labels


def _check_range(snapshot: Snapshot, columns: Columns, name: str, rewards: np.ndarray) -> None:
    if needs_unit_rewards(snapshot.agent):
        low, high = sorted(snapshot.turned(np.array([0, 1])))
        problem = f"is not from {low:g} to {high:g}, as this policy's logistic loss needs"
        columns.refuse(name, (rewards < low) | (rewards > high), problem, UNIT_REWARDS)


def _encoded_arms(
    snapshot: Snapshot, columns: Columns, names: list[Name], codes: np.ndarray, learns: Any
) -> tuple[Snapshot, Any]:
    if not snapshot.arms.encoder:
        return snapshot, None
    encoder, features = snapshot.arms.encoder.encode_all(columns, learns, {IDENTITY: (names, codes)})
    return snapshot._replace(arms=dataclasses.replace(snapshot.arms, encoder=encoder)), features


def _described_arms(snapshot: Snapshot, columns: Columns, log: Log, learns: bool) -> tuple[Snapshot, Any, Any, Any]:
    """Reads each row's own offer. Returns the played arms' features, and `Rounds.offers` and `Rounds.pairs`."""
    (names, codes), arms, column = played(columns, log.roles.action), snapshot.arms, log.roles.available or ""
    pairs = pairs_in(columns, column, arms)
    keys, starts = _digests(pairs.names)[pairs.codes], np.cumsum(pairs.counts) - pairs.counts
    is_played = keys == np.repeat(_digests(names)[codes], pairs.counts)
    columns.refuse(
        column, np.add.reduceat(is_played, starts) == 0, "lacks the arm that was played", "Write both names alike."
    )
    if learns and arms.encoder:  # a request's features are its user's, so the policy keeps none for a new arm
        new = in_order(
            {key: name for name in names if (key := key_of(name)) not in arms.names and key not in arms.dropped}
        )
        snapshot = with_arms(snapshot, dict.fromkeys(new.values(), dict.fromkeys(f.name for f in arms.encoder.fields)))
    snapshot, features = _encoded_arms(snapshot, pairs.features, pairs.names, pairs.codes, learns & is_played)
    offers = np.c_[starts, pairs.counts, np.flatnonzero(is_played) - starts]
    return snapshot, features[is_played], offers, (keys, features)


def _with_logged_arms(
    snapshot: Snapshot, columns: Columns, action: str, times: Any, newest: dict[str, float]
) -> Snapshot:
    """Adds the arms that are new in these rows. Each takes its features from its newest row, whose time is noted."""
    arms, (written, codes) = snapshot.arms, played(columns, action)
    names: Mapping[str, Name] = {key: name for name in reversed(written) if (key := key_of(name)) not in arms.dropped}
    if arms.encoder is None:
        new = in_order({key: name for key, name in names.items() if key not in arms.names})
        if len(arms.names) + len(new) > max(limits.MAX_ARMS, len(arms.names)):
            raise ValueError(
                f"column {action!r} brings over {limits.MAX_ARMS:,} arms. Name the column that holds the actions."
            )
        return with_arms(snapshot, list(new.values()))
    times = columns.table.rows if times is None else times
    order, lasts = np.argsort(times, kind="stable"), np.zeros(len(written), int)
    np.maximum.at(lasts, codes[order], np.arange(len(codes)))
    rows = {key_of(written[index]): order[lasts[index]] for index in np.argsort(lasts)}
    names = {key: name for key, name in in_order(names).items() if times[rows[key]] >= newest.get(key, -np.inf)}
    newest |= {key: times[rows[key]] for key in names}
    values = {field.name: _values(columns, field) for field in arms.encoder.fields if field.name != IDENTITY}
    return with_arms(snapshot, {name: {f: at(rows[key]) for f, at in values.items()} for key, name in names.items()})


def _values(columns: Columns, field: Field) -> Callable[[int], Any]:
    name = column_for(field.name, columns.names)
    if isinstance(field, Number | Vector):
        return (
            columns.numbers(name) if isinstance(field, Number) else columns.vectors(name, len(field.fill))
        ).__getitem__
    cells, codes = columns.lists(name)
    return lambda row: cells[codes[row]]
