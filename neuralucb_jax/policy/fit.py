"""Teaches a policy a log."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from neuralucb_jax._core import tuning
from neuralucb_jax.learners.state import State
from neuralucb_jax.logs.periods import Levels
from neuralucb_jax.logs.stream import Log
from neuralucb_jax.offline.epochs import Progress
from neuralucb_jax.offline.warm import learn_rows
from neuralucb_jax.policy.agents import takes_weights, with_still_level
from neuralucb_jax.policy.budget import with_budget, with_errors, with_logged_costs
from neuralucb_jax.policy.costs import RECENT_ROWS
from neuralucb_jax.policy.plan import Plan
from neuralucb_jax.policy.preparing import prepared
from neuralucb_jax.policy.snapshot import Snapshot


def fitted(plan: Plan, progress: Progress = lambda _: None) -> Snapshot:
    """Returns the policy after it has learned the rewards, and any costs."""
    (snapshot, rounds, by_age, order), is_weighted = plan[:4], takes_weights(plan.snapshot.agent)

    def fetch(rows: np.ndarray) -> tuple[Any, ...]:
        return *plan.contexts(rows), *plan.feedback(rows)[: 1 + is_weighted]

    def taught(state: State, order: np.ndarray) -> State:
        rows = order if is_weighted else _repeated(order, plan.feedback(order)[1])
        agent, total = with_still_level(snapshot.agent), rounds.counts(order).sum()
        return learn_rows(agent, state, fetch, rows, progress, total) if len(rows) else state

    state, rest = _at_usual_level(snapshot, plan.levels), order
    if snapshot.costs and rounds.pairs is None:  # a budget believes what rows bear out before they are learned
        early = 0 if state.num_observations else len(order) - min(len(order) // 3, RECENT_ROWS)
        state, rest = taught(state, order[:early]), order[early:]
        rows = rest[-RECENT_ROWS:]
        judged = with_errors(
            snapshot._replace(state=state), rounds.records[rows], rounds.arms[rows], *plan.feedback(rows)
        )
        snapshot = snapshot._replace(costs=judged.costs)
    state, counts = taught(state, rest), rounds.counts(order)
    if count := int(state.num_rejected - snapshot.state.num_rejected):
        warnings.warn(f"{count:,} rows hold numbers too large to learn from, and were left out.", stacklevel=2)
    if (plays := snapshot.state.monitor.plays) is not None and rounds.weights is not None:  # an agent counts rows
        plays = np.minimum(np.asarray(plays) + np.bincount(rounds.arms[order], counts, len(plays)).round(), 2**31 - 1)
        state = state.replace(monitor=state.monitor.replace(plays=jnp.asarray(plays, jnp.int32)))
    return with_logged_costs(snapshot._replace(state=state), rounds, order, by_age)


def learned(snapshot: Snapshot, log: Log, again: bool = False, budget: Any = None) -> Snapshot:
    """Learns a whole log, and warns of what was forgotten or left out."""
    plan = prepared(snapshot, log, again, budget=budget)
    has_gaps = log.source.notes and (log.options.rewards is not None or log.source.is_sparse)
    for note in plan.notes + [f"In the logs: {'; '.join(log.source.notes)}."] * bool(has_gaps):
        warnings.warn(note, stacklevel=3)
    snapshot = fitted(plan)
    return snapshot if budget is None else with_budget(snapshot, budget)


def _at_usual_level(snapshot: Snapshot, levels: Levels | None) -> State:
    """Moves all arms of each network to the level at which the log is learned. Other models follow with its rows."""
    if not levels or not levels.past:
        return snapshot.state

    def moved(network: Any, state: State) -> State:
        if state.learner.level is None:
            return state
        step = -levels.past
        if levels.low is not None and network.loss.has_units:
            step = levels.usual - 1 / (1 + (1 / levels.usual - 1) * np.exp(step))
        return state.replace(learner=state.learner.replace(level=state.learner.level + float(step)))

    return snapshot.agent.assemble().map_networks(snapshot.state, moved)


def _repeated(order: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Repeats each row in proportion to its weight, by systematic sampling, for a user's agent that takes none."""
    if (weights == 1).all():
        return order
    count = min(weights.sum(), max(tuning.MOST_REPEATS * len(order), tuning.WEIGHTED_ROUNDS))
    mixed, repeats = np.random.default_rng(0).permutation(len(order)), np.zeros(len(order), int)
    repeats[mixed] = np.diff(np.floor(np.cumsum(weights[mixed]) * (count / weights.sum()) + 0.5), prepend=0)
    return np.repeat(order, repeats)
