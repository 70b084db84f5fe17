"""What `fit` found, and how several agents do on a log, as JSON can hold them."""

import itertools
from typing import Any

import jax

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.text import warnings_of
from neuralucb_jax.logs.schema import described
from neuralucb_jax.logs.stream import Log
from neuralucb_jax.offline.epochs import Progress
from neuralucb_jax.offline.estimators import ESTIMATORS
from neuralucb_jax.offline.evaluation import Evaluation
from neuralucb_jax.policy.agents import epsilon_of, exploration_of, needs_unit_rewards
from neuralucb_jax.policy.new_arms import on_trial
from neuralucb_jax.policy.opening import untrained
from neuralucb_jax.policy.plan import Plan
from neuralucb_jax.policy.preparing import prepared
from neuralucb_jax.policy.scoring import scores_of
from neuralucb_jax.policy.snapshot import Design, Snapshot
from neuralucb_jax.reports.evaluation import figures, influences, shares_of
from neuralucb_jax.reports.trials import held_out, tried


def fit_results(plan: Plan, before: Snapshot, snapshot: Snapshot) -> dict[str, Any]:
    """Describes a policy that has learned a log, and judges a trial one."""
    rounds, trial = plan.rounds, tried(plan)
    newest = plan.by_age[-sizes.ROWS_SHOWN :]
    scores = scores_of(snapshot, requests := rounds.requests(snapshot.arms, newest))
    arms = list(snapshot.arms.names.values())
    are_rare = [False] * len(arms) if snapshot.arms.encoder else on_trial(snapshot.state.monitor.plays).tolist()
    return {
        "rows": len(rounds.rewards),
        "learned": len(plan.order),
        "discarded": snapshot.num_discarded - before.num_discarded,
        "arms": arms,
        "on_trial": list(itertools.compress(arms, are_rare)),
        "fields": [field.name for field in snapshot.encoder.fields],
        "shares": shares_of(snapshot, scores),
        "influences": influences(snapshot, requests, scores),
        "minimize": snapshot.ceiling is not None,
        "loss": "logistic" if needs_unit_rewards(snapshot.agent) else "squared",
        "discount": snapshot.agent.discount,
        "budget": snapshot.costs and snapshot.costs.budget,
        "exploration": exploration_of(snapshot.agent),
        "notes": plan.notes,
        **({"propensities": "estimated"} if rounds.propensities is None else {}),
        "held_out": trial and held_out(trial),
    }


def agents_results(agents: dict[str, Any], log: Log, design: Design, say: Progress) -> dict[str, Any]:
    """Tries each agent on a log as `fit` tries a policy, and judges it by every method."""
    results: dict[str, Any] = {}
    for name, agent in agents.items():
        snapshot, notes = untrained(log, design._replace(agent=agent, epsilon=epsilon_of(agent)))
        if not results:
            say(f"Found {'; '.join([str(log), *described(snapshot.all_fields), *notes])}.")
        if (trial := tried(plan := prepared(snapshot, log))) is None:
            raise ValueError(f"it has too few rows to hold out {tuning.FEWEST_HELD_OUT} of them.")
        judged = trial.judged(name)
        results = results or {
            "rows": len(plan.rounds.arms),
            "arms": len(plan.snapshot.arms.names),
            "features": len(snapshot.all_fields),
            **({"propensities": "estimated"} if plan.rounds.propensities is None else {}),
            "logged": judged.logged(),
            "agents": {},
        }
        results["agents"][name] = {method: judged.value(method) for method in ESTIMATORS} | _replayed(name, plan, say)
        for warning in judged.warnings:
            say(warning)
    return results


def _replayed(name: str, plan: Plan, say: Progress) -> dict[str, Any]:
    """Replay needs single rounds, and the same arms in each."""
    snapshot, rounds, rows = plan[:3]
    if snapshot.arms.encoder or rounds.weights is not None:
        return {}
    columns = *plan.contexts(rows), snapshot.turned(rounds.rewards[rows])
    logged, masks = (
        None if rounds.propensities is None else rounds.propensities[rows],
        rounds.masks(snapshot.arms, rows),
    )
    with warnings_of(name, say):
        found = Evaluation(
            snapshot.agent, snapshot.state, *columns, logged, masks, jax.random.key(snapshot.seed)
        ).estimate("replay")
    return {"replay": figures(found._replace(value=snapshot.turned(found.value)))}
