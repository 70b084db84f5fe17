"""Decides in which order a policy learns a log, and how much of it to forget, and then learns it."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import may_discount
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.logs import drift
from neuralucb_jax.logs.order import chronology, gone, without_outages
from neuralucb_jax.logs.repeats import with_fingerprint
from neuralucb_jax.logs.rounds import Rounds
from neuralucb_jax.logs.stream import Log
from neuralucb_jax.logs.values import key_of
from neuralucb_jax.offline.epochs import Progress
from neuralucb_jax.offline.warm import learn_rows
from neuralucb_jax.policy.budget import with_budget, with_logged_costs
from neuralucb_jax.policy.reading import encoded
from neuralucb_jax.policy.snapshot import Snapshot, without_arms
from neuralucb_jax.tables.words import listed

MEMORY_GROWTH = 1 / 3  # of the rows of a log without drift, by which a policy that was made to forget remembers more
LONGEST_MEMORY = 1e6  # beyond which float32 cannot tell the discount from 1


class Plan(NamedTuple):
    """A log, and a policy that is about to learn it."""

    snapshot: Snapshot
    rounds: Rounds
    by_age: np.ndarray  # all rows from the oldest, or at random if that is not known
    order: np.ndarray  # the rows to learn
    notes: list[str]


def memory_of(agent: Any) -> float:
    """Returns about how many rows an agent's discount remembers."""
    return 1 / (1 - float(agent.discount)) if agent.discount < 1 else np.inf


def prepared(before: Snapshot, log: Log, again: bool = False, dropped: Sequence[str] = (), budget: Any = None) -> Plan:
    """Reads a log. Its rows are to be learned from the oldest if the policy forgets, and otherwise at random."""
    before = _with_options(before.with_costs() if log.roles.cost else before, log)
    before = before if budget is None else with_budget(before, budget, is_checked=False)
    present = [name for name in dropped if key_of(name) in before.arms.names]
    before = without_arms(before, present) if present else before
    arms = dataclasses.replace(before.arms, dropped=before.arms.dropped | set(map(key_of, dropped)))
    snapshot, rounds = encoded(before._replace(arms=arms), log)
    if unknown := [name for name in dropped if key_of(name) not in log.seen | before.arms.dropped]:
        raise ValueError(f"there is no arm {unknown[0]!r} to drop, only {listed(snapshot.arms.names.values())}.")
    snapshot = snapshot._replace(fingerprints=with_fingerprint(snapshot.fingerprints, rounds, again))
    rng = np.random.default_rng(snapshot.seed)
    known, notes = chronology(rounds, rng), []
    by_age = rng.permutation(np.arange(len(rounds.arms), dtype=np.int32)) if known is None else known
    live = sound = by_age[rounds.arms[by_age] >= 0]
    if known is not None and len(live):
        weight, mean, variance = map(float, before.state.monitor.moments)
        moments = (before.turned(mean), variance) if weight else (rounds.rewards.mean(), rounds.rewards.var())
        sound = without_outages(rounds, live, *moments)
        notes += _absences(snapshot, rounds, live)
    order = _repeated(sound, rounds.weights, rng)
    if known is not None and len(order) and snapshot.sets_discount:
        if (weights := rounds.weights) is not None:  # thinned in proportion, since copies would overstate the evidence
            typical = sound[rng.random(len(sound)) * weights[sound].max() < weights[sound]]
        else:
            typical = sound
        memory = _best_memory(before, snapshot, rounds, typical, len(order) / len(typical))
        if memory < memory_of(snapshot.agent):
            notes.append(f"The rewards drift, so the policy now remembers about {memory:,.0f} rows.")
        snapshot = snapshot._replace(agent=snapshot.agent.replace(discount=1 - (memory < LONGEST_MEMORY) / memory))
    if snapshot.costs and (count := len(by_age) if rounds.costs is None else int(np.isnan(rounds.costs).sum())):
        notes.append(f"{count:,} rows have no cost, so the policy goes by the others' and its former ones.")
    if len(sound) < len(live):
        notes.append(f"{len(live) - len(sound):,} rows lie in an outage, in which no arm paid, and were left out.")
    return Plan(snapshot, rounds, by_age, order if may_discount(snapshot.agent) else rng.permutation(order), notes)


def _with_options(snapshot: Snapshot, log: Log) -> Snapshot:
    """Remembers for later logs whatever this one is the first to name, and its default reward."""
    named = log.roles._asdict() | {"time": log.time and log.time.name, "key": log.options.key}
    roles = named | {role: name for role, name in snapshot.roles.items() if name}
    return snapshot._replace(roles=roles, default_reward=log.options.default_reward)


