"""Opens a policy's logs: the first, which decides its fields and its arms, and later ones."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from neuralucb_jax.policy.agents import agent_for, is_factory
from neuralucb_jax.policy.arms import Arms, Name, in_order, played
from neuralucb_jax.policy.encoder import Encoder
from neuralucb_jax.policy.fields import Vocabulary
from neuralucb_jax.policy.schema import Wishes, expected_values, field_of_column
from neuralucb_jax.policy.snapshot import Snapshot, started, wishes_for
from neuralucb_jax.policy.stream import Log
from neuralucb_jax.policy.values import key_of
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.formats import open_table
from neuralucb_jax.tables.leaks import refuse_leaks, refuse_varying
from neuralucb_jax.tables.logs import expected_names, find_roles, propensity_hint, read_feedback
from neuralucb_jax.tables.times import read_times
from neuralucb_jax.tables.words import find_each, spelling


@contextlib.contextmanager
def first_log(
    logs: Any,
    named: Mapping[str, str | None],
    *,
    drop: Any,
    keep: Any,
    categorical: Any,
    arm_features: Any,
    missing: Any,
    capacity: Any,
    agent: Any,
    epsilon: float | None,
    seed: int | None,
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
        log.find_time(named.get("time"), [n for n in source.names if n not in (*log.roles, *wishes.categorical)])
        present = [name for name in present if not (log.time and name == log.time.name)]
        if taken := [name for name in described if name in log.roles]:
            raise ValueError(
                f"column {taken[0]!r} holds the actions, the rewards or the propensities, so it cannot also be under "
                "`arm_features`. Copy the column under another name."
            )
        kept = find_each(keep, source.names, "keep")
        encoder, arms, notes = _encoders(log, [n for n in present if n not in log.roles], described, kept, wishes)
        names, is_binary = _survey(log, encoder, arms)
        if not 2 <= len(names) <= (limits.MAX_ARMS if arms is None else np.inf):
            raise ValueError(
                f"column {log.roles.action!r} has {len(names):,} distinct values, but a log may have from 2 to "
                f"{limits.MAX_ARMS:,} arms, or more with `arm_features`. Name the column that holds the actions."
            )
        built = agent_for(agent, None if arms else len(names), epsilon, is_binary)
        roles = log.roles._asdict() | {"time": log.time and log.time.name}
        snapshot = started(built, encoder, Arms({} if arms else names, encoder=arms), seed, roles, variables)
        yield log, snapshot.choosing_its_discount(is_factory(agent)), notes + propensity_hint(present, log.roles)


@contextlib.contextmanager
def later_log(logs: Any, named: Mapping[str, str | None], snapshot: Snapshot, drop: Any = ()) -> Iterator[Log]:
    """Opens more logs. Unless `named`, a role's column is called as in the first log, or after the role itself."""
    snapshot.check_learns()
    fields = snapshot.all_fields
    expected = [*expected_names(named), *filter(None, snapshot.roles.values())]
    with open_table(logs, expected, is_limited=False) as source:
        taken = {spelling([field.name], source.names) for field in fields} | {*find_each(drop, source.names, "drop")}
        present = [name for name in source.names if name not in taken]
        earlier = {role: _as_before(role, name, present) for role, name in snapshot.roles.items() if name}
        roles = find_roles(present, earlier | {role: name for role, name in named.items() if name})
        as_text = [field.name for field in fields if isinstance(field, Vocabulary)]
        log = Log(source, snapshot.encoder.missing, as_text, roles, snapshot.arms.names.values())
        log.find_time(named.get("time") or earlier.get("time"), [name for name in present if name not in roles])
        yield log


def _as_before(role: str, name: str, present: list[str]) -> str | None:
    """Returns the name to look for. A column such as "click" or "item_id" must not stand in for an absent one."""
    if role in ("propensity", "time"):
        return spelling([name], present)
    return spelling([name, role, *["arm"] * (role == "action")], present) or name


def _encoders(
    log: Log, names: list[str], described: list[str], kept: list[str], wishes: Wishes
) -> tuple[Encoder, Any, list[str]]:
    """Returns the encoders of the records and of the arms, and a note on the columns that are of no use."""
    sample, (rewards, propensities) = log.sample, read_feedback(log.sample, log.roles)
    written, codes = played(sample, log.roles.action)
    actions = np.unique(list(map(key_of, written)), return_inverse=True)[1][codes]
    found = {name: field_of_column(sample, name, wishes) for name in names}
    fields = {name: field for name, field in found.items() if not isinstance(field, str)}
    shared = tuple(field for name, field in fields.items() if name not in described)
    refuse_leaks(
        sample, {field.name: isinstance(field, Vocabulary) for field in shared}, actions, rewards, propensities, kept
    )
    own = [fields[name] for name in described if name in fields] if described else None
    if own:
        order = np.argsort(read_times(sample, log.time), kind="stable") if log.time else np.arange(len(sample))
        refuse_varying(sample.take(order), {f.name: isinstance(f, Vocabulary) for f in own}, actions[order], kept)
    useless = [f"{name!r} ({reason})" for name, reason in found.items() if isinstance(reason, str)]
    encoders = wishes.encoders(shared, own, expected_values(actions), sample.mark or ".")
    return *encoders, [f"dropped {', '.join(useless)}"] * bool(useless)


def _survey(log: Log, encoder: Encoder, arms: Encoder | None) -> tuple[dict[str, Name], bool]:
    """Checks every row, before any time goes into learning. It returns the arms, and whether all rewards are 0 or 1."""
    names: dict[str, Name] = {}
    is_binary, fields = True, [*encoder.fields, *(arms.fields if arms else ())]
    for columns in log.rounds(fields):
        is_binary &= bool(np.isin(read_feedback(columns, log.roles)[0], (0, 1)).all())
        names = {key_of(name): name for name in reversed(played(columns, log.roles.action)[0])} | names
        quantities = tuple(field for field in fields if not isinstance(field, Vocabulary))
        dataclasses.replace(encoder, fields=quantities).encode_all(columns, learns=False)
    return in_order(names), is_binary
