"""Estimates what a policy would earn on logged rows that it has not learned from. Every report comes from here."""

import functools
import warnings
from typing import Any

import jax
import numpy as np

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.text import warnings_of
from neuralucb_jax.logs.rounds import Rounds
from neuralucb_jax.offline.estimators import Estimate, Sampling, difference_of, mean_of
from neuralucb_jax.offline.evaluation import Evaluation, Scored
from neuralucb_jax.policy.prices import Scores
from neuralucb_jax.policy.scoring import scores_of, under
from neuralucb_jax.policy.snapshot import Snapshot

METHOD = "shrunk_doubly_robust"
NUM_BUDGETS = 7  # on the curve of reward against budget


class PolicyEvaluation:
    """A policy and some rows of a log. Its figures are in the log's units, and as JSON can hold them.

    If the rows were drawn from the log `by_rows`, each is one draw, however many rounds it stands for.
    """

    def __init__(
        self, snapshot: Snapshot, rounds: Rounds, rows: np.ndarray, subject: str = "the policy", by_rows: bool = False
    ) -> None:
        self._snapshot, self._rounds, self._rows, self._subject = snapshot, rounds, rows, subject
        self.scores = scores_of(snapshot, rounds.records[rows], rounds.masks(snapshot.arms, rows))
        self._rewards = rounds.rewards[rows]
        self._sampling = Sampling(units=rounds.numbered_units(rows))
        if rounds.weights is not None:
            weights = rounds.weights[rows]
            counts = 1.0 if by_rows else np.maximum(weights, 1)
            self._sampling = self._sampling._replace(sizes=weights / (weights.mean() or 1), counts=counts)
        logged = None if rounds.propensities is None else rounds.propensities[rows]
        self.evaluation = self._evaluation(self.scores.probability, self.scores.mean, self._rewards, logged)
        self.warnings: list[str] = []

    @functools.cached_property
    def method(self) -> str:
        """The method of the figure to show first. Weights say nothing of the choices that a log never makes."""
        return self._method_for(self._subject, self.evaluation)

    def value(self, method: str | None = None) -> dict[str, Any]:
        """Returns the policy's mean reward, with its interval."""
        return self._figures(self._subject, self.evaluation, method or self.method)

    def logged(self, outcomes: np.ndarray | None = None) -> dict[str, Any]:
        """Returns the logging policy's mean reward, or its mean of other outcomes."""
        rounds = self.evaluation.rounds(METHOD)
        mean = (
            mean_of(rounds.rewards, self._sampling, rounds.variances)
            if outcomes is None
            else mean_of(outcomes, self._sampling)
        )
        return figures(Estimate(*mean, len(self._rows)))

    def best_arm(self, ranks: np.ndarray) -> dict[str, Any]:
        """Returns the value of always playing the highest of `ranks` [arms] that is on offer."""
        best = np.argmax(np.where(self.scores.offered, ranks, -np.inf), axis=1)
        chances = self.scores.offered & (np.arange(len(ranks)) == best[:, None])
        logged = None if self._rounds.propensities is None else self.evaluation.propensities
        evaluation = self._evaluation(chances, self.scores.mean, self._rewards, logged)
        return self._figures("the best single arm", evaluation, self._method_for("the best single arm", evaluation))

    def difference(self, other: "PolicyEvaluation | None") -> dict[str, Any]:
        """Returns its paired difference from another policy on the same rows, or from the logging policy."""
        is_weighted = "direct" not in (self.method, other and other.method)
        if is_weighted:
            found = difference_of(self.evaluation.rounds(METHOD), other.evaluation.rounds(METHOD) if other else None)
        else:
            first, second = self.value(), other.value() if other else self.logged()
            found = first["value"] - second["value"], np.hypot(first["stderr"] or np.inf, second["stderr"] or np.inf)
        gain = found[0] if self._snapshot.ceiling is None else -found[0]
        is_known = is_weighted and abs(gain) > tuning.INTERVAL_STDERRS * found[1]
        verdict = "unknown" if not is_known else "better" if gain > 0 else "worse"
        shown = figures(Estimate(*found, len(self._rows)))
        return {
            "difference": shown["value"],
            "difference_interval": shown["interval"],
            "difference_method": METHOD if is_weighted else "direct",
            "verdict": verdict,
        }

    def costs(self) -> dict[str, Any]:
        """Returns the policy's mean cost beside the logging policy's, and the reward under several budgets."""
        if (costs := self._snapshot.costs) is None:
            return {}

        def point(budget: float) -> dict[str, Any]:
            scores = under(self._snapshot, self.scores, budget)
            evaluation = self._evaluation(scores.probability, scores.mean, self._rewards, self.evaluation.propensities)
            return {"budget": budget, "reward": self._quietly(evaluation), "cost": self.cost(scores)}

        least, most = costs.curve.costs[[-1, 0]]
        budgets = np.unique((np.geomspace if least > 0 else np.linspace)(least, most, NUM_BUDGETS)).tolist()
        cost, logged = self.cost(), None if self._rounds.costs is None else self.logged(self._spent())
        is_over = costs.budget is not None and ((cost or {})["interval"][0] or 0) > costs.budget
        return {"cost": cost, "logged_cost": logged, "over_budget": is_over, "curve": list(map(point, budgets))}

    def cost(self, scores: Scores | None = None) -> dict[str, Any] | None:
        """Returns the mean cost, if the policy keeps costs."""
        if (scores := scores or self.scores).cost is None:
            return None
        return self._quietly(
            self._evaluation(scores.probability, scores.cost, self._spent(), self.evaluation.propensities)
        )

    def _spent(self) -> np.ndarray:
        """Returns each row's cost. Where none was logged, the policy's own prediction stands in."""
        predicted = self.scores.cost[np.arange(len(self._rows)), self._rounds.arms[self._rows]]
        logged = predicted if self._rounds.costs is None else self._rounds.costs[self._rows]
        return np.where(np.isnan(logged), predicted, logged)

    def _evaluation(
        self, chances: np.ndarray, means: np.ndarray, outcomes: np.ndarray, propensities: Any
    ) -> Evaluation:
        """The logged arms that the policy lacks count as one more arm, which it never plays."""
        arms, more = self._rounds.arms[self._rows], ((0, 0), (0, int((self._rounds.arms[self._rows] < 0).any())))
        contexts = self._snapshot.packings.record.context(self._rounds.records[self._rows])
        scored = Scored(np.pad(chances.astype(np.float32), more), np.pad(means, more, "mean"))
        masks = np.pad(self.scores.offered, more, constant_values=True)
        columns = contexts, np.where(arms < 0, chances.shape[1], arms), outcomes, propensities, masks
        return Evaluation(scored, None, *columns, jax.random.key(self._snapshot.seed), self._sampling)

    def _method_for(self, subject: str, evaluation: Evaluation) -> str:
        if (missed := evaluation.missed) <= tuning.MOST_MISSED:
            return METHOD
        self.warnings.append(
            f"The log misses about {missed:.0%} of the choices of {subject}, so no weighted estimate can be made. The "
            "direct method guesses their rewards from a model, and its interval leaves out that model's bias."
        )
        return "direct"

    def _figures(self, subject: str, evaluation: Evaluation, method: str) -> dict[str, Any]:
        caught: list[str] = []
        with warnings_of(subject, caught.append):
            found = figures(evaluation.estimate(method))
        self.warnings += [text for text in caught if method != "direct" and text not in self.warnings]
        return found | {"method": method}

    def _quietly(self, evaluation: Evaluation) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore"):  # the figure that is shown first has had them
            return figures(evaluation.estimate(METHOD if evaluation.missed <= tuning.MOST_MISSED else "direct"))


