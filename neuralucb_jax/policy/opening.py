"""Opens a policy's logs: the first, which decides its fields and its arms, and later ones."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from neuralucb_jax._core.settings import check_choice
from neuralucb_jax.logs.arms import Arms, Name, in_order, played
from neuralucb_jax.logs.encoder import Encoder
from neuralucb_jax.logs.fields import Bag, Moment, Number, Vector, Vocabulary
from neuralucb_jax.logs.leaks import refuse_leaks, refuse_varying
from neuralucb_jax.logs.luck import Draws
from neuralucb_jax.logs.offers import described_in, offers_in, pairs_in
from neuralucb_jax.logs.rewards import REWARDED, with_rewards
from neuralucb_jax.logs.roles import LogOptions, check_direction, find_roles, hints
from neuralucb_jax.logs.schema import FieldOptions, expected_values, fields_of_columns
from neuralucb_jax.logs.stream import Log, with_fields
from neuralucb_jax.logs.times import read_times
from neuralucb_jax.logs.units import digests_of
from neuralucb_jax.logs.values import as_number, key_of
from neuralucb_jax.logs.waiting import seconds_to_wait
from neuralucb_jax.policy.agents import agent_for, default_for, is_factory, needs_unit_rewards, with_loss
from neuralucb_jax.policy.snapshot import Design, Snapshot, field_options, started
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.formats import Reading, open_table
from neuralucb_jax.tables.source import Source
from neuralucb_jax.tables.words import LOG_COLUMNS, as_names, find_each, missing_words, spelling


@contextlib.contextmanager
def first_log(logs: Any, options: LogOptions, design: Design) -> Iterator[Log]:
    """Opens a new policy's logs."""
    missing = missing_words(design.missing)
    with _opened(logs, options, missing, plain=as_names(design.categorical)) as (source, options):
        left_out = find_each(options.drop, source.names, "drop")
        roles = find_roles([name for name in source.names if name not in left_out], options)
        check_direction(roles, options.minimize)
        asked = [*as_names(design.categorical), *as_names(design.numeric)]
        dated = [name for name in source.names if not spelling([name], asked)]
        as_text = [*as_names(design.categorical), *source.options.get("categorical", ())]
        yield Log(source, missing, as_text, options, roles, dated)


@contextlib.contextmanager
def later_log(logs: Any, options: LogOptions, *snapshots: Snapshot) -> Iterator[Log]:
    """Opens more logs for some policies. Unless it is given, an option is as in the first log of the first of them."""
    first, fields = snapshots[0], [field for snapshot in snapshots for field in snapshot.all_fields]
    options = options.or_else({"key": first.roles.get("key"), **first.options})
    if options.rewards is not None:
        options = options.or_else({"reward": first.roles.get("reward")})
    reward = options.reward or first.roles.get("reward") or "reward"
    known = first.reading | {"fields": {x: y for each in snapshots for x, y in each.reading["fields"].items()}}
    with _opened(logs, options, first.encoder.missing, first.roles, (), **known) as (source, options):
        lacks_rewards = not spelling([options.reward or reward, *LOG_COLUMNS["reward"]], source.names)
        if lacks_rewards and options.key and options.rewards is None:
            raise ValueError(
                f"it has no column {reward!r}. If its rewards lie apart, name them under `rewards` (`--rewards`)."
            )
        shared = [field for snapshot in snapshots for field in snapshot.encoder.fields]
        offers = spelling([options.available or first.roles.get("available") or ""], source.names)
        is_described = (
            offers and first.arms.encoder and not spelling([f.name for f in first.arms.encoder.fields], source.names)
        )
        source = with_fields(
            source,
            shared if is_described else fields,
            [reward] * (lacks_rewards and options.default_reward is not None),
        )
        if options.minimize not in (None, first.ceiling is not None):
            aim = "maximises its rewards" if options.minimize else "minimises its losses"
            raise ValueError(f"this policy {aim}, and cannot turn to the opposite. Fit a new one.")
        taken = {spelling([field.name], source.names) for field in fields if not isinstance(field, Moment)}
        taken.update(find_each(options.drop, source.names, "drop"))
        present = [name for name in source.names if name not in taken]
        before = {role: _as_before(role, name, present) for role, name in first.roles.items() if name}
        before["unit"] = spelling([first.roles.get("unit") or ""], source.names)
        time = before.pop("time", None)
        options = options.or_else(before)
        as_text = [field.name for field in fields if isinstance(field, Vocabulary | Bag)]
        roles = find_roles(present, options)
        yield Log(source, first.encoder.missing, as_text, options, roles, present, first.arms.names.values(), time)


