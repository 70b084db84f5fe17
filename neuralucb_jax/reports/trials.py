"""Judges policies: a trial one, which learns as the real one does but for some rows, or a saved one on new logs."""

from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax.logs.order import chronology
from neuralucb_jax.logs.repeats import learned_before, shares_units
from neuralucb_jax.logs.rounds import Rounds
from neuralucb_jax.logs.stream import Log
from neuralucb_jax.logs.waiting import settled
from neuralucb_jax.policy.fit import fitted
from neuralucb_jax.policy.plan import Plan, memory_of
from neuralucb_jax.policy.reading import encoded
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.reports.decision import Tolerance, decided, not_worse
from neuralucb_jax.reports.evaluation import PolicyEvaluation, shares_of

SAME_UNITS = (
    "A policy has learned from other rows of these units, and so may know which of them did well with the one arm that "
    "each was given. That inflates its value, so there is no verdict. Judge it on other units."
)
UNCHECKED = "A file for servers cannot recognise rows that it has learned. Any among these inflate its value."


class Trial(NamedTuple):
    """A trial policy, the rows that it has learned, and those that were held out."""

    snapshot: Snapshot
    rounds: Rounds  # as they were held out
    taught: np.ndarray
    held: np.ndarray
    by_rows: bool = True  # otherwise some of each row's rounds were held out

    def judged(self, subject: str = "the policy") -> PolicyEvaluation:
        """Scores the held-out rows."""
        return PolicyEvaluation(self.snapshot, self.rounds, self.held, subject, self.by_rows)


def tried(plan: Plan) -> Trial | None:
    """Holds out half of the newest rounds, with all the rows of their units. Returns None if they are too few."""
    (snapshot, rounds, by_age, order), rng = plan[:4], np.random.default_rng(plan.snapshot.seed)
    newest = min(
        tuning.HELD_OUT_SHARE * len(by_age), tuning.MOST_HELD_OUT, sizes.ARMS_JUDGED // len(snapshot.arms.names)
    )
    if len(order) and _has_successes(rounds) and rounds.weights.sum() * tuning.HELD_OUT_SHARE >= tuning.FEWEST_HELD_OUT:
        return _split_rounds(
            plan, by_age[-int(min(newest / tuning.HELD_OUT_SHARE, 2 * memory_of(snapshot.agent)) + 1) :], rng
        )
    count = int(min(newest, max(tuning.HELD_OUT_MEMORY * memory_of(snapshot.agent), tuning.FEWEST_HELD_OUT)))
    if count < tuning.FEWEST_HELD_OUT:
        return None
    is_taught, recent = np.ones(len(rounds.arms), bool), by_age[-2 * count :]
    if rounds.units is None:
        is_taught[held := np.sort(rng.choice(recent, count, replace=False))] = False
    else:
        units = rng.permutation(np.unique(rounds.units[recent]))
        share = max(tuning.HELD_OUT_SHARE, len(np.unique(rounds.units)) * count / len(by_age) / len(units))
        is_taught = ~np.isin(rounds.units, units[: round(min(share, 0.5) * len(units))])
        held = np.sort(recent[~is_taught[recent]])
    if not len(rows := order[is_taught[order]][-tuning.MOST_TRIED :]) or len(held) < tuning.FEWEST_HELD_OUT:
        return None
    # Of the newest rows it sees only every other, so it must forget twice as fast to forget as the saved one does.
    agent = snapshot.agent.replace(discount=snapshot.agent.discount ** (1 + (count < int(newest))))
    plan = plan._replace(snapshot=snapshot._replace(agent=agent), by_age=by_age[is_taught[by_age]], order=rows)
    return Trial(fitted(plan), rounds, rows, held)


def _has_successes(rounds: Rounds) -> bool:
    """Says whether each row is a whole number of successes among a whole number of independent rounds."""
    if rounds.weights is None or rounds.is_sampled or rounds.units is not None or not 1 < rounds.weights.max() < 1e9:
        return False
    successes = rounds.weights * rounds.rewards
    are_whole = not (rounds.weights % 1).any() and np.allclose(successes, successes.round(), 1e-3, 0.05)
    return bool(are_whole and rounds.rewards.min() >= 0 and rounds.rewards.max() <= 1)


