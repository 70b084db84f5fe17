"""Finds what changed during a log, and since the policy's last one: the level of all arms, or the arms themselves."""

from typing import Any

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.logs import drift, periods, surrogate
from neuralucb_jax.logs.order import clocks
from neuralucb_jax.logs.periods import Levels, Scale
from neuralucb_jax.logs.surrogate import Sample
from neuralucb_jax.offline.chunks import chunks
from neuralucb_jax.policy.agents import needs_unit_rewards
from neuralucb_jax.policy.plan import Plan, memory_of
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.tables.words import listed

MEMORY_GROWTH = 1 / 3  # of the rows of a log without drift, by which a policy that was made to forget remembers more
LONGEST_MEMORY = 1e6  # beyond which float32 cannot tell the discount from 1
MEMORIES_SINCE = 2  # so many lie between a change and now, unless a shorter one surely does better
MEMORIES_LEARNED = 3  # the newest rows, in which a column may stand for the time
MOST_CLOCKS, MOST_RUNS = 4, 31  # such columns that are tested, and the values of one that may be a calendar's


def with_history(plan: Plan, before: Snapshot) -> Plan:
    """Fits the levels of rows that are in order, and sets the discount if that is left to the policy."""
    past, present, snapshot = _past(before, plan), memory_of(before.agent), plan.snapshot
    plan = plan._replace(levels=_levels(plan, past))
    if not snapshot.sets_discount:
        return plan
    hidden: list[int] = []
    if not (found := _drift(plan, past, present)):
        places = clocks(plan.rounds.records, plan.order)[:MOST_CLOCKS]
        hidden = [place for place in places if _stands_for_time(plan, place, present)]
        found = _drift(plan, past, present, hidden) if hidden else None
    if not found:
        return _remembering(plan, present + MEMORY_GROWTH * len(plan.order))
    # A change in some arms may have looked like one of the level, so that is fitted again to the rows since.
    plan = plan._replace(levels=_levels(plan._replace(order=plan.order[-int(found.age) :], levels=None), None))
    if (longer := min(found.age / MEMORIES_SINCE, present / drift.MEMORY_STEP)) > found.memory:
        found = _drift(plan, past, longer, hidden) or found._replace(memory=longer)
    # Told the weekday, a model would keep what held on Monday for the next Monday.
    places = clocks(plan.rounds.records, plan.order[-int(MEMORIES_LEARNED * found.memory) :])
    names = [name for name, at in snapshot.encoder.places.items() if ((at.start <= places) & (places < at.stop)).any()]
    note = f"The rewards drift, so the policy now remembers about {found.memory:,.0f} rows."
    note += f" It credits that to the time, and not to {listed(names, 5)}." * bool(names)
    note += " If the file is not in the order of time, pass `discount=1` (`--discount 1`)." * (
        not plan.rounds.has_times
    )
    return _remembering(plan._replace(notes=[*plan.notes, note], clocks=places), found.memory)


def _remembering(plan: Plan, memory: float) -> Plan:
    agent = plan.snapshot.agent.replace(discount=1 - (memory < LONGEST_MEMORY) / memory)
    return plan._replace(snapshot=plan.snapshot._replace(agent=agent))


def _past(before: Snapshot, plan: Plan) -> Sample | None:
    """Stands in for the rows that the policy has learned before, by its predictions for the new records."""
    if not (count := int(before.state.num_observations)):
        return None
    snapshot, rounds = plan[:2]
    size = max(min(2 * len(plan.order), surrogate.most_rows(rounds.records)), drift.FEWEST_SAMPLED)
    rows, others = np.random.default_rng(0).choice(plan.order, (2, size))
    arms, num_arms = rounds.arms[others], len(snapshot.arms.names)
    pieces = chunks(*rounds.feedback(snapshot.packings, rounds.records[rows], others), size=sizes.ROWS_IN_CHUNK)
    means = np.concatenate([_means(snapshot.agent, snapshot.state, *piece[:2]) for piece in pieces])[:size]
    is_old = np.arange(num_arms) < len(before.arms.names)
    plays = is_old * count / is_old.sum() if snapshot.arms.encoder else np.asarray(snapshot.state.monitor.plays)
    weights = (plays / np.maximum(np.bincount(arms, minlength=num_arms), 1))[arms]
    return Sample(rounds.records[rows], arms, np.nan_to_num(means), weights * min(memory_of(snapshot.agent) / count, 1))