@contextlib.contextmanager
def _opened(
    logs: Any,
    options: LogOptions,
    missing: frozenset[str],
    usual: Mapping[str, Any] = MappingProxyType({}),
    plain: Sequence[str] = (),
    **known: Any,
) -> Iterator[tuple[Source, LogOptions]]:
    try:
        options = options._replace(default_reward=as_number(options.default_reward))
    except ValueError:
        raise ValueError(f"default_reward must be one finite number, but it is {options.default_reward!r}.") from None
    options = options._replace(wait=seconds_to_wait(options.wait))
    names = [*filter(None, usual.values()), *(name for role in LOG_COLUMNS for name in options.names_for(role))]
    whole = as_names(options.available or usual.get("available"))
    plain = [*plain, *as_names(options.drop), *as_names(options.key), *as_names(options.unit)]
    with open_table(logs, Reading(names, encoding=options.encoding, whole=whole, plain=plain, **known)) as source:
        options = options.or_else(source.options)
        if options.rewards is not None:
            source = with_rewards(source, options.or_else({"cost": usual.get("cost")}), missing)
        yield source, options


def _as_before(role: str, name: str, present: list[str]) -> str | None:
    """Returns the name to look for. A column such as "click" or "item_id" must not stand in for an absent one."""
    if role not in ("action", "reward"):
        return spelling([name], present)
    return spelling([name, role, *["arm"] * (role == "action")], present) or name


def untrained(log: Log, design: Design) -> tuple[Snapshot, list[str]]:
    """Returns a policy with the fields and the arms of its first log, and notes on the columns."""
    if design.loss is not None:
        check_choice("loss", design.loss, ("squared", "logistic"))
    offered = pairs_in(log.sample, log.roles.available or "", Arms({})).features if log.describes else None
    names, implied = [*log.source.names, *(offered.names if offered else ())], log.source.options
    numeric = find_each(design.numeric, names, "numeric")
    categorical = [*find_each(design.categorical, names, "categorical"), *implied.get("categorical", ())]
    asked = design._replace(categorical=categorical, numeric=numeric, keep=find_each(design.keep, names, "keep"))
    options = field_options(agent_for(design.agent, None, design.epsilon), asked)
    encoder, arms, notes = _encoders(log, design, options, offered)
    found, values, count = _survey(log, encoder, arms)
    if not 2 <= len(found) <= (limits.MAX_ARMS if arms is None else np.inf):
        raise ValueError(
            f"column {log.roles.action!r} has {len(found):,} distinct values, but a log may have from 2 to "
            f"{limits.MAX_ARMS:,} arms, or more with `arm_features`. Name the column that holds the actions."
        )
    is_binary = values <= {0, 1} or bool(log.options.minimize and values <= {-1, 0})
    chosen = default_for(count) if design.agent is None else design.agent
    agent = agent_for(chosen, None if arms else len(found), design.epsilon, is_binary and design.loss is None)
    agent = with_loss(agent, design.loss) if design.loss else agent
    snapshot = started(agent, encoder, Arms({} if arms else found, encoder=arms), design.seed, {}, design.variables)
    ceiling = float(needs_unit_rewards(agent) and min(values) >= 0) if log.options.minimize else None
    return snapshot._replace(ceiling=ceiling).choosing_its_discount(is_factory(design.agent)), notes


