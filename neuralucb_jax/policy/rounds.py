"""A whole log as arrays, from which a policy can learn in any order."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.policy.agents import needs_unit_rewards
from neuralucb_jax.policy.arms import Name, in_order, offers_in, played
from neuralucb_jax.policy.snapshot import Snapshot, with_arms
from neuralucb_jax.policy.stream import Log
from neuralucb_jax.policy.updating import UNIT_REWARDS
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.encoder import IDENTITY, column_for
from neuralucb_jax.tables.fields import Field, Number, Vector
from neuralucb_jax.tables.source import ROWS_IN_FILE
from neuralucb_jax.tables.times import read_times
from neuralucb_jax.tables.values import digest_of, key_of


class Rounds(NamedTuple):
    """The rows of a log, in the file's order. What the log has no column for is None."""

    records: np.ndarray  # [rows, ...], packed
    features: Any  # [rows, ...], the played arm's
    arms: np.ndarray  # the played arm's place among the policy's, or −1 if it has no such arm
    names: np.ndarray  # the digest of its name
    times: Any
    offers: Any  # each row's index into `offered`
    rewards: np.ndarray  # or losses, as they were logged
    propensities: Any
    weights: Any
    costs: Any
    offered: Any = None  # the distinct sets of the keys on offer. An empty one stands for all
    files: Any = None  # the number of rows in each file, by its name, if there are several

    def feedback(self, snapshot: Snapshot, rows: Any, played_in: Any = None) -> tuple[Any, np.ndarray]:
        """Returns the contexts and the actions of some rows. The arms may be those `played_in` other rows."""
        played_in = rows if played_in is None else played_in
        if self.features is None:
            return snapshot.packings.context(self.records[rows], None), self.arms[played_in]
        context = snapshot.packings.context(self.records[rows], self.features[played_in][:, None])
        return context, 0 * self.arms[played_in]

    def masks(self, snapshot: Snapshot, rows: Any) -> np.ndarray:
        """Returns [rows, arms], True where an arm of the policy's was on offer."""
        if self.offers is None:
            return np.ones((len(self.arms[rows]), len(snapshot.arms.names)), bool)
        distinct, codes = np.unique(self.offers[rows], return_inverse=True)
        return snapshot.arms.masks([self.offered[code] for code in distinct])[codes]


def encoded(snapshot: Snapshot, log: Log, learns: bool = True) -> tuple[Snapshot, Rounds]:
    """Reads a whole log. If it `learns`, the policy gains its arms and its categories, but not yet its rewards."""
    newest: dict[str, float] = {}
    offered: dict[frozenset[str], int] = {}
    counts = np.zeros(len(log.source.files) or 1, int)

    def parts() -> Iterator[tuple[Any, ...]]:
        nonlocal snapshot
        for columns in log.rounds(snapshot.all_fields):
            feedback, times = log.feedback(columns), log.time and read_times(columns, log.time)
            names, codes = played(columns, log.roles.action)
            counts[:] += np.bincount(columns.table.rows // ROWS_IN_FILE, minlength=len(counts))
            log.seen.update(map(key_of, names))
            offers = log.roles.available and _offers(columns, log.roles, names, codes, offered)
            if learns:
                _check_range(snapshot, columns, log.roles.reward, feedback.rewards)
                snapshot = _with_logged_arms(snapshot, columns, log.roles.action, times, newest)
            snapshot, *part = _encoded_part(snapshot, columns, names, codes, learns)
            yield (
                *part,
                np.array([digest_of(key_of(name)) for name in names], np.uint64).astype(np.uint32)[codes],
                times,
                offers,
                *feedback,
            )

    rounds = Rounds(*_on_disk(parts()))
    rounds = rounds._replace(offered=list(offered), files=dict(zip(log.source.files, counts.tolist(), strict=False)))
    return snapshot._replace(num_discarded=snapshot.num_discarded + learns * int(np.sum(rounds.arms < 0))), rounds


def _on_disk(parts: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Joins each array's parts in a file that has no name, so that not even a killed process leaves it behind."""
    files: dict[int, Any] = {}
    for part in parts:
        for index, array in enumerate(part):
            if array is not None:
                files[index] = files.get(index) or tempfile.TemporaryFile()  # noqa: SIM115
                files[index].write(np.ascontiguousarray(array).data)
    joined = list(part)
    for index, file in files.items():
        with file:
            file.flush()
            joined[index] = np.asarray(np.memmap(file, part[index].dtype, "r")).reshape(-1, *part[index].shape[1:])
    return joined


def _check_range(snapshot: Snapshot, columns: Columns, name: str, rewards: np.ndarray) -> None:
    if needs_unit_rewards(snapshot.agent):
        low, high = sorted(snapshot.turned(np.array([0, 1])))
        problem = f"is not from {low:g} to {high:g}, as this policy's logistic loss needs"
        columns.refuse(name, (rewards < low) | (rewards > high), problem, UNIT_REWARDS)


def _offers(columns: Columns, roles: Any, names: list[Name], codes: np.ndarray, known: dict[Any, int]) -> np.ndarray:
    """Numbers the sets of arms on offer, and refuses a row that played another arm."""
    sets, own = offers_in(columns, roles.available, names)
    pairs, places = np.unique(own * len(names) + codes, return_inverse=True)
    lacks = np.array(
        [bool(keys := sets[pair // len(names)]) and key_of(names[pair % len(names)]) not in keys for pair in pairs]
    )
    columns.refuse(roles.available, lacks[places], "lacks the arm that was played", "Write both names alike.")
    return np.array([known.setdefault(keys, len(known)) for keys in sets], np.int32)[own]


def _encoded_part(
    snapshot: Snapshot, columns: Columns, names: list[Name], codes: np.ndarray, learns: bool
) -> tuple[Snapshot, Any, Any, Any]:
    arms, features = snapshot.arms, None
    places = np.array([arms.actions.get(key_of(name), -1) for name in names], np.int32)[codes]
    encoder, records = snapshot.encoder.encode_all(columns, learns & (places >= 0))
    if arms.encoder:
        arm_encoder, features = arms.encoder.encode_all(columns, learns & (places >= 0), {IDENTITY: (names, codes)})
        arms = dataclasses.replace(arms, encoder=arm_encoder)
    return snapshot._replace(encoder=encoder, arms=arms), records, features, places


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