@compiled
def _means(agent: Any, state: Any, contexts: Any, actions: Any) -> Array:
    return jax.lax.map(lambda row: agent.select(jax.random.key(0), state, row[0]).mean[row[1]], (contexts, actions))


def _levels(plan: Plan, past: Sample | None) -> Levels | None:
    """What the policy has learned before counts as one more period, which comes first."""
    (snapshot, rounds), order = plan[:2], plan.order
    thinning = max(len(order) / surrogate.most_rows(rounds.records), 1)
    rewards, weights = plan.feedback(order)
    times = rounds.times[order] if rounds.has_times else None
    numbers = periods.periods_of(rewards, None if rounds.weights is None else weights, times, thinning) + bool(past)
    some = (np.arange(int(len(order) / thinning)) * thinning).astype(int)
    rows, own = order[some], numbers[some]
    sample = Sample(rounds.records[rows], rounds.arms[rows], rewards[some], weights[some])
    chances = None if rounds.propensities is None else rounds.propensities[rows]
    if past:
        past = past._replace(weights=past.weights / thinning)
        sample = Sample(*map(np.concatenate, zip(past[:4], sample[:4], strict=True)))
        own, chances = (None if x is None else np.pad(x, (len(past.arms), 0)) for x in (own, chances))
    scale, is_past = _scale(snapshot, rewards, rounds.weights is not None), (own == 0) & bool(past)
    if (found := periods.levels_of(sample, own, is_past, chances, snapshot.packings.record, scale)) is None:
        return None
    each = np.full(len(rounds.arms), len(found[0]), np.int32)  # the other rows are at the usual level
    each[order] = np.minimum(numbers, own.max())
    return Levels(each, np.append(found[0], 0), scale.low, found[1], float(found[0][0]) if past else 0.0)


def _scale(snapshot: Snapshot, rewards: np.ndarray, are_means: bool) -> Scale:
    """The rewards are rates if they, and those that the policy has learned, are successes and failures."""
    count, mean, variance = map(float, snapshot.state.monitor.moments)
    low = -1.0 if min(rewards.min(), mean) < 0 else 0.0
    fits = (
        low <= rewards.min() and rewards.max() <= low + 1 and variance <= 1.1 * (mean - low) * (1 + low - mean) + 1e-9
    )
    are_rates = needs_unit_rewards(snapshot.agent) or (fits and (are_means or not (rewards % 1).any()))
    return Scale(low if are_rates else None, variance * bool(count))


def _drift(plan: Plan, past: Sample | None, present: float, hidden: Any = ()) -> drift.Drift | None:
    """The past counts as just older than the log, since a discount that begins now has not faded it."""
    rounds, count = plan.rounds, len(plan.order)
    is_shown, rounds_in_row = ~np.isin(np.arange(rounds.records.shape[1]), hidden), rounds.counts(plan.order).mean()

    def read(rows: np.ndarray) -> Sample:
        return Sample(
            rounds.records[rows] * is_shown, rounds.arms[rows], *plan.feedback(rows), rounds.numbered_units(rows)
        )

    blocks = drift.blocks_of(read, plan.order, rounds_in_row)
    if past:
        rewards, weights = plan.levels.shifted(plan.levels.past, *past[2:4]) if plan.levels else past[2:4]
        blocks.append(drift.Block(count, count + 1, Sample(past.records * is_shown, past.arms, rewards, weights)))
    return drift.drift_in(blocks, plan.snapshot.packings.record, present, count, rounds_in_row)


def _stands_for_time(plan: Plan, place: int, present: float) -> bool:
    """A column that rises with the rows may itself explain a change, unless the rewards drift while it stands still."""
    ends = np.flatnonzero(np.diff(plan.rounds.records[plan.order, place])) + 1
    if len(ends) > MOST_RUNS:
        return plan.rounds.has_times
    return any(_drift(plan._replace(order=run), None, present) for run in np.split(plan.order, ends)[len(ends) // 2 :])