def _encoders(log: Log, design: Design, options: FieldOptions, offered: Any) -> tuple[Encoder, Any, list[str]]:
    """Returns the encoders of the records and the arms, and notes on the columns. `offered` has the offers' own."""
    sample, feedback, names = log.sample, log.feedback(log.sample), log.source.names
    kept, left_out = options.kept, find_each(log.options.drop, names, "drop")
    present = [name for name in names if name not in left_out]
    described = find_each(design.arm_features, present, "arm_features") or [
        name for name in log.source.options.get("arm_features", ()) if name in present
    ]
    if taken := [name for name in described if name in log.roles]:
        raise ValueError(
            f"column {taken[0]!r} holds the feedback, so it cannot also be under `arm_features`. Copy the column "
            "under another name."
        )
    if described and offered:
        raise ValueError(f"column {log.roles.available!r} describes the arms. Put their `arm_features` there too.")
    used = {*log.roles, log.key, REWARDED} | {log.time and log.time.name, *log.source.index} - {*kept, *described}
    used |= {log.unit} - {*kept, *described}  # it would only tell the policy which arm each unit was given
    present = [name for name in present if name not in used]
    advice = hints(sample, [name for name in present if name not in kept], log.roles, feedback.rewards)
    fields, notes = fields_of_columns(sample, present, options)
    shared, own = ([field for field in fields if (field.name in described) == is_own] for is_own in (False, True))
    notes += [f"each value of {log.unit!r} kept its arm, so it is the unit"] * bool(log.unit and not log.options.unit)
    actions, units = log.actions, log.unit and np.unique(digests_of(sample, log.unit), return_inverse=True)[1]
    refuse_leaks(sample, shared, Draws(actions, *feedback[:3], units, _offered(log)), kept)
    if own:
        order = np.argsort(read_times(sample, log.time), kind="stable") if log.time else np.arange(len(sample))
        refuse_varying(sample.take(order), own, actions[order], kept)
    if offered:  # they are given for every arm on offer, and so before the choice
        own, more = fields_of_columns(offered, offered.names, options)
        notes += more
    return *options.encoders(
        shared, own if described or offered else None, expected_values(actions), sample.mark or "."
    ), notes + advice


def _offered(log: Log) -> np.ndarray | None:
    """Returns [rows, arms] for the sample, True where an arm was on offer."""
    names = played(log.sample, log.roles.action)[0]
    if not log.roles.available or len(names) > limits.MAX_ARMS:
        return None
    if log.describes:
        cells, codes = log.sample.lists(log.roles.available)
        offers = [frozenset(map(key_of, described_in(cell) or ())) for cell in cells]
    else:
        offers, codes = offers_in(log.sample, log.roles.available, names)
    rows = len(offers) * (len(keys := sorted(set(map(key_of, names)))))
    masks = Arms({key: key for key in keys}).masks(offers)[codes] if rows <= limits.SAMPLED_CELLS else None
    return masks if masks is not None and masks.any(axis=1).all() else None


def _survey(log: Log, encoder: Encoder, arms: Encoder | None) -> tuple[dict[str, Name], set[float], int]:
    """Checks every row, before any time goes into learning. Returns the arms, the least few rewards and the count."""
    names: dict[str, Name] = {}
    values: set[float] = set()
    count, fields = 0, [*encoder.fields, *(arms.fields if arms and not log.describes else ())]
    for columns in log.rounds(
        quantities := tuple(field for field in fields if isinstance(field, Number | Vector)), False
    ):
        values |= set(np.unique(log.feedback(columns).rewards)[:3].tolist())
        names = {key_of(name): name for name in reversed(played(columns, log.roles.action)[0])} | names
        dataclasses.replace(encoder, fields=quantities).encode_all(columns, learns=False)
        count += len(columns)
    return in_order(names), values, count
