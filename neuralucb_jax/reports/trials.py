"""Judges policies: a trial one, which learns as the real one does but for some rows, or a saved one on new logs."""

from typing import Any

import numpy as np

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax.logs.order import chronology
from neuralucb_jax.logs.repeats import learned_before
from neuralucb_jax.logs.stream import Log
from neuralucb_jax.policy.fit import Plan, fitted, memory_of
from neuralucb_jax.policy.new_arms import on_trial
from neuralucb_jax.policy.reading import encoded
from neuralucb_jax.policy.scoring import scores_of
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.reports.evaluation import PolicyEvaluation, shares_of


def tried(plan: Plan) -> tuple[Snapshot, np.ndarray, np.ndarray] | None:
    """Holds out half of the newest rows. Returns the trial policy, its rows and those, or None if they are too few."""
    (snapshot, rounds, by_age, order, _), num_arms = plan, len(plan.snapshot.arms.names)
    is_judge = rounds.arms < 0
    is_judge[order] = True
    newest = min(tuning.HELD_OUT_SHARE * is_judge.sum(), tuning.MOST_HELD_OUT, sizes.ARMS_JUDGED // num_arms)
    count = int(min(newest, max(tuning.HELD_OUT_MEMORY * memory_of(snapshot.agent), tuning.FEWEST_HELD_OUT)))
    if count < tuning.FEWEST_HELD_OUT:
        return None
    rng = np.random.default_rng(snapshot.seed)
    held = np.sort(rng.choice(by_age[is_judge[by_age]][-2 * count :], count, replace=False))
    is_judge[held] = False
    if not len(rows := order[is_judge[order]][-tuning.MOST_TRIED :]):
        return None
    # Of the newest rows it sees only every other, so it must forget twice as fast to forget as the saved one does.
    agent = snapshot.agent.replace(discount=snapshot.agent.discount ** (1 + (count < int(newest))))
    return fitted(Plan(snapshot._replace(agent=agent), rounds, by_age[is_judge[by_age]], rows, [])), rows, held


def held_out(plan: Plan, trial: Snapshot, rows: np.ndarray, held: np.ndarray) -> dict[str, Any]:
    """Returns what a trial policy is worth, beside the logging policy and the best single arm."""
    judged, arms, some = PolicyEvaluation(trial, plan.rounds, held), trial.arms, rows[-sizes.ROWS_IN_CHUNK :]
    means = trial.turned(scores_of(trial, plan.rounds.records[some], np.ones((len(some), len(arms.names)), bool)).mean)
    lacks_evidence = False if arms.encoder else on_trial(np.asarray(trial.state.monitor.plays))
    ranks = np.argsort(np.argsort(np.where(lacks_evidence, -np.inf, means.mean(axis=0))))
    found = {"policy": judged.value(), "best_arm": judged.best_arm(ranks), "logging": judged.logged()}
    if plan.rounds.propensities is None and judged.method != "direct":
        found["direct"] = judged.value("direct")
    found |= judged.difference(None) | judged.costs()
    return {
        "rows": len(held),
        "best_arm_name": arms.names[arms.keys[np.argmax(ranks)]],
        **found,
        "warnings": judged.warnings,
    }


def evaluated(log: Log, snapshot: Snapshot, other: Snapshot | None) -> dict[str, Any]:
    """Judges a policy on a log, against another or against the logging policy. Neither learns anything."""
    if other and (other.ceiling is None) != (snapshot.ceiling is None):
        raise ValueError(
            "one policy minimises these outcomes and the other maximises them, so they cannot be compared."
        )
    each = [(policy, encoded(policy, log, learns=False)[1]) for policy in (snapshot, other) if policy]
    for (policy, rounds), whose in zip(each, ("the policy", "the other policy"), strict=False):
        if which := learned_before(policy.fingerprints, rounds):
            raise ValueError(f"{whose} has already learned {which}, which would inflate its value. Pass only new rows.")
    rounds, rng = each[0][1], np.random.default_rng(0)
    rows = rng.permutation(len(rounds.arms)) if (by_age := chronology(rounds, rng)) is None else by_age
    if len(rows) < tuning.FEWEST_HELD_OUT or not (rounds.arms >= 0).any():
        raise ValueError(
            f"it has too few rows that played the policy's arms. At least {tuning.FEWEST_HELD_OUT} are needed."
        )
    rows = np.sort(rows[-(sizes.ARMS_JUDGED // max(len(policy.arms.names) for policy, _ in each)) :])
    judged, rival = PolicyEvaluation(*each[0], rows), other and PolicyEvaluation(*each[1], rows, "the other policy")
    return {
        "rows": len(rows),
        "minimize": snapshot.ceiling is not None,
        **judged.value(),
        "against": rival.value() | {"cost": rival.cost()} if rival else judged.logged(),
        **judged.difference(rival),
        **({"propensities": "estimated"} if rounds.propensities is None else {}),
        **judged.costs(),
        "budget": snapshot.costs and snapshot.costs.budget,
        "shares": shares_of(snapshot, judged.scores),
        "warnings": judged.warnings + (rival.warnings if rival else []),
    }
