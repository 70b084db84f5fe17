"""Reads a log for a policy, and decides which of its rows are learned, and in which order."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from neuralucb_jax._core.discount import may_discount
from neuralucb_jax.logs.order import chronology, gone
from neuralucb_jax.logs.repeats import with_log
from neuralucb_jax.logs.stream import Log
from neuralucb_jax.logs.values import key_of
from neuralucb_jax.logs.waiting import settled
from neuralucb_jax.policy.budget import with_budget
from neuralucb_jax.policy.history import with_history
from neuralucb_jax.policy.plan import Plan
from neuralucb_jax.policy.reading import encoded
from neuralucb_jax.policy.snapshot import Snapshot, with_arms, without_arms
from neuralucb_jax.tables.words import listed


def prepared(
    before: Snapshot,
    log: Log,
    again: bool = False,
    dropped: Sequence[str] = (),
    budget: Any = None,
    added: Sequence[Any] = (),
) -> Plan:
    """Reads a log. Its rows are to be learned from the oldest if the policy forgets, and otherwise at random."""
    before = _with_options(before.with_costs() if log.roles.cost else before, log)
    before = before if budget is None else with_budget(before, budget, is_checked=False)
    if both := [name for name in added if key_of(name) in map(key_of, dropped)]:
        raise ValueError(f"the arm {both[0]!r} cannot be both added and dropped.")
    before = with_arms(before, list(added)) if added else before
    present = [name for name in dropped if key_of(name) in before.arms.names]
    before = without_arms(before, present) if present else before
    arms = dataclasses.replace(before.arms, dropped=before.arms.dropped | set(map(key_of, dropped)))
    snapshot, rounds = encoded(before._replace(arms=arms), log)
    if unknown := [name for name in dropped if key_of(name) not in log.seen | before.arms.dropped]:
        raise ValueError(f"there is no arm {unknown[0]!r} to drop, only {listed(snapshot.arms.names.values())}.")
    is_due, learned, notes = settled(log, rounds, snapshot.learned._replace(until=None) if again else snapshot.learned)
    rounds = rounds.only(is_due)
    discarded = snapshot.num_discarded + int(np.sum(rounds.arms < 0))
    snapshot = snapshot._replace(learned=with_log(learned, rounds, again), num_discarded=discarded)
    if rounds.weights is not None and (rounds.is_sampled or 0 < rounds.weights.mean() < 1):  # they count no rounds
        rounds = rounds._replace(weights=rounds.weights / rounds.weights.mean())
    rng = np.random.default_rng(snapshot.seed)
    known = chronology(rounds, rng)
    by_age = rng.permutation(np.arange(len(rounds.arms), dtype=np.int32)) if known is None else known
    plan = Plan(snapshot, rounds, by_age, by_age[(rounds.arms[by_age] >= 0) & (rounds.counts(by_age) > 0)], notes)
    if known is not None and len(plan.order):
        plan = with_history(plan._replace(notes=notes + _absences(plan)), before)
    if snapshot.costs and (count := len(by_age) if rounds.costs is None else int(np.isnan(rounds.costs).sum())):
        plan.notes.append(f"{count:,} rows have no cost, so the policy goes by the others' and its former ones.")
    return plan if may_discount(plan.snapshot.agent) else plan._replace(order=rng.permutation(plan.order))


def _with_options(snapshot: Snapshot, log: Log) -> Snapshot:
    """Remembers for later logs whatever this one is the first to name, and how its rewards are read."""
    named = log.roles._asdict() | {"time": log.time and log.time.name, "key": log.options.key, "unit": log.options.unit}
    roles = named | {role: name for role, name in snapshot.roles.items() if name}
    options = {name: getattr(log.options, name) for name in ("default_reward", "combine", "wait")}
    return snapshot._replace(roles=roles, options={**snapshot.options, **options})


def _absences(plan: Plan) -> list[str]:
    names = list(plan.snapshot.arms.names.values())
    absent = list(itertools.compress(names, gone(plan.rounds.arms[plan.order], len(names))))
    note = (
        f"These arms stopped appearing in the logs: {listed(absent, 10)}. If they have ended, drop them "
        "(`--drop-arm`), or name a column of the arms on offer under `available` (`--available`)."
    )
    return [note] * bool(absent and plan.rounds.offers is None)