def _split_rounds(plan: Plan, rows: np.ndarray, rng: np.random.Generator) -> Trial:
    """Holds out some of the rounds behind each of these rows, as if they had been logged one by one."""
    rounds, counts = plan.rounds, plan.rounds.weights.astype(int)
    successes, held = (counts * rounds.rewards).round().astype(int), np.zeros_like(counts)
    held[rows] = rng.binomial(counts[rows], tuning.HELD_OUT_SHARE)
    won = rng.hypergeometric(successes, counts - successes, held)
    sides = (successes - won, counts - held), (won, held)
    taught, judged = (rounds._replace(rewards=x / np.maximum(n, 1), weights=1.0 * n) for x, n in sides)
    order = plan.order[-tuning.MOST_TRIED :]
    return Trial(fitted(plan._replace(rounds=taught, order=order)), judged, order, np.flatnonzero(held), by_rows=False)


def held_out(tested: Trial) -> dict[str, Any]:
    """Returns what a trial policy is worth, beside the logging policy and the best single arm."""
    judged = tested.judged()
    found = {"rows": len(tested.held), "policy": judged.value(), "logging": judged.logged()}
    if tested.rounds.propensities is None and judged.method != "direct":
        found["direct"] = judged.value("direct")
    found |= decided(judged, None, tested.taught)
    return found | {"warnings": judged.warnings + found["best_arm"]["warnings"]}  # type: ignore[index]


def evaluated(log: Log, snapshot: Snapshot, other: Snapshot | None, tolerance: Tolerance) -> dict[str, Any]:
    """Judges a policy on a log, against another or against the logging policy. Neither learns anything."""
    if other and (other.ceiling is None) != (snapshot.ceiling is None):
        raise ValueError(
            "one policy minimises these outcomes and the other maximises them, so they cannot be compared."
        )
    each = [(policy, encoded(policy, log, learns=False)[1]) for policy in (snapshot, other) if policy]
    # Both are judged on the same rows. Those that had to wait last time are not missed here, since nothing is learned.
    waited = [settled(log, rounds, policy.learned._replace(newest=policy.learned.until)) for policy, rounds in each]
    if not (is_due := np.all([marks for marks, *_ in waited], axis=0)).any():
        raise ValueError("each of its rows must still wait, or has been learned by one of the policies.")
    each, notes = [(policy, rounds.only(is_due)) for policy, rounds in each], max((x[2] for x in waited), key=len)
    for (policy, rounds), whose in zip(each, ("the policy", "the other policy"), strict=False):
        if which := learned_before(policy.learned, rounds):
            raise ValueError(f"{whose} has already learned {which}, which would inflate its value. Pass only new rows.")
    rounds, rng = each[0][1], np.random.default_rng(0)
    rows = rng.permutation(len(rounds.arms)) if (by_age := chronology(rounds, rng)) is None else by_age
    if max(len(rows), rounds.counts(rows).sum()) < tuning.FEWEST_HELD_OUT or not (rounds.slots(rows) >= 0).any():
        raise ValueError(
            f"it has too few rows that played the policy's arms. At least {tuning.FEWEST_HELD_OUT} are needed."
        )
    width = max(len(policy.arms.names) if own.pairs is None else own.offers[:, 1].max() for policy, own in each)
    rows = np.sort(rows[-(sizes.ARMS_JUDGED // width) :])
    judged, rival = PolicyEvaluation(*each[0], rows), other and PolicyEvaluation(*each[1], rows, "the other policy")
    knows_units = any(shares_units(policy.learned, rounds) for policy, rounds in each)
    against = rival.value() | {"cost": None} | rival.cost_of(rival.own) if rival else judged.logged()
    found = decided(judged, rival, rng.permutation(rows))  # a segment follows from the choices, and from no reward
    found |= not_worse(found, against["value"], judged.sign, len(rows), tolerance)
    found |= (
        {"verdict": "unknown", "decision": "neither", "not_worse": False, "rows_needed": None} if knows_units else {}
    )
    notes = [SAME_UNITS] * knows_units + [UNCHECKED] * any(policy.is_serving_only for policy, _ in each) + notes
    return {
        "rows": len(rows),
        "minimize": snapshot.ceiling is not None,
        **judged.value(),
        "against": against,
        **found,
        **({"propensities": "estimated"} if rounds.propensities is None else {}),
        "budget": snapshot.costs and snapshot.costs.budget,
        "shares": shares_of(snapshot, judged.scores),
        "warnings": judged.warnings + (rival.warnings if rival else []) + notes,
    }
