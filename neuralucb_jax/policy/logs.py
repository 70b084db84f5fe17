"""Builds a policy from logs, and teaches it more of them, a part at a time."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from neuralucb_jax.offline.warm import warm_start
from neuralucb_jax.policy.agents import agent_for, needs_unit_rewards
from neuralucb_jax.policy.arms import IDENTITY, Arms, Name, names_in_log
from neuralucb_jax.policy.encoder import Encoder, column_for
from neuralucb_jax.policy.fields import Field, Number, Vocabulary
from neuralucb_jax.policy.schema import Wishes, expected_values, field_of_column
from neuralucb_jax.policy.snapshot import UNIT_REWARDS, Snapshot, started, wishes_for, with_arms
from neuralucb_jax.policy.stream import Log
from neuralucb_jax.policy.values import key_of
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.formats import open_table
from neuralucb_jax.tables.logs import Roles, expected_names, find_roles, propensity_hint, read_feedback, refuse_leaks
from neuralucb_jax.tables.words import find_each, fold, spelling


def all_fields(snapshot: Snapshot) -> list[Field]:
    """Lists the fields of the records and of the arms."""
    return [*snapshot.encoder.fields, *(snapshot.arms.encoder.fields if snapshot.arms.encoder else ())]


@contextlib.contextmanager
def first_log(
    logs: Any,
    named: Mapping[str, str | None],
    *,
    drop: Any,
    categorical: Any,
    arm_features: Any,
    missing: Any,
    capacity: Any,
    agent: Any,
    epsilon: float | None,
    seed: int,
    variables: Any = None,
) -> Iterator[tuple[Log, Snapshot, list[str]]]:
    """Opens a new policy's logs. Yields the log, an untrained policy with its fields and arms, and notes on columns."""
    wishes = wishes_for(agent_for(agent, None, epsilon), categorical, capacity, missing, variables)
    with open_table(logs, expected_names(named), is_limited=False) as source:
        left_out = find_each(drop, source.names, "drop")
        present = [name for name in source.names if name not in left_out]
        described = find_each(arm_features, present, "arm_features")
        wishes = wishes._replace(categorical=find_each(categorical, source.names, "categorical"))
        log = Log(source, wishes.missing, wishes.categorical, find_roles(present, named))
        if taken := [name for name in described if name in log.roles]:
            raise ValueError(
                f"column {taken[0]!r} holds the actions, the rewards or the propensities, so it cannot also be under "
                "`arm_features`. Copy the column under another name."
            )
        encoder, arms, notes = _encoders(log, [n for n in present if n not in log.roles], described, wishes)
        names, is_binary = _survey(log, encoder, arms)
        if not 2 <= len(names) <= (limits.MAX_ARMS if arms is None else np.inf):
            raise ValueError(
                f"column {log.roles.action!r} has {len(names):,} distinct values, but a log may have from 2 to "
                f"{limits.MAX_ARMS:,} arms, or more with `arm_features`. Name the column that holds the actions."
            )
        agent = agent_for(agent, None if arms else len(names), epsilon, is_binary)
        snapshot = started(
            agent, encoder, Arms({} if arms else names, encoder=arms), seed, log.roles._asdict(), variables
        )
        yield log, snapshot, notes + propensity_hint(present, log.roles)


@contextlib.contextmanager
def later_log(logs: Any, named: Mapping[str, str | None], snapshot: Snapshot, drop: Any = ()) -> Iterator[Log]:
    """Opens more logs. Unless `named`, a role's column is called as in the first log, or after the role itself."""
    snapshot.check_learns()
    fields = all_fields(snapshot)
    expected = [*expected_names(named), *filter(None, snapshot.roles.values())]
    with open_table(logs, expected, is_limited=False) as source:
        taken = {spelling([field.name], source.names) for field in fields} | {*find_each(drop, source.names, "drop")}
        present = [name for name in source.names if name not in taken]
        earlier = {role: _as_before(role, name, present) for role, name in snapshot.roles.items() if name}
        roles = find_roles(present, earlier | {role: name for role, name in named.items() if name})
        as_text = [field.name for field in fields if isinstance(field, Vocabulary)]
        yield Log(source, snapshot.encoder.missing, as_text, roles, snapshot.arms.names.values())


def _as_before(role: str, name: str, present: list[str]) -> str | None:
    """Returns the name to look for. A column such as "click" or "item_id" must not stand in for an absent one."""
    if role == "propensity":
        return spelling([name], present)
    return spelling([name, role, *["arm"] * (role == "action")], present) or name


def _encoders(log: Log, names: list[str], described: list[str], wishes: Wishes) -> tuple[Encoder, Any, list[str]]:
    """Returns the encoders of the records and of the arms, and a note on the columns that are of no use."""
    sample, (_, propensities) = log.sample, read_feedback(log.sample, log.roles)
    written, codes = played(sample, log.roles)
    actions = np.unique(list(map(key_of, written)), return_inverse=True)[1][codes]
    found = {name: field_of_column(sample, name, wishes) for name in names}
    fields = {name: field for name, field in found.items() if not isinstance(field, str)}
    shared = tuple(field for name, field in fields.items() if name not in described)
    refuse_leaks(sample, {field.name: isinstance(field, Vocabulary) for field in shared}, actions, propensities)
    own = [fields[name] for name in described if name in fields] if described else None
    useless = [f"{name!r} ({reason})" for name, reason in found.items() if isinstance(reason, str)]
    encoders = wishes.encoders(shared, own, expected_values(actions), sample.mark or ".")
    return *encoders, [f"dropped {', '.join(useless)}"] * bool(useless)


