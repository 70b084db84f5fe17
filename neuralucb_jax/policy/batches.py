"""Chooses for a table of independent requests, for `select_batch` and for the command's `choose`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.logs.arms import OFFERED, names_in_log
from neuralucb_jax.logs.encoder import IDENTITY, Encoder, as_mapping, column_for
from neuralucb_jax.logs.fields import Number, Vector
from neuralucb_jax.logs.offers import Requests, describes, offers_in, pairs_in, slots_of
from neuralucb_jax.logs.stream import Stream, with_fields
from neuralucb_jax.logs.values import key_of
from neuralucb_jax.policy.choosing import Choice, check_own_arms, choose_all, offered_in
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.formats import Reading, open_table
from neuralucb_jax.tables.source import Source
from neuralucb_jax.tables.words import counted, find, spelling


class Batch(NamedTuple):
    """A part of a table of requests."""

    columns: Columns
    requests: Requests
    names: np.ndarray  # [rows, slots], of the arms
    features: Callable[[np.ndarray], list[Any]]  # returns those of the arm in one slot of each row

    def chosen(self, slots: np.ndarray) -> list[Any]:
        """Returns the name of the arm in one slot of each row."""
        return self.names[np.arange(len(slots)), slots].tolist()


@contextlib.contextmanager
def batches_in(
    table: Any, snapshot: Snapshot, available: str | None = None, encoding: str | None = None, least: int = 1
) -> Iterator[tuple[Source, Iterator[Batch]]]:
    """Opens a table of requests, each of which must offer the `least` arms. The source's notes say what is odd."""
    encoder, usual = snapshot.encoder, available or snapshot.roles.get("available")
    names = [field.name for field in encoder.fields]
    reading = Reading(names, keeps_gaps=True, encoding=encoding, whole=[usual] if usual else [], **snapshot.reading)
    with open_table(table, reading) as source:
        source, usual = with_fields(source, encoder.fields), available or source.options.get("available") or usual
        offers = (
            find([available], source.names, "option `available`")
            if available
            else spelling([usual or ""], source.names)
        )
        if usual and not offers:
            source.notes.append(f"there is no column {usual!r}, so every arm is on offer")
        as_text = [field.name for field in encoder.fields if not isinstance(field, Number | Vector)]
        parts = Stream(source, encoder.missing, [*as_text, offers]).parts(encoder.fields, [offers])
        yield source, (_batch(snapshot, columns, offers, least, source.notes) for columns in parts)


def choices_for(snapshot: Snapshot, count: Callable[[int], int], records: Any) -> list[Choice]:
    """Does `select` for each row. `count` reserves serial numbers, once all the rows have been checked."""
    if isinstance(records, Mapping) and not all(isinstance(x, list) or np.ndim(x) for x in records.values()):
        raise ValueError("records must be a data frame or a list of dicts. For one record, use `select`.")
    if isinstance(records, Sequence | Iterator) and not isinstance(records, str):
        records = _as_columns(snapshot, [as_mapping(record, "Each record") for record in records])
    if hasattr(records, "__len__") and not len(
        next(iter(records.values()), ()) if isinstance(records, dict) else records
    ):
        return []
    with batches_in(records, snapshot) as (_, parts):
        batches = list(parts)
    first, choices = count(sum(len(batch.columns) for batch in batches)), list[Choice]()
    for batch in batches:
        slots, propensities = choose_all(snapshot, first + len(choices), batch.requests)
        cleaned = _cleaned(snapshot.encoder, batch.columns)
        if snapshot.costs:  # what a budget allows depends on the arms on offer
            for row in np.flatnonzero(~batch.requests.masks.all(axis=1) | (batch.requests.places is not None)):
                cleaned[row][OFFERED] = list(map(key_of, batch.names[row][batch.requests.masks[row]]))
        choices += map(Choice, batch.chosen(slots), propensities.tolist(), cleaned, batch.features(slots))
    return choices


