"""Decides in which order a policy learns a log, and how much of it to forget, and then teaches it."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.discount import may_discount
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.state import moments_of, plays_of
from neuralucb_jax.offline.epochs import Progress
from neuralucb_jax.offline.warm import learn_rows
from neuralucb_jax.policy import drift
from neuralucb_jax.policy.order import chronology, without_outages
from neuralucb_jax.policy.repeats import with_fingerprint
from neuralucb_jax.policy.rounds import Rounds, encoded
from neuralucb_jax.policy.snapshot import Snapshot, without_arms
from neuralucb_jax.policy.stream import Log
from neuralucb_jax.policy.values import key_of
from neuralucb_jax.tables.words import listed

MEMORY_GROWTH = 1 / 3  # of the rows of a log without drift, by which a policy that was made to forget remembers more
LONGEST_MEMORY = 1e6  # beyond which float32 cannot tell the discount from 1


class Lesson(NamedTuple):
    """A log, and a policy that is about to learn it."""

    snapshot: Snapshot
    rounds: Rounds
    by_age: np.ndarray  # all rows from the oldest, or at random if that is not known
    order: np.ndarray  # the rows to learn
    notes: list[str]


def memory_of(agent: Any) -> float:
    """Returns about how many rows an agent's discount remembers."""
    return 1 / (1 - float(agent.discount)) if agent.discount < 1 else np.inf


def prepared(before: Snapshot, log: Log, again: bool = False, dropped: Sequence[str] = ()) -> Lesson:
    """Reads a log. Its rows are to be learned from the oldest if the policy forgets, and otherwise at random."""
    present = [name for name in dropped if key_of(name) in before.arms.names]
    before = without_arms(before, present) if present else before
    arms = dataclasses.replace(before.arms, dropped=before.arms.dropped | set(map(key_of, dropped)))
    snapshot, rounds = encoded(before._replace(arms=arms), log)
    if unknown := [name for name in dropped if key_of(name) not in log.seen | before.arms.dropped]:
        raise ValueError(f"there is no arm {unknown[0]!r} to drop, only {listed(snapshot.arms.names.values())}.")
    snapshot, rng = with_fingerprint(snapshot, rounds, again), np.random.default_rng(snapshot.seed)
    known, notes = chronology(rounds, rng), []
    by_age = rng.permutation(len(rounds.arms)) if known is None else known
    live = sound = by_age[rounds.arms[by_age] >= 0]
    if known is not None and len(live):
        weight, *moments = map(float, moments_of(before.state))
        sound = without_outages(rounds, live, *(moments if weight else (rounds.rewards.mean(), rounds.rewards.var())))
    if known is not None and len(sound) and snapshot.sets_discount:
        memory = _best_memory(before, snapshot, rounds, sound)
        notes += [f"The rewards drift, so the policy now remembers about {memory:,.0f} rows."] * bool(
            memory < memory_of(snapshot.agent)
        )
        snapshot = snapshot._replace(agent=snapshot.agent.replace(discount=1 - (memory < LONGEST_MEMORY) / memory))
    if len(sound) < len(live):
        notes.append(f"{len(live) - len(sound):,} rows lie in an outage, in which no arm paid, and were left out.")
    return Lesson(snapshot, rounds, by_age, sound if may_discount(snapshot.agent) else rng.permutation(sound), notes)


def _best_memory(before: Snapshot, snapshot: Snapshot, rounds: Rounds, order: np.ndarray) -> float:
    blocks, present = drift.blocks_of(rounds.records, rounds.arms, rounds.rewards, order), memory_of(snapshot.agent)
    if count := int(before.state.num_observations):
        blocks.append(_what_it_knows(before, snapshot, rounds, order, count))
    shorter = drift.shorter_memory(blocks, snapshot.packings.record, present, len(order))
    return shorter or present + MEMORY_GROWTH * len(order)


def _what_it_knows(before: Snapshot, snapshot: Snapshot, rounds: Rounds, order: np.ndarray, count: int) -> drift.Block:
    """Stands in for the rows that the policy has learned before, by its predictions for the new ones."""
    size = min(2 * len(order), drift.MOST_SAMPLED, sizes.VALUES_IN_PART // rounds.records.shape[1])
    rows, others = np.random.default_rng(0).choice(order, (2, max(size, drift.FEWEST_SAMPLED)))
    arms, num_arms = rounds.arms[others], len(snapshot.arms.names)
    contexts, actions = rounds.feedback(snapshot, rows, others)
    means = _means(snapshot.agent, snapshot.state, contexts, actions)
    is_old = np.arange(num_arms) < len(before.arms.names)
    plays = is_old * count / is_old.sum() if snapshot.arms.encoder else np.asarray(plays_of(snapshot.state))
    weights = (plays / np.maximum(np.bincount(arms, minlength=num_arms), 1))[arms]
    return drift.Block(len(order), len(order) + count, rounds.records[rows], arms, np.nan_to_num(means), weights)


@compiled
def _means(agent: Any, state: Any, contexts: Any, actions: Any) -> Array:
    return jax.lax.map(lambda row: agent.select(jax.random.key(0), state, row[0]).mean[row[1]], (contexts, actions))


def taught(snapshot: Snapshot, rounds: Rounds, order: np.ndarray, progress: Progress = lambda _: None) -> Snapshot:
    """Learns these rows."""
    state, fetch = snapshot.state, lambda rows: (*rounds.feedback(snapshot, rows), rounds.rewards[rows])
    state = learn_rows(snapshot.agent, state, fetch, order, progress) if len(order) else state
    if count := int(state.num_rejected - snapshot.state.num_rejected):
        warnings.warn(f"{count:,} rows hold numbers too large to learn from, and were left out.", stacklevel=2)
    return snapshot._replace(state=state)


def learned(snapshot: Snapshot, log: Log, again: bool = False) -> Snapshot:
    """Learns a whole log, and warns of what was forgotten or left out."""
    lesson = prepared(snapshot, log, again)
    for note in lesson.notes:
        warnings.warn(note, stacklevel=3)
    return taught(lesson.snapshot, lesson.rounds, lesson.order)