def figures(estimate: Estimate) -> dict[str, Any]:
    """Returns an estimate and its 95% interval, with None for a NaN or an infinity, which JSON cannot hold."""
    ends = (estimate.value + sign * tuning.INTERVAL_STDERRS * estimate.stderr for sign in (-1, 1))
    return {name: number(x) for name, x in estimate._asdict().items()} | {"interval": list(map(number, ends))}


def number(value: float) -> float | None:
    """Returns a float that JSON can hold."""
    return float(value) if np.isfinite(value) else None


def shares_of(snapshot: Snapshot, scores: Scores) -> list[list[Any]]:
    """Lists each arm with its share of the choices, from the largest."""
    shares = zip(snapshot.arms.names.values(), scores.probability.mean(axis=0, dtype=float).tolist(), strict=True)
    return sorted(map(list, shares), key=lambda pair: -pair[1])


def influences(snapshot: Snapshot, records: np.ndarray, scores: Scores) -> list[list[Any]]:
    """Lists each field with the share of the choices that change if its values are shuffled, from the largest."""
    rng, found = np.random.default_rng(0), []
    rows = rng.permutation(len(records))[: max(sizes.FIELDS_SHUFFLED // max(len(snapshot.encoder.fields), 1), 128)]
    for name, places in snapshot.encoder.places.items():
        mixed = records[rows]
        mixed[:, places] = np.roll(mixed[:, places], 1, axis=0)
        changes = scores_of(snapshot, mixed, scores.offered[rows]).probability - scores.probability[rows]
        found.append([name, float(np.abs(changes).sum(axis=1).mean() / 2)])
    return sorted(found, key=lambda pair: -pair[1])