def _as_columns(snapshot: Snapshot, records: list[Mapping[Any, Any]]) -> dict[str, list[Any]]:
    """Keeps only what the policy reads. As in `select`, an absent key is an error."""
    columns = {"(row)": [0] * len(records)}
    for name in (field.name for field in snapshot.encoder.fields):
        each = enumerate(records, 1)
        columns[name] = [x[name] if name in x else snapshot.encoder.clean(x, f"Record {row}")[name] for row, x in each]
    if offers := snapshot.roles.get("available"):
        columns[offers] = [record[offers] if offers in record else offered_in(record, offers) for record in records]
    return columns


def _batch(snapshot: Snapshot, columns: Columns, offers: str | None, least: int, notes: list[str]) -> Batch:
    arms, records = snapshot.arms, snapshot.encoder.encode_all(columns, learns=False)[1]
    if arms.encoder and offers and describes(columns, offers):
        pairs, encoder = pairs_in(columns, offers, arms, is_log=False), arms.encoder
        keys, (slots, masks) = (
            list(map(key_of, pairs.names)),
            slots_of(np.cumsum(pairs.counts) - pairs.counts, pairs.counts),
        )
        check_own_arms(snapshot, dict(zip(keys, pairs.names, strict=True)))
        packed, codes = (
            encoder.encode_all(pairs.features, False, {IDENTITY: (pairs.names, pairs.codes)})[1],
            pairs.codes[slots],
        )
        masks &= np.array([key not in arms.dropped for key in keys])[codes]
        requests = Requests(records, masks, packed[slots], np.array([arms.actions.get(key, -1) for key in keys])[codes])

        def features(chosen: np.ndarray) -> list[Any]:
            return _cleaned(encoder, pairs.features.take(slots[np.arange(len(chosen)), chosen]))

        # The keys of a JSON object are text, so a new arm among arms that are numbers is read as a number.
        new = pairs.names if str in map(type, arms.names.values()) else [names_in_log([x])[0] for x in pairs.names]
        names = np.array(list(map(arms.names.get, keys, new)), object)[codes]
    else:
        sets, codes = offers_in(columns, offers, arms.names.values()) if offers else ([()], np.zeros(len(columns), int))
        if unknown := set().union(*sets) - arms.names.keys() - arms.dropped:
            notes.append(
                f"the policy has never seen {counted(len(unknown), 'arm')} under {offers!r}, which it cannot choose"
            )
        requests = Requests(records, arms.masks(sets)[codes])
        names = np.broadcast_to(np.array(list(arms.names.values()), object), requests.masks.shape)

        def features(chosen: np.ndarray) -> list[Any]:
            return [dict(arms.features[arms.keys[slot]]) for slot in chosen] if arms.encoder else [None] * len(chosen)

    if offers:
        is_short = requests.masks.sum(axis=1) < least
        columns.refuse(offers, is_short, "has too few of the policy's arms", "Write their names as it does.")
    return Batch(columns, requests, names, features)


def _cleaned(encoder: Encoder, columns: Columns) -> list[dict[str, Any]]:
    """Does `Encoder.clean` for each row."""
    found: dict[str, list[Any]] = {}
    for field in (field for field in encoder.fields if field.name != IDENTITY):
        name = column_for(field.name, columns.names)
        if isinstance(field, Number | Vector):
            numbers = columns.numbers(name) if isinstance(field, Number) else columns.vectors(name, len(field.fill))
            found[field.name] = np.where(np.isnan(numbers), None, numbers).tolist()  # type: ignore[call-overload]
        else:
            cells, codes = columns.lists(name)
            values = [field.clean(cell, encoder.missing, encoder.mark) for cell in cells]
            found[field.name] = [values[code] for code in codes.tolist()]
    return [dict(zip(found, row)) for row in zip(*found.values())] if found else [{} for _ in range(len(columns))]  # noqa: B905
