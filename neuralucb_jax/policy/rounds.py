"""A whole log as arrays, from which a policy can learn in any order."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax.policy.agents import needs_unit_rewards
from neuralucb_jax.policy.arms import IDENTITY, Name, in_order, played
from neuralucb_jax.policy.encoder import column_for
from neuralucb_jax.policy.fields import Field, Number, Vocabulary
from neuralucb_jax.policy.snapshot import UNIT_REWARDS, Snapshot, with_arms
from neuralucb_jax.policy.stream import Log
from neuralucb_jax.policy.values import key_of
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.logs import read_feedback
from neuralucb_jax.tables.times import read_times


class Rounds(NamedTuple):
    """The rows of a log, in the file's order."""

    records: np.ndarray  # [rows, ...], packed
    features: Any  # [rows, ...], the played arm's, or None
    arms: np.ndarray  # the played arm's place among the policy's, or −1 for a dropped one
    rewards: np.ndarray
    propensities: Any
    times: Any

    def feedback(self, snapshot: Snapshot, rows: Any, played_in: Any = None) -> tuple[Any, np.ndarray]:
        """Returns the contexts and the actions of some rows. The arms may be those `played_in` other rows."""
        played_in = rows if played_in is None else played_in
        if self.features is None:
            return snapshot.packings.context(self.records[rows], None), self.arms[played_in]
        context = snapshot.packings.context(self.records[rows], self.features[played_in][:, None])
        return context, 0 * self.arms[played_in]


def encoded(snapshot: Snapshot, log: Log) -> tuple[Snapshot, Rounds]:
    """Reads a whole log. The policy gains its arms and its categories, and has yet to learn from its rewards."""
    newest: dict[str, float] = {}

    def parts() -> Iterator[Rounds]:
        nonlocal snapshot
        for columns in log.rounds(snapshot.all_fields):
            snapshot, part = _encoded_part(snapshot, columns, log, newest)
            yield part

    rounds = Rounds(*_on_disk(parts()))
    return snapshot._replace(num_discarded=snapshot.num_discarded + int(np.sum(rounds.arms < 0))), rounds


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


def _encoded_part(snapshot: Snapshot, columns: Columns, log: Log, newest: dict[str, float]) -> tuple[Snapshot, Rounds]:
    rewards, propensities = read_feedback(columns, log.roles)
    if needs_unit_rewards(snapshot.agent):
        problem = "is not from 0 to 1, as this policy's logistic loss needs"
        columns.refuse(log.roles.reward, (rewards < 0) | (rewards > 1), problem, UNIT_REWARDS)
    times, (names, codes) = log.time and read_times(columns, log.time), played(columns, log.roles.action)
    snapshot = _with_logged_arms(snapshot, columns, log.roles.action, times, newest)
    arms, features = snapshot.arms, None
    log.seen.update(map(key_of, names))
    places = np.array([arms.actions.get(key_of(name), -1) for name in names], np.int32)[codes]
    encoder, records = snapshot.encoder.encode_all(columns, learns=places >= 0)
    if arms.encoder:
        arm_encoder, features = arms.encoder.encode_all(columns, places >= 0, {IDENTITY: (names, codes)})
        arms = dataclasses.replace(arms, encoder=arm_encoder)
    return snapshot._replace(encoder=encoder, arms=arms), Rounds(
        records, features, places, rewards, propensities, times
    )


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
    if isinstance(field, Vocabulary):
        cells, codes = columns.distinct(name)
        return lambda row: cells[codes[row]]
    return (columns.numbers(name) if isinstance(field, Number) else columns.vectors(name, len(field.fill))).__getitem__