def _survey(log: Log, encoder: Encoder, arms: Encoder | None) -> tuple[dict[str, Name], bool]:
    """Checks every row, before any time goes into learning. It returns the arms, and whether all rewards are 0 or 1."""
    names: dict[str, Name] = {}
    is_binary, fields = True, [*encoder.fields, *(arms.fields if arms else ())]
    for columns in log.rounds(fields):
        is_binary &= bool(np.isin(read_feedback(columns, log.roles)[0], (0, 1)).all())
        names = {key_of(name): name for name in reversed(played(columns, log.roles)[0])} | names
        quantities = tuple(field for field in fields if not isinstance(field, Vocabulary))
        dataclasses.replace(encoder, fields=quantities).encode_all(columns, learns=False)
    return _in_order(names), is_binary


def _in_order(names: dict[str, Name]) -> dict[str, Name]:
    return dict(sorted(names.items(), key=lambda pair: _rank(pair[1])))


def _rank(name: Name) -> tuple[bool, Name]:
    return (True, fold(name)) if isinstance(name, str) else (False, name)


def played(columns: Columns, roles: Roles) -> tuple[list[Name], np.ndarray]:
    """Returns the distinct names in the action column, and each row's index into them."""
    cells, codes = columns.distinct(roles.action)
    names, spellings = names_in_log(cells), dict[str, str]()
    for name in names:
        written = fold(str(name)).removesuffix(".0")
        if (other := spellings.setdefault(key_of(name), written)) != written:
            raise ValueError(
                f"column {roles.action!r} has the arms {other!r} and {written!r}, which are equal as numbers. "
                "Write them alike if they are one arm, or else rename one."
            )
    return names, codes


def with_logged_arms(snapshot: Snapshot, columns: Columns, roles: Roles) -> Snapshot:
    """Adds the arms that are new in these rows, and takes each arm's features from its last row."""
    arms, (written, codes) = snapshot.arms, played(columns, roles)
    names = {key: name for name in reversed(written) if (key := key_of(name)) not in arms.dropped}
    if arms.encoder is None:
        new = _in_order({key: name for key, name in names.items() if key not in arms.names})
        if len(arms.names) + len(new) > max(limits.MAX_ARMS, len(arms.names)):
            raise ValueError(
                f"column {roles.action!r} brings over {limits.MAX_ARMS:,} arms. Name the column that holds the actions."
            )
        return with_arms(snapshot, list(new.values()))
    lasts = np.zeros(len(written), int)
    np.maximum.at(lasts, codes, np.arange(len(codes)))
    rows = {key_of(written[index]): lasts[index] for index in np.argsort(lasts)}
    values = {field.name: _values(columns, field) for field in arms.encoder.fields if field.name != IDENTITY}
    features = {name: {field: at(rows[key]) for field, at in values.items()} for key, name in _in_order(names).items()}
    return with_arms(snapshot, features)


def _values(columns: Columns, field: Field) -> Callable[[int], Any]:
    name = column_for(field.name, columns.names)
    if isinstance(field, Vocabulary):
        cells, codes = columns.distinct(name)
        return lambda row: cells[codes[row]]
    return (columns.numbers(name) if isinstance(field, Number) else columns.vectors(name, len(field.fill))).__getitem__


def actions_of(arms: Arms, columns: Columns, roles: Roles) -> np.ndarray:
    """Returns each row's action, or −1 for a dropped arm."""
    names, codes = played(columns, roles)
    return np.array([arms.actions.get(key_of(name), -1) for name in names], np.int32)[codes]


def learned(snapshot: Snapshot, columns: Columns, roles: Roles) -> Snapshot:
    """Returns the policy after it has learned from some rows. Those of dropped arms are only counted."""
    rewards = read_feedback(columns, roles)[0]
    if needs_unit_rewards(snapshot.agent):
        problem = "is not from 0 to 1, as this policy's logistic loss needs"
        columns.refuse(roles.reward, (rewards < 0) | (rewards > 1), problem, UNIT_REWARDS)
    snapshot = with_logged_arms(snapshot, columns, roles)
    arms, actions = snapshot.arms, actions_of(snapshot.arms, columns, roles)
    if not (is_live := actions >= 0).all():
        snapshot = snapshot._replace(num_discarded=snapshot.num_discarded + int(np.sum(~is_live)))
        return learned(snapshot, columns.take(np.flatnonzero(is_live)), roles) if is_live.any() else snapshot
    (encoder, records), features = snapshot.encoder.encode_all(columns, learns=True), None
    if arms.encoder:
        arm_encoder, features = arms.encoder.encode_all(columns, True, {IDENTITY: played(columns, roles)})
        arms, features, actions = dataclasses.replace(arms, encoder=arm_encoder), features[:, None], 0 * actions
    state = warm_start(snapshot.agent, snapshot.state, snapshot.packings.context(records, features), actions, rewards)
    if count := int(state.num_rejected - snapshot.state.num_rejected):
        warnings.warn(f"{count:,} rows hold numbers too large to learn from, and were left out.", stacklevel=2)
    return snapshot._replace(state=state, encoder=encoder, arms=arms)


def learned_all(snapshot: Snapshot, log: Log, progress: Callable[[int], Any] = int) -> Snapshot:
    """Learns from a whole log, and calls `progress` with the number of rows in each part."""
    for columns in log.rounds(all_fields(snapshot)):
        snapshot = learned(snapshot, columns, log.roles)
        progress(len(columns))
    return snapshot
