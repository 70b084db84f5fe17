"""Estimates a policy's value: a trial policy learns as the saved one will, except from the rows that judge it."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.settings import Settings, static
from neuralucb_jax._core.text import warnings_of
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.state import plays_of
from neuralucb_jax.contexts.nodes import Candidates
from neuralucb_jax.offline.estimators import Estimate, mean_of
from neuralucb_jax.offline.evaluation import Evaluation
from neuralucb_jax.policy.arms import Name
from neuralucb_jax.policy.caution import Cautious, on_trial
from neuralucb_jax.policy.encoder import Packing
from neuralucb_jax.policy.lessons import Lesson, memory_of, taught


class Appraisal(NamedTuple):
    """Mean rewards on the held-out rows."""

    policy: Estimate
    logging: Estimate
    best_arm: Estimate
    best_arm_name: Name
    direct: Estimate | None  # the policy's value by the direct method, only if the propensities were estimated
    methods: dict[str, str]  # of `policy` and `best_arm`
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


def appraise(lesson: Lesson) -> Appraisal | None:
    """Tries a policy on half of the newest rows. It returns None if too few would be held out."""
    (snapshot, rounds, by_age, order, _), num_arms = lesson, len(lesson.snapshot.arms.names)
    key, rng = jax.random.key(snapshot.seed), np.random.default_rng(snapshot.seed)
    is_judge = rounds.arms < 0 if rounds.propensities is not None else np.zeros(len(by_age), bool)
    is_judge[order] = True  # without propensities, those among the arms that are left are estimated
    newest = min(tuning.HELD_OUT_SHARE * is_judge.sum(), tuning.MOST_HELD_OUT, sizes.ARMS_APPRAISED // num_arms)
    count = int(min(newest, max(tuning.HELD_OUT_MEMORY * memory_of(snapshot.agent), tuning.FEWEST_HELD_OUT)))
    if count < tuning.FEWEST_HELD_OUT:
        return None
    held = np.sort(rng.choice(by_age[is_judge[by_age]][-2 * count :], count, replace=False))
    is_judge[held] = False
    rows = order[is_judge[order]][-sizes.ROWS_IN_PART :]
    if not len(rows):
        return None
    # Of the newest rows it sees only every other, so it must forget twice as fast to forget as the saved one does.
    agent = snapshot.agent.replace(discount=snapshot.agent.discount ** (1 + (count < int(newest))))
    state = taught(snapshot._replace(agent=agent), rounds, rows).state

    packing, arms = snapshot.packings, snapshot.arms
    offering = _Offering(Cautious(agent), arms.packed if arms.encoder else None, np.ones(num_arms, bool), packing.arm)
    seen = packing.record.context(rounds.records[rows[-sizes.ROWS_IN_CHUNK :]])
    has_evidence = True if arms.encoder else ~on_trial(np.asarray(plays_of(state)))
    best = int(np.argmax(np.where(has_evidence, _mean_rewards(key, offering, state, seen), -np.inf)))
    propensities = None if rounds.propensities is None else rounds.propensities[held]
    columns = (
        packing.record.context(rounds.records[held]),
        rounds.arms[held].clip(0),
        rounds.rewards[held],
        propensities,
    )
    offers = {"the policy": offering, "the best single arm": offering.replace(allowed=np.arange(num_arms) == best)}
    notes: list[str] = []
    whole, single = (
        _judged(name, Evaluation(offer, state, *columns, key=key, playable=rounds.arms[held] >= 0), notes)
        for name, offer in offers.items()
    )
    direct = _direct(whole[2]) if propensities is None and whole[1] != "direct" else None
    logging = Estimate(*mean_of(rounds.rewards[held]), count)
    methods = {"policy": whole[1], "best_arm": single[1]}
    return Appraisal(whole[0], logging, single[0], arms.names[arms.keys[best]], direct, methods, notes)


def _judged(name: str, evaluation: Evaluation, notes: list[str]) -> tuple[Estimate, str, Evaluation]:
    """Returns the estimate to show first, with its method. Weights say nothing of choices that the log never makes."""
    if (missed := evaluation.missed) > tuning.MOST_MISSED:
        notes.append(
            f"The log misses about {missed:.0%} of the choices of {name}, so no weighted estimate can be made. The "
            "direct method guesses their rewards from a model, and its interval leaves out that model's bias."
        )
        return _direct(evaluation), "direct", evaluation
    with warnings_of(name, notes.append):
        return evaluation.estimate("shrunk_doubly_robust"), "shrunk_doubly_robust", evaluation


def _direct(evaluation: Evaluation) -> Estimate:
    with warnings.catch_warnings(action="ignore"):  # they are about the weights
        return evaluation.estimate("direct")


@compiled
def _mean_rewards(key: Array, agent: Any, state: Any, contexts: Any) -> Array:
    return jax.lax.map(lambda context: agent.select(key, state, context).mean, contexts).mean(axis=0)
