"""Teaches a policy its costs, and keeps the prices of its budget up to date."""

import reprlib
from typing import Any

import numpy as np

from neuralucb_jax.logs.offers import Requests
from neuralucb_jax.logs.values import as_number
from neuralucb_jax.offline.warm import learn_rows
from neuralucb_jax.policy import prices
from neuralucb_jax.policy.agents import epsilon_of
from neuralucb_jax.policy.costs import RECENT_ROWS, Costs, Recent
from neuralucb_jax.policy.scoring import unpriced
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.policy.updating import Played, learn_one

REPRICING = 50  # the most rounds between two curves. The first ones come sooner, as the rounds grow by a tenth


def with_budget(snapshot: Snapshot, allowed: Any, is_checked: bool = True) -> Snapshot:
    """Sets the most that a request may cost on average, or None. If it `is_checked`, the known costs must allow it."""
    if allowed is None:
        return snapshot._replace(costs=snapshot.costs and snapshot.costs._replace(budget=None))
    if epsilon_of(snapshot.agent) is None:
        raise ValueError(f"A budget needs the rule UCB, but this policy's is {type(snapshot.agent.rule).__name__}.")
    if snapshot.costs is None:
        raise ValueError(
            "A budget needs costs. Learn from a log with `cost` (`--cost`), or start from `Policy(budget=)`."
        )
    if (amount := _amount("budget", allowed)) < (least := snapshot.costs.curve.least) and is_checked:
        step = 10 ** (np.floor(np.log10(least)) - 2)
        raise ValueError(
            f"Not even the cheapest arm can meet a budget of {amount:g}. With its random choices, this policy needs "
            f"at least {np.ceil(least / step) * step:.3g}."
        )
    return snapshot._replace(
        costs=snapshot.costs._replace(budget=amount, debt=snapshot.costs.debt * (amount == snapshot.costs.budget))
    )


def with_errors(
    snapshot: Snapshot, records: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray
) -> Snapshot:
    """Notes how well it predicts the differences between the arms, on some rows that it is about to learn."""
    if (costs := snapshot.costs) is None or not len(arms):
        return snapshot
    scores = unpriced(snapshot, Requests(records, np.ones((len(arms), len(snapshot.arms.names)), bool)))
    means, played = np.asarray(snapshot.turned(scores.mean), float), (np.arange(len(arms)), arms)
    departures = (means - means.mean(axis=0) - means.mean(axis=1, keepdims=True) + means.mean())[played]
    products = weights * departures * (rewards - means[played] - np.average(rewards - means[played], weights=weights))
    kept = RECENT_ROWS / (RECENT_ROWS + len(arms))
    errors = costs.errors * [kept, kept, kept**2] + [products.sum(), weights @ departures**2, products @ products]
    return snapshot._replace(costs=costs._replace(errors=errors))


def with_logged_costs(snapshot: Snapshot, rounds: Any, order: np.ndarray, newest: np.ndarray) -> Snapshot:
    """Learns the costs of the rows in `order`, and draws the curve on the `newest`, which end with the latest."""
    if (costs := snapshot.costs) is None:
        return snapshot
    logged = np.full(len(rounds.arms), np.nan) if rounds.costs is None else rounds.costs
    rows = newest[-RECENT_ROWS:]
    costs = costs.remembering(
        Recent(rounds.records[rows], rounds.masks(snapshot.arms, rows), rounds.arms[rows], logged[rows])
    )
    if not len(known := order[~np.isnan(logged[order])]):
        return repriced(snapshot._replace(costs=costs))
    if (is_priced := costs.totals[0] > 0).any():  # a new price shows best before the model has seen it
        costs = costs.with_factors(unpriced(snapshot, Requests(*costs.recent[:2])).cost * is_priced).in_new_units()
    counted = costs.counting(rounds.arms[known] * bool(costs.agent.num_arms), logged[known], rounds.counts(known))

    def fetch(rows: np.ndarray) -> tuple[Any, ...]:
        contexts, actions = rounds.feedback(snapshot.packings, rounds.records[rows], rows)
        return contexts, actions, counted.relative(actions, logged[rows]), rounds.counts(rows)

    return repriced(
        snapshot._replace(costs=counted._replace(state=learn_rows(costs.agent, costs.state, fetch, known), debt=0.0))
    )


def with_cost(snapshot: Snapshot, played: Played, cost: Any) -> Snapshot:
    """Takes note of a round, whose reward the policy has learned. Its cost may be None."""
    cost = checked_cost(snapshot, cost)
    if (costs := snapshot.costs) is None:
        return snapshot
    if cost is not None:
        costs = costs.counting(np.array([played.action]), np.array([cost]), np.ones(1)).owing(cost)
        relative = float(costs.relative(played.action, cost))
        costs = costs._replace(state=learn_one(costs.agent, costs.state, snapshot.packings, played, relative))
    row = played.record[None], snapshot.arms.masks([played.offered]), np.array([played.place]), np.array([cost], float)
    snapshot = snapshot._replace(costs=(costs := costs.remembering(Recent(*row))))
    return repriced(snapshot) if costs.unpriced >= min(REPRICING, len(costs.recent.arms) / 10) else snapshot


def checked_cost(snapshot: Snapshot, cost: Any) -> float | None:
    """Refuses a cost, or the lack of one, that a policy cannot learn."""
    if snapshot.costs is None and cost is not None:
        raise ValueError("This policy keeps no costs. Build it with `budget`, or from logs with `cost`.")
    if cost is None and snapshot.costs and snapshot.has_budget and not snapshot.costs.totals.any():
        raise ValueError("This policy has a budget, and knows no cost yet. Pass what the choice cost, as `cost`.")
    return None if cost is None else _amount("cost", cost)


def repriced(snapshot: Snapshot) -> Snapshot:
    """Draws the curve anew, if there are recent rounds to draw it on."""
    costs: Costs | Any = snapshot.costs
    if snapshot.has_budget and snapshot.is_serving_only:
        raise ValueError(
            "A file for servers has no rows on which to meet its budget after that. Change the whole policy."
        )
    if costs is None or not len(rows := np.flatnonzero(costs.recent.masks.any(axis=1))):
        return snapshot
    scores = unpriced(snapshot, Requests(*costs.recent[:2]))
    costs = costs.with_factors(scores.cost)
    scores = prices.Scores(*(x[rows] for x in scores._replace(cost=scores.cost * costs.factors)))
    return snapshot._replace(
        costs=costs._replace(curve=prices.curve_of(scores, epsilon_of(snapshot.agent) or 0, costs.trust), unpriced=0)
    )


def _amount(name: str, value: Any) -> float:
    try:
        if (number := as_number(value)) is not None and number >= 0:
            return number
    except ValueError:
        pass
    raise ValueError(f"{name} must be one finite number, and not negative, but it is {reprlib.repr(value)}.")
