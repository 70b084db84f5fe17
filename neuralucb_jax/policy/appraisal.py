"""Estimates a policy's value: a trial policy learns from some of the logs, and is evaluated on the held-out rest."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.settings import Settings, static
from neuralucb_jax._core.text import warnings_of
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.contexts.nodes import Candidates
from neuralucb_jax.offline.estimators import Estimate, mean_of
from neuralucb_jax.offline.evaluation import Evaluation
from neuralucb_jax.policy.arms import Name
from neuralucb_jax.policy.encoder import Packing
from neuralucb_jax.policy.logs import actions_of, learned, with_logged_arms
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.policy.stream import Log
from neuralucb_jax.tables.logs import read_feedback


class Appraisal(NamedTuple):
    """Mean rewards on the held-out rows."""

    policy: Estimate
    logging: Estimate
    best_arm: Estimate
    best_arm_name: Name
    direct: Estimate | None  # the policy's value by the direct method, only if the propensities were estimated
    warnings: list[str]


class _Offering(Settings):
    """An agent to which the same arms are always offered."""

    agent: Any
    features: Any  # packed, or None
    allowed: Any  # [arms]
    packing: Packing | None = static()

    def select(self, key: Array, state: Any, context: Any, mask: Any = None) -> Any:
        return self.agent.select(key, state, self._context(context), self.allowed)

    def probabilities(self, state: Any, context: Any, mask: Any = None) -> Array:
        return self.agent.probabilities(state, self._context(context), self.allowed)

    def _context(self, shared: Any) -> Any:
        return Candidates(shared, self.packing.context(self.features)) if self.packing else shared


def appraise(snapshot: Snapshot, log: Log) -> Appraisal | None:
    """Tries a policy on the log's sample. It returns None if too few rows would be held out."""
    sample, roles, key = log.sample, log.roles, jax.random.key(snapshot.seed)
    rewards, propensities = read_feedback(sample, roles)
    trial = with_logged_arms(snapshot, sample, roles)
    actions, num_arms = actions_of(trial.arms, sample, roles), len(trial.arms.names)
    order = np.random.default_rng(snapshot.seed).permutation(len(sample))
    count = min(int(tuning.HELD_OUT_SHARE * len(sample)), sizes.ARMS_APPRAISED // num_arms)
    if count < tuning.FEWEST_HELD_OUT:
        return None
    held, taught = np.sort(order[:count]), np.sort(order[count:])
    trial = learned(trial, sample.take(taught), roles)
    records = trial.encoder.encode_all(sample, learns=False)[1]
    logging, live = Estimate(*mean_of(rewards[held]), count), actions[held] >= 0
    if propensities is None:
        # The estimated propensities are then those among the arms that are left.
        held, live = held[live], np.ones(live.sum(), bool)
    else:
        propensities = propensities[held]
    if len(held) < tuning.FEWEST_HELD_OUT:
        return None

    packing, arms = trial.packings, trial.arms
    offering = _Offering(trial.agent, arms.packed if arms.encoder else None, np.ones(num_arms, bool), packing.arm)
    seen = packing.record.context(records[np.random.default_rng(0).permutation(taught)[: sizes.ROWS_IN_CHUNK]])
    best = int(np.argmax(_mean_rewards(key, offering, trial.state, seen)))
    columns = packing.record.context(records[held]), actions[held].clip(0), rewards[held], propensities
    whole, single = (
        Evaluation(agent, trial.state, *columns, key=key, playable=live)
        for agent in (offering, offering.replace(allowed=np.arange(num_arms) == best))
    )
    estimates: list[Estimate] = []
    notes: list[str] = []
    for name, evaluation in {"the policy": whole, "the best single arm": single}.items():
        with warnings_of(name, notes.append):
            estimates.append(evaluation.estimate("shrunk_doubly_robust"))
    with warnings.catch_warnings(action="ignore"):  # they would repeat the policy's warnings above
        direct = whole.estimate("direct") if propensities is None else None
    return Appraisal(estimates[0], logging, estimates[1], arms.names[arms.keys[best]], direct, notes)


@compiled
def _mean_rewards(key: Array, agent: Any, state: Any, contexts: Any) -> Array:
    return jax.lax.map(lambda context: agent.select(key, state, context).mean, contexts).mean(axis=0)