def _absences(snapshot: Snapshot, rounds: Rounds, order: np.ndarray) -> list[str]:
    names = list(snapshot.arms.names.values())
    absent = list(itertools.compress(names, gone(rounds.arms[order], len(names))))
    note = (
        f"These arms stopped appearing in the logs: {listed(absent, 10)}. If they have ended, drop them "
        "(`--drop-arm`), or name a column of the arms on offer under `available` (`--available`)."
    )
    return [note] * bool(absent and rounds.offers is None)


def _repeated(order: np.ndarray, weights: Any, rng: np.random.Generator) -> np.ndarray:
    """Repeats each row in proportion to its weight, by systematic sampling."""
    if weights is None or not (total := weights[order].sum()):
        return order if weights is None else order[:0]
    count = np.clip(total, len(order), max(tuning.MOST_REPEATS * len(order), tuning.LEAST_REPEATED))
    mixed, repeats = rng.permutation(len(order)), np.zeros(len(order), int)
    repeats[mixed] = np.diff(np.floor(np.cumsum(weights[order][mixed]) * (count / total) + 0.5), prepend=0)
    return np.repeat(order, repeats)


def _best_memory(before: Snapshot, snapshot: Snapshot, rounds: Rounds, order: np.ndarray, repeats: float) -> float:
    blocks = drift.blocks_of(rounds.records, rounds.arms, rounds.rewards, order)
    present = memory_of(snapshot.agent) / repeats
    if count := int(before.state.num_observations):
        blocks.append(_what_it_knows(before, snapshot, rounds, order, count))
    shorter = drift.shorter_memory(blocks, snapshot.packings.record, present, len(order))
    return repeats * (shorter or present + MEMORY_GROWTH * len(order))


def _what_it_knows(before: Snapshot, snapshot: Snapshot, rounds: Rounds, order: np.ndarray, count: int) -> drift.Block:
    """Stands in for the rows that the policy has learned before, by its predictions for the new ones.

    They all count as just older than those, since a discount that begins now has not faded them.
    """
    size = min(2 * len(order), drift.MOST_SAMPLED, sizes.VALUES_IN_PART // rounds.records.shape[1])
    rows, others = np.random.default_rng(0).choice(order, (2, max(size, drift.FEWEST_SAMPLED)))
    arms, num_arms = rounds.arms[others], len(snapshot.arms.names)
    contexts, actions = rounds.feedback(snapshot.packings, rows, others)
    means = _means(snapshot.agent, snapshot.state, contexts, actions)
    is_old = np.arange(num_arms) < len(before.arms.names)
    plays = is_old * count / is_old.sum() if snapshot.arms.encoder else np.asarray(snapshot.state.monitor.plays)
    weights = (plays / np.maximum(np.bincount(arms, minlength=num_arms), 1))[arms]
    weights *= min(memory_of(snapshot.agent) / count, 1)
    return drift.Block(
        len(order), len(order) + 1, rounds.records[rows], arms, snapshot.turned(np.nan_to_num(means)), weights
    )


@compiled
def _means(agent: Any, state: Any, contexts: Any, actions: Any) -> Array:
    return jax.lax.map(lambda row: agent.select(jax.random.key(0), state, row[0]).mean[row[1]], (contexts, actions))


def fitted(plan: Plan, progress: Progress = lambda _: None) -> Snapshot:
    """Returns the policy after it has learned the rewards, and any costs."""
    snapshot, rounds, by_age, order, _ = plan

    def fetch(rows: np.ndarray) -> tuple[Any, ...]:
        return *rounds.feedback(snapshot.packings, rows), snapshot.turned(rounds.rewards[rows])

    state = learn_rows(snapshot.agent, snapshot.state, fetch, order, progress) if len(order) else snapshot.state
    if count := int(state.num_rejected - snapshot.state.num_rejected):
        warnings.warn(f"{count:,} rows hold numbers too large to learn from, and were left out.", stacklevel=2)
    return with_logged_costs(snapshot._replace(state=state), rounds, order, by_age)


def learned(snapshot: Snapshot, log: Log, again: bool = False, budget: Any = None) -> Snapshot:
    """Learns a whole log, and warns of what was forgotten or left out."""
    plan = prepared(snapshot, log, again, budget=budget)
    has_gaps = log.source.notes and (log.options.rewards is not None or log.source.is_sparse)
    for note in plan.notes + [f"In the logs: {'; '.join(log.source.notes)}."] * bool(has_gaps):
        warnings.warn(note, stacklevel=3)
    snapshot = fitted(plan)
    return snapshot if budget is None else with_budget(snapshot, budget)
